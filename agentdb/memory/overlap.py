"""Find which messages of a history a conversation has already, so that no import adds one twice."""

from collections import Counter
from typing import NamedTuple


class Identity(NamedTuple):
    words: tuple[str, str | None, str] | None  # the role, the speaker and the text, unless erased
    at: str | None

    def matches(self, new: "Identity") -> bool:
        return self == new or (self.words is None and new.at in (None, self.at))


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
    """How much of the history is known, if it has all of `had` in order. Gaps have been erased."""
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
