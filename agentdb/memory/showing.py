"""Which memories a run may be shown, and how each reads in a prompt."""

from agentdb.base.passages import Passage
from agentdb.base.text import brief, one_line
from agentdb.journal.kinds.knowledge import Recollection
from agentdb.journal.kinds.runs import RunEntry
from agentdb.memory.recall import STATED, Scope
from agentdb.memory.tiers import DEFAULT_NAMESPACE
from agentdb.memory.versions import EXPERIENCE

_VERDICTS = {
    "pattern": "pattern (a run that was judged good)",
    "antipattern": "antipattern (a run that was judged bad)",
}


def scope_of_run(opening: RunEntry) -> Scope:
    """Statements, the agent's own episodes, and the run's own conversation."""
    namespaces = dict.fromkeys(STATED, DEFAULT_NAMESPACE)
    if not opening.facts.trial:
        namespaces |= dict.fromkeys(EXPERIENCE, str(opening.name))
    if opening.payload.conversation:
        namespaces["message"] = opening.payload.conversation
    return Scope(list(namespaces), namespaces, before=opening.seq, for_run=True)


def namespace_of_run(opening: RunEntry, wanted: str) -> str:
    """Where the run's writes to memory go. A trial has scratch space that ends with it."""
    return f"trial {opening.id} {wanted}" if opening.facts.trial else wanted


def memory_passage(hit: Recollection, max_chars: int) -> Passage:
    return Passage(f"memory/{hit.id[:8]}", 1, brief(hit.content, max_chars), hit.key or "")


def memory_line(hit: Recollection, passage: Passage) -> str:
    """One line, so that a memory cannot pass for another part of the prompt."""
    labels = {
        "episodic": "earlier run",
        "message": f"{hit.speaker} said",
        "pattern": _VERDICTS.get(str(hit.metadata.get("kind"))),
    }
    label = labels.get(hit.tier) or hit.key or "fact"
    return one_line(f"- {passage.span.citation} {label}, {hit.at[:10]}: {passage.text}")
