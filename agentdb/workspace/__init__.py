"""What runs do to the project's files: notice it, keep it, show it and undo it."""
