"""The hash-chained journal: what its entries are, and how to append, find and verify them."""

from agentdb.journal.journal import Journal
from agentdb.journal.kinds.entry import Entry
from agentdb.journal.rows import json_list

__all__ = ["Entry", "Journal", "json_list"]
