"""The viewer: a read-only page over any file."""
