"""A runtime for LLM agents whose whole state is one SQLite file."""
