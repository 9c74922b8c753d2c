"""Agents, the loop, tools, modes, and what a run leaves behind."""
