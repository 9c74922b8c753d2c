"""The hash-chained journal: append, step, verify."""

from agentdb.journal.chain import Entry, Journal

__all__ = ["Entry", "Journal"]
