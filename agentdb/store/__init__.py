"""The SQLite file: open, check, migrate, transact, query, snapshot."""

from agentdb.store.connection import Store

__all__ = ["Store"]
