"""An agent's tools and handler, from a program or a folder. The file never holds code."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentdb.agents.definition import Agent
from agentdb.errors import ConfigError
from agentdb.tools.definition import Tool
from agentdb.tools.parameters import original


@dataclass(frozen=True)
class AgentCode:
    tools: tuple[Tool, ...] = ()
    handler: Callable[..., Any] | None = None
    digest: str | None = None  # of the handler's source, or of all of an agent.py that has one


def code_of(agent: Agent) -> AgentCode:
    if agent.folder:
        return load_code(agent.folder)
    tools = tuple(item for item in agent.tools if isinstance(item, Tool))
    if agent.handler is None:
        return AgentCode(tools)
    try:
        source = inspect.getsource(original(agent.handler))
    except (OSError, TypeError):  # as when it was typed at a prompt
        source = original(agent.handler).__qualname__
    return AgentCode(tools, agent.handler, hashlib.sha256(source.encode()).hexdigest()[:16])


def load_code(folder: Path) -> AgentCode:
    path = folder / "agent.py"
    if not path.is_file():
        return AgentCode()
    # As a package, so that `from . import helpers` finds the files beside it.
    name = f"agentdb_agent_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(
        name, path, submodule_search_locations=[str(folder)]
    )
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        source = path.read_bytes()
        # Not through the bytecode cache, which misses an edit made within the same second.
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        raise ConfigError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    tools = tuple(value for value in vars(module).values() if isinstance(value, Tool))
    handler = getattr(module, "handle_message", None)
    digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]
    return AgentCode(tools, handler, digest if handler else None)
