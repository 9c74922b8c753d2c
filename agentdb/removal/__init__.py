"""Take things out of a file on purpose: retract, erase, prune, withhold."""
