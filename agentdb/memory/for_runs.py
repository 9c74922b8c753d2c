"""Memory as a run meets it: what it may be shown, how that reads, and what its task hints at."""

import re

from agentdb.base.passages import Passage
from agentdb.base.text import brief, one_line, start_of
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

_CUES = {
    "style: concise": r"brief(ly)?|concise(ly)?|in short|short answer|tl;?dr|one sentence",
    "style: bullet points": r"bullets?|bullet points|as a list",
    "style: step by step": r"step[ -]by[ -]step|walk me through",
    "depth: detailed": r"in (detail|depth)|in-depth|detailed|thorough(ly)?",
    "depth: overview": r"overview|high[ -]level|big picture",
    "domain: security": r"security|vulnerabilit(y|ies)|cve|exploits?",
    "domain: databases": r"sql|sqlite|postgres(ql)?|databases?",
    "domain: infrastructure": r"kubernetes|docker|terraform|helm",
    "domain: frontend": r"css|react|frontend|front-end",
}
_READ_CHARS = 2000
_TOPIC, _TOPIC_WORDS = "asked about ", 6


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


def preference_signals(task: str) -> list[str]:
    text = task[:_READ_CHARS]
    return [cue for cue, words in _CUES.items() if re.search(rf"\b({words})\b", text, re.I)]


def is_cue(signal: str) -> bool:
    """It is in agentdb's words, and has none of the task's."""
    return signal in _CUES


def shared_topic(topic: str, task: str) -> str | None:
    """Only the words that the task has too, so that no other run's words get into its prompt."""
    own = set(content_words(task[:_READ_CHARS]))
    shared = [word for word in topic.removeprefix(_TOPIC).split() if word in own]
    return _TOPIC + " ".join(shared) if shared else None


def topic_of(task: str) -> str | None:
    words = list(dict.fromkeys(content_words(start_of(task, _READ_CHARS))))[:_TOPIC_WORDS]
    return _TOPIC + " ".join(words) if words else None
