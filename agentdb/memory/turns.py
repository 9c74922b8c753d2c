"""Weigh a conversation's turns by who spoke, and by what was said around them.

The weights were chosen on the first two LoCoMo conversations.
"""

import re
from collections.abc import Iterable

from agentdb.base.words import content_words, sentences
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.memory.dates import asks_when, day_of, tells_when
from agentdb.memory.versions import Versions
from agentdb.search.ranking import Candidate

Turn = tuple[Candidate, MessageEntry]

_OTHER_SPEAKER = 1.1  # taken from a turn whose speaker the question does not name
_TELLS_WHEN = 0.7
_OTHER_SITTING = 0.6  # of what the best turn of its day lacks against the best of all
_BACKGROUND = 0.6  # the evidence of a turn that merely belongs to the same chat
_TO_NEIGHBOUR = 0.14  # of a turn's evidence above that
_TO_ANSWER = 0.5
_PER_LOGIT = 0.08  # besides what the reranker's opinion counts for every tier


def named_speakers(query: str, messages: Iterable[MessageEntry]) -> tuple[set[str], str]:
    """Those that the query names, and the query without them."""
    named, rest = set(), query
    for speaker in filter(None, {message.payload.speaker for message in messages}):
        for name in (speaker, *content_words(speaker)[:1]):
            pattern = rf"(?<!\w){re.escape(name)}(?:['\u2019]s)?(?!\w)"
            if re.search(pattern, query, re.IGNORECASE):
                named.add(speaker)
                rest = re.sub(pattern, "", rest, flags=re.IGNORECASE)
    return named, rest if content_words(rest) else query


def gains_of_neighbours(versions: Versions, best: list[Turn]) -> dict[int, float]:
    """By entry. What is said next to a good match is often on the same subject."""
    gains: dict[int, float] = {}
    for candidate, message in best:
        if (surplus := candidate.evidence - _BACKGROUND) > 0:
            for distance, seq in _around(versions, message).items():
                share = _TO_ANSWER if distance == 1 and "?" in message.text else _TO_NEIGHBOUR
                gains[seq] = gains.get(seq, 0) + share * surplus
    return gains


def weigh_sittings(turns: list[Turn]) -> None:
    """A day that has a good match is likely to have the rest of the answer."""
    sittings = [(message.payload.conversation, day_of(message)) for _, message in turns]
    best: dict[object, float] = {}
    for sitting, (candidate, _) in zip(sittings, turns, strict=True):
        best[sitting] = max(best.get(sitting, 0), candidate.evidence)
    best_of_all = max(best.values(), default=0)
    for sitting, (candidate, _) in zip(sittings, turns, strict=True):
        candidate.evidence -= _OTHER_SITTING * (best_of_all - best[sitting])


def weigh_words(turns: list[Turn], query: str, speakers: set[str]) -> None:
    wants_a_time = asks_when(query)
    for candidate, message in turns:
        if speakers and message.payload.speaker not in speakers:
            candidate.evidence -= _OTHER_SPEAKER
        if wants_a_time and tells_when(message.text):
            candidate.evidence += _TELLS_WHEN


def weigh_logits(turns: list[Turn]) -> None:
    """Against the best turn's, so that turns as a whole do not push out facts."""
    logits = [candidate.logit for candidate, _ in turns if candidate.logit is not None]
    for candidate, _ in turns if logits else ():
        logit = min(logits) if candidate.logit is None else candidate.logit
        candidate.evidence -= _PER_LOGIT * (max(logits) - logit)


def prompt_in(previous: str) -> str:
    """The part of a turn that the next one answers: its questions, or else its end."""
    parts = sentences(previous)
    return " ".join([part for part in parts if part.endswith("?")][-2:] or parts[-1:])


def _around(versions: Versions, message: MessageEntry) -> dict[int, int]:
    """The two turns before a message and the two after it, by their distance."""
    around = {}
    if previous := message.facts.previous:
        around[-1] = previous
        sql = "SELECT facts ->> 'previous' FROM entries WHERE seq = ?"
        around[-2] = versions.store.value(sql, (previous,))
    later = versions.store.rows(
        "SELECT position, entry, (SELECT facts ->> 'previous' FROM entries WHERE seq = entry) "
        "FROM memory_versions WHERE user_id = ? AND tier = 'message' AND namespace = ? "
        "AND position > ? ORDER BY position LIMIT 2",
        (message.user, message.payload.conversation, message.position),
    )
    last = message.position
    for distance, (position, seq, follows) in enumerate(later, 1):
        if follows != last:
            break
        around[distance], last = seq, position
    return {distance: seq for distance, seq in around.items() if seq}
