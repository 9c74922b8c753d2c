"""A runtime for LLM agents whose whole state is one SQLite file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentdb.errors import AgentDBError

if TYPE_CHECKING:
    from agentdb.api import AgentDB, open
    from agentdb.listener import Listener
    from agentdb.passages import Passage
    from agentdb.runtime.context import Context, Reply
    from agentdb.runtime.grants import Grants
    from agentdb.runtime.sources import Source
    from agentdb.runtime.tool import ToolError, tool

__all__ = [
    "AgentDB",
    "AgentDBError",
    "Context",
    "Grants",
    "Listener",
    "Passage",
    "Reply",
    "Source",
    "ToolError",
    "open",
    "tool",
]

# Loaded on first use, so that `agentdb --help` pays for none of them.
_HOMES = {
    "AgentDB": "api",
    "open": "api",
    "Listener": "listener",
    "Passage": "passages",
    "Context": "runtime.context",
    "Reply": "runtime.context",
    "Grants": "runtime.grants",
    "Source": "runtime.sources",
    "ToolError": "runtime.tool",
    "tool": "runtime.tool",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'agentdb' has no attribute {name!r}")
    return getattr(import_module(f"agentdb.{_HOMES[name]}"), name)
