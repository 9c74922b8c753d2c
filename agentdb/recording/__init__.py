"""Record, replay and resume other programs, through a relay on loopback."""
