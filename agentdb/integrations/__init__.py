"""Serve a file to other programs."""
