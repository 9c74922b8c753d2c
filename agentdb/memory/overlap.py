"""Find which messages of a history a conversation has already, so that no import adds one twice."""

from collections import Counter
from typing import NamedTuple


class Identity(NamedTuple):
    role: str
    content: str | None  # None stands for any
    at: str | None

    def matches(self, new: "Identity") -> bool:
        return self == new or (
            self.content is None and self.role == new.role and new.at in (None, self.at)
        )


def not_yet_among(had: list[Identity], history: list[Identity]) -> list[int]:
    """Positions in `history`. A message without a time is known only by its place among others."""
    known = max(_as_grown(had, history), _overlap(had, history))
    timed = Counter(message for message in had if message.at) - Counter(history[:known])
    new = []
    for position in range(known, len(history)):
        if timed[history[position]]:
            timed[history[position]] -= 1
        else:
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
        if all(had[start + n].matches(history[n]) for n in range(length)):
            return length
    return 0
