"""Which memories a run may be shown, and how each reads in a prompt."""

from agentdb.base.passages import Passage
from agentdb.base.text import brief, one_line
from agentdb.base.words import content_words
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
    if not (opening.facts.trial or opening.facts.anonymous):
        namespaces |= dict.fromkeys(EXPERIENCE, str(opening.name))
    if opening.payload.conversation:
        namespaces["message"] = opening.payload.conversation
    return Scope(list(namespaces), namespaces, before=opening.seq, for_run=True)


def namespace_of_run(opening: RunEntry, wanted: str) -> str:
    """Where the run's writes to memory go. A trial has scratch space that ends with it."""
    return f"trial {opening.id} {wanted}" if opening.facts.trial else wanted


def memory_passage(hit: Recollection, max_chars: int, query: str) -> Passage:
    return Passage(
        f"memory/{hit.id[:8]}", 1, _excerpt(hit.content, max_chars, query), hit.key or ""
    )


def memory_line(hit: Recollection, passage: Passage) -> str:
    """One line, so that a memory cannot pass for another part of the prompt."""
    labels = {
        "episodic": "earlier run",
        "message": f"{hit.speaker} said",
        "pattern": _VERDICTS.get(str(hit.metadata.get("kind"))),
    }
    label = labels.get(hit.tier) or hit.key or "fact"
    return one_line(f"- {passage.span.citation} {label}, {hit.day}: {passage.text}")


def _excerpt(text: str, max_chars: int, query: str) -> str:
    """The text's start, unless a later stretch has more of the query's words."""
    text, wanted = one_line(text), {word[:5] for word in content_words(query)}
    if len(text) <= max_chars:
        return text

    def matches(start: int) -> int:
        return len(
            wanted & {word[:5] for word in content_words(text[start : start + max_chars - 60])}
        )

    step = max(max_chars // 2, 1)
    start = max(range(0, len(text), step), key=matches)
    rest = "\u2026" + text[start:].partition(" ")[2] if start else text
    return brief(rest, max_chars)
