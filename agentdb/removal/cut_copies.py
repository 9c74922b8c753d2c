"""Find what is left of a text where a copy of it was cut: its start or its end alone.

Titles, episodes, chunks and error messages are all cut somewhere. Half of a name is too little to
search the whole file for. So it counts only in an entry that may be a copy of one that holds the
text, and only if the same letters stand beside it there.
"""

import re
from collections.abc import Iterable, Iterator

from agentdb.base.text import ELLIPSIS
from agentdb.removal.needle import Place

_LEAST_LETTERS = 3
_LEAST_BEFORE_ELLIPSIS = 5  # where no whole copy exists to compare it with
_CONTEXT_LETTERS = 12
_CERTAIN_LETTERS = 10  # of the piece and its context together
_LONGEST_GAP = 64
_LINE_NUMBER = re.compile(r"^\d+\|", re.MULTILINE)
_CUT = re.compile(r"[^\w\n]{0,24}(?:\n|\Z)| ?\.\.\.")


class CutCopies:
    def __init__(self, text: str) -> None:
        letters = _letters(text)
        self._starts = _Starts(letters)
        self._ends = _Starts(letters[::-1])  # an end is a start, read backwards

    def learn(self, text: str, places: Iterable[Place]) -> None:
        """Note what stands on either side of the text, at these places."""
        for start, end in places:
            self._starts.contexts.add(_context(_plain(text[max(start - 200, 0) : start])))
            self._ends.contexts.add(_context(_plain(text[end : end + 200])[::-1]))

    def places_in(self, text: str) -> list[Place]:
        text = _plain(text)
        ends = self._ends.places_in(text[::-1])
        return [*self._starts.places_in(text), *((len(text) - b, len(text) - a) for a, b in ends)]

    def may_end_in_ellipsis(self, folded_json: str) -> bool:
        return ELLIPSIS in folded_json and bool(self._starts.first.search(folded_json))

    def places_before_ellipsis(self, text: str) -> list[Place]:
        """Where agentdb has shortened something, such as an error, and kept no whole copy."""
        return [
            (start, end)
            for start, end, count in (self._starts.pieces_in(text) if ELLIPSIS in text else ())
            if count >= _LEAST_BEFORE_ELLIPSIS and ELLIPSIS in text[end : end + 6]
        ]


class _Starts:
    def __init__(self, letters: str) -> None:
        self._letters = letters
        self.first = re.compile(rf"[\W_]{{0,{_LONGEST_GAP}}}".join(letters[:_LEAST_LETTERS]), re.I)
        self.contexts: set[str] = set()  # the letters before each whole copy

    def pieces_in(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Where each piece starts and ends, and its number of letters. No letter follows one."""
        for match in self.first.finditer(text) if len(self._letters) > _LEAST_LETTERS else ():
            end = match.end()
            for count in range(_LEAST_LETTERS, len(self._letters)):
                gap = text[end : end + _LONGEST_GAP]
                skipped = next((i for i, character in enumerate(gap) if character.isalnum()), None)
                if skipped != 0:
                    yield match.start(), end, count
                if skipped is None or gap[skipped].lower() != self._letters[count]:
                    break
                end += skipped + 1

    def places_in(self, text: str) -> list[Place]:
        places = []
        for start, end, count in self.pieces_in(text):
            own = _context(text[max(start - 200, 0) : start])
            shared = [
                min(len(own), len(c)) for c in self.contexts if own.endswith(c) or c.endswith(own)
            ]
            if shared and (count + max(shared) >= _CERTAIN_LETTERS or _CUT.match(text, end)):
                places.append((start, end))
        return places


def _plain(text: str) -> str:
    """Without a passage's line numbers, and as long as before."""
    return _LINE_NUMBER.sub(lambda match: " " * len(match[0]), text)


def _context(before: str) -> str:
    return _letters(before)[-_CONTEXT_LETTERS:]


def _letters(text: str) -> str:
    return "".join(character.lower()[0] for character in text if character.isalnum())
