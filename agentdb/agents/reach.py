"""Which of its agent's tools a run is barred from, because nobody chose them for it."""

from agentdb.agents.registry import BUILT_IN
from agentdb.agents.setup import DELEGATE_TO, LoadedAgent
from agentdb.journal.kinds.runs import RunFacts
from agentdb.journal.kinds.steps import Setup
from agentdb.tools.definition import ToolError
from agentdb.tools.gate import Gate

_READING_FILES = ("read_file", "list_files", "grep")  # the others need a grant


def unlisted_tools(
    loaded: LoadedAgent, gate: Gate, facts: RunFacts, *, has_user: bool
) -> tuple[str, ...]:
    """Those that lead to other people: by the workspace, or by a fact that is stored as shared."""
    agent = loaded.definition
    risky = _READING_FILES if has_user else ("remember",) if facts.anonymous else ()
    if not agent.folder:
        return ()
    listed = () if agent.folder.parent == BUILT_IN else (*agent.tools, *(agent.allowed_tools or ()))
    chosen = (*listed, *loaded.given, *(tool.name for tool in loaded.code.tools))
    unlisted = (name for name in risky if name in loaded.tools and name not in chosen)
    return tuple(name for name in unlisted if not gate.is_granted(name, {}))


def barred_in_child(
    parent: LoadedAgent, setup: Setup, child: LoadedAgent, *, has_user: bool
) -> tuple[str, ...]:
    """An agent that the parent names comes with its own tools. Any other gets the parent's."""
    name, named = child.definition.name, _agents_named_by(parent)
    if getattr(parent.tools.get(name), "agent", None) is child.definition:
        return ()
    if name == parent.definition.name:
        return setup.barred
    if named and DELEGATE_TO + name not in named and "delegate" not in parent.definition.tools:
        agents = ", ".join(item.removeprefix(DELEGATE_TO) for item in named)
        raise ToolError(f"Refused: this agent may delegate only to {agents}.")
    named = [item for item in named if item not in setup.barred]
    if DELEGATE_TO + name in named:
        return ()
    is_limited = set(setup.barred) - {"remember"} or has_user
    if not (parent.definition.lists_tools or is_limited):
        return setup.barred
    if child.code.handler:
        raise ToolError(
            f"Refused: {name} runs its own code, so it takes the tool {DELEGATE_TO}{name}."
        )
    of_its_own = {tool.name for tool in child.code.tools}.difference(child.given)
    parents = {*named, *(spec.name for spec in setup.tools)} - of_its_own
    return tuple(item for item in (*child.tools, *_agents_named_by(child)) if item not in parents)


def _agents_named_by(loaded: LoadedAgent) -> list[str]:
    return [t for t in loaded.definition.tools if isinstance(t, str) and t.startswith(DELEGATE_TO)]
