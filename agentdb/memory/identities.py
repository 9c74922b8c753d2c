"""Tell which messages of a history are new, and which of the earlier ones it has abandoned."""

from collections import Counter
from typing import NamedTuple

from agentdb.journal.kinds.knowledge import MessageFacts, Said


class Identity(NamedTuple):
    """What tells one message of a conversation from another."""

    words: tuple[str, str | None, str] | None  # the role, the speaker and the text, unless erased
    at: str | None

    @classmethod
    def of(cls, said: Said | None, facts: MessageFacts) -> "Identity":
        # The text of a revision is no longer the one that was imported.
        words = None if said is None or facts.revises else (said.role, said.speaker, said.content)
        return cls(words, facts.occurred_at)

    def matches(self, new: "Identity") -> bool:
        """An earlier import may not have read the time that it has now."""
        if self.words is None:
            return self.at is None or new.at in (None, self.at)
        return self.words == new.words and self.at in (None, new.at)


def is_stored_as(then: set[Identity], today: set[Identity], stored: set[Identity]) -> bool:
    """Whether an earlier import has a message in the form `then`, or had until it was erased."""
    erased = {Identity(None, at) for at in {new.at for new in today} - {old.at for old in then}}
    return not ((today - then) | erased) & stored and any(
        {old, Identity(old.words, None)} & stored or (old.at and Identity(None, old.at) in stored)
        for old in then - today
    )


def abandoned_among(
    current: list[Identity], history: list[Identity], abandoned: list[Identity]
) -> list[int]:
    """Positions in `current`. Empty if it goes on with a message that the file does not know.

    Such a file is the older one, and the person may have gone back to that branch since.
    """
    left, found, position = Counter(abandoned), list[int](), 0
    kept = {message: place for place, message in enumerate(history)}
    only_then = {each.at for each in abandoned} - {each.at for each in history}
    for place, message in enumerate(current):
        if not found and position < len(history) and message.matches(history[position]):
            position += 1
        elif left[message] > 0 or (message.words is None and message.at in only_then):
            left[message] -= 1
            found.append(place)
        elif message in kept:
            position = kept[message] + 1
        elif found and message.words:
            return []
    return found


def not_yet_among(had: list[Identity], history: list[Identity]) -> list[int]:
    """Positions in `history`. A message without a time is known only by its place among others."""
    known = max(_as_grown(had, history), _overlap(had, history))
    timed = Counter(message for message in had if message.at)
    new = []
    for position in range(len(history)):
        alike = (history[position], Identity(None, history[position].at))
        if match := next(filter(timed.get, alike), None):
            timed[match] -= 1
        elif position >= known:
            new.append(position)
    return new


def _as_grown(had: list[Identity], history: list[Identity]) -> int:
    """How many messages are known, if the history is `had` grown longer. Gaps were erased."""
    position = 0
    for message in had:
        while position < len(history) and not message.matches(history[position]):
            position += 1
        if position == len(history):
            return 0
        position += 1
    # Each of a few short messages may well be in another history too.
    return position if position <= 2 * len(had) and (position == len(had) or len(had) > 2) else 0


def _overlap(had: list[Identity], history: list[Identity]) -> int:
    """How much of the history's start is known: all of it anywhere, or some of it at the end."""
    for start in range(len(had)):
        length = min(len(had) - start, len(history))
        part = had[start : start + length]
        if any(old.words for old in part) and all(map(Identity.matches, part, history)):
            return length
    return 0
