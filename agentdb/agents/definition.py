"""An agent: what it is told, the tools that it has, and the form of its answer."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Generic

from agentdb.base.compat import Answer
from agentdb.base.shapes import Shape, shape_of
from agentdb.base.text import one_line
from agentdb.errors import UsageError
from agentdb.host.settings import settings_from
from agentdb.providers.scripted import ScriptedModel
from agentdb.tools.built_in.delegation import answer_of
from agentdb.tools.caller import CallingRun
from agentdb.tools.definition import Tool, ToolResult, as_tool, tool

_DESCRIBED_CHARS = 200
_LONGEST_FIRST_SENTENCE = 800
# The dot after a short word may be an initial's or a title's, inside a name.
_SENTENCE_END = re.compile(r"(?<=\w{4}[.!?])\s|(?<=\u3002)|\n\n|\Z")


class Agent(Generic[Answer]):
    """Pass it as `agent=`. It holds no state, so any number of runs and threads may share it.

    instructions: the system prompt, or a function of a `ToolContext` that gives it.
    tools: callables, other agents, and the names of built-in or MCP tools. It has no others.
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
        tools: "Iterable[str | Callable[..., Any] | Agent[Any]]" = (),
        output: type[Answer] | UnionType | Mapping[str, Any] | None = None,
        model: str | ScriptedModel | None = None,
        settings: Mapping[str, Any] | None = None,
        handler: Callable[..., Any] | None = None,
    ) -> None:
        self._check(name, instructions, handler)
        if not isinstance(model, str | ScriptedModel | None):
            raise UsageError(f"The model of {name} must be a name, not {model!r}.")
        listed = [tools] if isinstance(tools, str | Agent) or callable(tools) else tools
        self.name = name
        self.instructions = instructions
        self.tools: tuple[str | Tool, ...] = tuple(
            item if isinstance(item, str) else as_tools([item])[0] for item in listed
        )
        self.output = output_shape(output)
        self.model = model
        self.settings = settings_from(settings)
        self.handler = handler
        names = [item if isinstance(item, str) else item.name for item in self.tools]
        for twice in (each for each in names if names.count(each) > 1):
            raise UsageError(f"The agent {name} has two tools called {twice}. Give one a name=.")
        specialists_in([self])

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


@dataclass(frozen=True)
class Specialist(Tool):
    """An agent as another's tool. A call of it is a child run."""

    agent: Agent[Any] | None = None


def as_tools(given: Any) -> list[Tool]:
    items = [given] if callable(given) or isinstance(given, Agent) else given
    return [_specialist(item) if isinstance(item, Agent) else as_tool(item) for item in items]


def specialists_in(items: Iterable[object]) -> dict[str, Agent[Any]]:
    """By name: the agents among these tools and these agents' tools, at any depth."""
    found: dict[str, Agent[Any]] = {}
    parts = list(items)
    names = {item.name: item for item in parts if isinstance(item, Agent)}
    for part in parts:
        if isinstance(part, Agent):
            parts += part.tools
        elif isinstance(part, Specialist) and part.agent and found.get(part.name) is not part.agent:
            if names.setdefault(part.name, part.agent) is not part.agent:
                raise UsageError(
                    f"Two agents are called {part.name}. A run knows each by its name."
                )
            found[part.name] = part.agent
            parts.append(part.agent)
    return found


def _specialist(agent: Agent[Any]) -> Specialist:
    def give_task(caller: CallingRun, task: str) -> ToolResult:
        return answer_of(caller, agent.name, task)

    about = _opening_of(agent.instructions) if isinstance(agent.instructions, str) else ""
    description = f"Give a task to the agent {agent.name}, and get its answer."
    description += f" It is told: {about}" if about else ""
    return Specialist(
        give_task,
        tool(give_task, name=agent.name).name,  # which refuses a name that no vendor takes
        idempotent=True,  # after a crash the child is found again by its id, and resumed
        built_in=True,
        placeholders="kept",
        description=description,
        agent=agent,
    )


def _opening_of(instructions: str) -> str:
    """Whole sentences: neither erasure nor redaction would know a name or a key that was cut."""
    text = instructions.strip()
    first, *later = (found.start() for found in _SENTENCE_END.finditer(text))
    end = max((each for each in later if each <= _DESCRIBED_CHARS), default=first)
    return one_line(text[:end]) if end <= _LONGEST_FIRST_SENTENCE else ""


def output_shape(output: Any) -> Shape | None:
    """None for an answer that is plain text."""
    try:
        return None if output is None or output is str else shape_of(output)
    except TypeError as error:
        raise UsageError(
            f"That output is no JSON Schema, nor a type that JSON has: {error}"
        ) from error
