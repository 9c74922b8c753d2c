"""Find known values in a text, in a time that does not grow with their number."""

from collections.abc import Iterable

from agentdb.redact.credentials import Found, find_exact, without_overlap
from agentdb.redact.values import is_wording
from agentdb.redact.variables import spellings

_SHORTEST = 6  # characters. A shorter password would turn up in other words and numbers
_LEAST_PASSPHRASE = 16
_FEW = 64


class Repeats:
    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self.originals: dict[str, str] = {}  # the value of which each text is a spelling
        self._by_start: dict[str, set[int]] = {}  # the lengths of those that start so

    def add(self, value: str, label: str) -> None:
        if len(value) < (_LEAST_PASSPHRASE if is_wording(value) else _SHORTEST):
            return
        for spelling in spellings(value):
            self._labels.setdefault(spelling, label)
            self.originals.setdefault(spelling, value)
            self._by_start.setdefault(spelling[:_SHORTEST], set()).add(len(spelling))

    def find(self, text: str) -> list[Found]:
        """Outside placeholders, in order. Of two that overlap, the longer."""
        values = sorted(self._present_in(text), key=len, reverse=True)
        found = [place for v in values for place in find_exact(v, text, self._labels[v])]
        return without_overlap(text, found)

    def _present_in(self, text: str) -> Iterable[str]:
        if len(self._labels) <= _FEW:
            return [value for value in self._labels if value in text]
        starts = ((at, self._by_start.get(text[at : at + _SHORTEST])) for at in range(len(text)))
        pieces = (text[at : at + size] for at, sizes in starts if sizes for size in sizes)
        return self._labels.keys() & pieces
