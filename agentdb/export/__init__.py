"""Send runs and findings out of the file."""
