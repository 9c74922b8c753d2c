"""The hash-chained journal: append, step, verify."""

from agentdb.journal.chain import Entry, Journal, json_list

__all__ = ["Entry", "Journal", "json_list"]
