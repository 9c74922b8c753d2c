"""A runtime for LLM agents whose whole state is one SQLite file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentdb.errors import AgentDBError

if TYPE_CHECKING:
    from agentdb.api import AgentDB, open
    from agentdb.base.passages import Passage
    from agentdb.engine.context import Context, Reply
    from agentdb.host.listener import Listener
    from agentdb.tools.definition import ToolError, tool
    from agentdb.tools.grants import Grants
    from agentdb.tools.sources import Source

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
    "Listener": "host.listener",
    "Passage": "base.passages",
    "Context": "engine.context",
    "Reply": "engine.context",
    "Grants": "tools.grants",
    "Source": "tools.sources",
    "ToolError": "tools.definition",
    "tool": "tools.definition",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'agentdb' has no attribute {name!r}")
    return getattr(import_module(f"agentdb.{_HOMES[name]}"), name)
