"""An agent: what it is told, the tools that it has, and the form of its answer."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Generic

from agentdb.base.compat import Answer
from agentdb.base.shapes import Shape, shape_of
from agentdb.errors import UsageError
from agentdb.host.settings import settings_from
from agentdb.tools.definition import Tool, as_tool


class Agent(Generic[Answer]):
    """Pass it as `agent=`. It holds no state, so any number of runs and threads may share it.

    instructions: the system prompt, or a function of a `ToolContext` that gives it.
    tools: callables, and the names of built-in or MCP tools. The agent has no others.
    output: the type of `run.output`, or a JSON Schema.
    model: replaces the primary provider's.
    settings: such as {"temperature": 0}.
    handler: a `handle_message(message, context)`, which replaces the loop.
    """

    # A SKILL.md can set these.
    folder: Path | None = None  # its other files are the agent's to read
    lists_tools = True  # if not, it has every built-in tool and every MCP server's
    parallel = True  # its read-only calls run at once
    # Its `allowed-tools`, which other hosts run unasked. Here a file grants nothing.
    allowed_tools: tuple[str, ...] | None = None

    def __init__(
        self,
        name: str,
        instructions: str | Callable[..., Any] = "",
        *,
        tools: Iterable[str | Callable[..., Any]] = (),
        output: type[Answer] | UnionType | Mapping[str, Any] | None = None,
        model: str | None = None,
        settings: Mapping[str, Any] | None = None,
        handler: Callable[..., Any] | None = None,
    ) -> None:
        self._check(name, instructions, handler)
        if not isinstance(model, str | None):
            raise UsageError(f"The model of {name} must be a name, not {model!r}.")
        listed = [tools] if isinstance(tools, str) or callable(tools) else tools
        self.name = name
        self.instructions = instructions
        self.tools: tuple[str | Tool, ...] = tuple(
            item if isinstance(item, str) else as_tool(item) for item in listed
        )
        self.output = output_shape(output)
        self.model = model
        self.settings = settings_from(settings)
        self.handler = handler
        names = [item if isinstance(item, str) else item.name for item in self.tools]
        for twice in (each for each in names if names.count(each) > 1):
            raise UsageError(f"The agent {name} has two tools called {twice}. Give one a name=.")

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    def _check(self, name: str, instructions: object, handler: object) -> None:
        # The chain holds the name for good, so it must not be free text.
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w .-]{0,79}", name)):
            raise UsageError(
                f"{name!r} cannot name an agent. Use up to 80 letters, digits, spaces and _ . -."
            )
        if not (isinstance(instructions, str) or callable(instructions)):
            raise UsageError(
                f"The instructions of {name} must be text, or a function that gives it."
            )
        if not (handler is None or callable(handler)):
            raise UsageError(f"The handler of {name} must be a function.")


def output_shape(output: Any) -> Shape | None:
    """None for an answer that is plain text."""
    try:
        return None if output is None or output is str else shape_of(output)
    except TypeError as error:
        raise UsageError(
            f"That output is no JSON Schema, nor a type that JSON has: {error}"
        ) from error
