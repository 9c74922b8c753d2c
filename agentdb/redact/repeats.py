"""Find known values in a text, in a time that does not grow with their number."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from agentdb.redact.credentials import Found, find_exact, without_overlap
from agentdb.redact.values import is_wording
from agentdb.redact.variables import spellings

_SHORTEST = 6  # characters. A shorter password would turn up in other words and numbers
_LEAST_PASSPHRASE = 16
_FEW = 64


A = TypeVar("A")


class Repeats(Generic[A]):
    """Each value has a label, and an `A` that says who may have it."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, A]] = {}  # by spelling
        self._by_start: dict[str, set[int]] = {}  # the lengths of those that start so

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, value: str, label: str, audience: A) -> None:
        if len(value) < (_LEAST_PASSPHRASE if is_wording(value) else _SHORTEST):
            return
        for spelling in spellings(value):
            self._known.setdefault(spelling, (label, audience))
            self._by_start.setdefault(spelling[:_SHORTEST], set()).add(len(spelling))

    def audience_of(self, spelling: str) -> A:
        return self._known[spelling][1]

    def find(self, text: str) -> list[Found]:
        """Outside placeholders, in order. Of two that overlap, the longer."""
        longest_first = sorted(self._places_in(text), key=lambda found: found.start - found.end)
        return without_overlap(text, longest_first)

    def _places_in(self, text: str) -> Iterator[Found]:
        if len(self._known) <= _FEW:
            for value in filter(text.__contains__, self._known):
                yield from find_exact(value, text, self._known[value][0])
            return
        for at in range(len(text)):
            for size in self._by_start.get(text[at : at + _SHORTEST], ()):
                if known := self._known.get(text[at : at + size]):
                    yield Found(known[0], at, min(at + size, len(text)))
