"""Which of its agent's tools a run is barred from, because nobody chose them for it."""

from collections.abc import Collection

from agentdb.agents.registry import BUILT_IN, FolderAgent
from agentdb.agents.setup import DELEGATE_TO, LoadedAgent
from agentdb.journal.kinds.steps import Setup
from agentdb.tools.definition import ToolError

_READING_FILES = ("read_file", "list_files", "grep")  # the others need a grant


def unlisted_file_tools(loaded: LoadedAgent, granted: Collection[str]) -> list[str]:
    """For a user's run. The workspace is the same for all, and may hold what others have said."""
    agent = loaded.definition
    if not isinstance(agent, FolderAgent):
        return []
    listed = () if agent.folder.parent == BUILT_IN else (*agent.tools, *(agent.wishes_for or ()))
    chosen = {*granted, *loaded.given, *(tool.name for tool in loaded.code.tools)}
    return [n for n in _READING_FILES if n in loaded.tools and n not in listed and n not in chosen]


def barred_in_child(
    parent: LoadedAgent, setup: Setup, child: LoadedAgent, *, has_user: bool
) -> tuple[str, ...]:
    """An agent that the parent names comes with its own tools. Any other gets the parent's."""
    name, listed = child.definition.name, parent.definition.tools
    if name == parent.definition.name:
        return setup.barred
    named = [item for item in _agents_named_by(parent) if item not in setup.barred]
    if DELEGATE_TO + name in named:
        return ()
    if named and "delegate" not in listed:
        agents = ", ".join(item.removeprefix(DELEGATE_TO) for item in named)
        raise ToolError(f"Refused: this agent may delegate only to {agents}.")
    if not (getattr(parent.definition, "lists_tools", True) or setup.barred or has_user):
        return ()
    own = {*named, *(spec.name for spec in setup.tools)}
    return tuple(item for item in (*child.tools, *_agents_named_by(child)) if item not in own)


def _agents_named_by(loaded: LoadedAgent) -> list[str]:
    return [t for t in loaded.definition.tools if isinstance(t, str) and t.startswith(DELEGATE_TO)]
