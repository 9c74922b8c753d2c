"""What a task's wording hints about its author. Two hints close in time make a preference."""

import re

from agentdb.base.text import start_of
from agentdb.base.words import content_words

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
