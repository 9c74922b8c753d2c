"""Read what the journal holds of runs. Nothing here executes one."""
