"""Agents are folders with a SKILL.md. The built-in ones, and the loop's prompts, lie here."""
