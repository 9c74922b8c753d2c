"""The Python API: the one place that wires the parts together."""

import os

from agentdb.api.database import AgentDB
from agentdb.host import ConfigSource
from agentdb.host.listener import Listener

__all__ = ["AgentDB", "open"]


def open(
    path: str | os.PathLike[str] | None = None,
    *,
    config: ConfigSource = None,
    readonly: bool = False,
    listener: Listener | None = None,
) -> AgentDB:
    """Open a file, or create it. ":memory:" keeps nothing.

    path: by default `AGENTDB_DB`, else `.agentdb/agent.db` in the project.
    config: a path or a mapping; by default `.agentdb/config.json` in the project.
    listener: receives notices, progress and streamed text, and answers questions.
    """
    return AgentDB(path, config=config, readonly=readonly, listener=listener)
