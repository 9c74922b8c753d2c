"""Agents are folders with a SKILL.md. The built-in ones lie beside this file."""
