"""Who holds what: find, erase, retract, prune, share and merge."""
