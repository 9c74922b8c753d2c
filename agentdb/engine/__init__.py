"""Execute runs: start, resume, fork and replay them."""
