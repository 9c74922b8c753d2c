"""LangGraph's checkpointer and store, in the file. They need the extra `langgraph`."""

from agentdb.host.extras import require_extra

require_extra("langgraph")

from agentdb.langgraph.saver import Saver  # noqa: E402
from agentdb.langgraph.store import Store  # noqa: E402

__all__ = ["Saver", "Store"]
