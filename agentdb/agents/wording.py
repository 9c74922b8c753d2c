"""Tell agentdb's own wording in a set-up from what its users wrote, so that `forget` spares it."""

from functools import cache
from pathlib import Path

from agentdb.agents.registry import BUILT_IN, read_agent
from agentdb.journal.kinds.steps import Setup, UsersParts
from agentdb.journal.rows import ranges_of
from agentdb.tools.built_in import built_in_tools

PROMPTS = Path(__file__).with_name("prompts")


def users_parts(setup: Setup) -> UsersParts:
    """Whatever this version does not ship. A run records it, since later versions ship others."""
    lines, descriptions = _shipped_lines(), _shipped_descriptions()
    numbers = (n for n, line in enumerate(setup.prompt.split("\n")) if line not in lines)
    return UsersParts(
        tuple(ranges_of(numbers)),
        tuple(name for name, text in setup.wording.items() if set(text.split("\n")) - lines),
        tuple(
            tool.name
            for tool in setup.tools
            if not tool.description.startswith(descriptions.get(tool.name, ()))
        ),
    )


def built_in_names() -> set[str]:
    """Of agents and tools."""
    return {*(folder.name for folder in BUILT_IN.iterdir()), *_shipped_descriptions()}


@cache
def _shipped_lines() -> frozenset[str]:
    texts = [path.read_text("utf-8") for path in PROMPTS.glob("*.md")]
    texts += [read_agent(folder).instructions for folder in BUILT_IN.iterdir()]
    return frozenset(line for text in texts for line in text.split("\n"))


@cache
def _shipped_descriptions() -> dict[str, tuple[str, ...]]:
    """How each starts. That of `delegate` goes on with the names of the project's agents."""
    return {tool.name: (tool.spec.description.removesuffix("."),) for tool in built_in_tools(())}
