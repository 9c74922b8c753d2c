"""Text to erase, as it may stand in a payload: in any case, wrapped over lines, or encoded."""

import base64
import html
import html.entities
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from urllib.parse import quote

import regex

from agentdb.base.text import ERASED
from agentdb.base.words import UNSPACED
from agentdb.redact import PLACEHOLDER
from agentdb.removal.own_wording import own_phrases, own_words

Place = tuple[int, int]  # where something starts and ends in a text

_FLAGS = regex.IGNORECASE | regex.FULLCASE
# Between two words: spaces, punctuation, escapes of either, and a passage's line numbers.
_SEPARATOR = r"(?:\n\d+\||\\n\d+\||\\[nrt]|\\u00[0-7]\w|%(?:25)?[0-7][0-9A-F]|&#?\w{2,8};|[\W_])"
# Inside a word: soft hyphens, zero-width signs, and the dot that a Turkish capital I folds to.
_INVISIBLE = "\u00ad\u200b\u200c\u200d\u2060\ufeff\u0307"
_BREAK = rf"(?:[{_INVISIBLE}]\n?|-\r?\n)"
_BREAK_IN_JSON = re.compile(rf"[{_INVISIBLE}](?:\\n)?|-(?:\\r)?\\n")
_ANY_I = "iI\u0130\u0131"
_LETTER = rf"[^\W_{UNSPACED}]"
_WORD_START = rf"(?:(?<!{_LETTER})|(?<=\\[nrt]|%[0-9A-F]{{2}}))"
_MARKS = re.compile(rf"{PLACEHOLDER.pattern}|{re.escape(ERASED)}")
_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:[0-9a-f]{16})?(?![0-9a-f])")
_SHORTEST_ENCODED = 6  # bytes; a shorter text would turn up in base64 by chance


class Needle:
    """Any of several texts. It never matches inside agentdb's own wording, ids or marks."""

    def __init__(
        self, texts: Iterable[str], is_own_id: Callable[[str], object], *, whole_words: bool = False
    ) -> None:
        texts = [text.strip() for text in texts]
        spellings = sorted({form for text in texts for form in _spellings(text)}, key=len)[::-1]
        # An encoding hides the letters, so the usual cases are encoded one by one.
        cases = {case(text) for text in texts for case in (str, str.lower, str.title, str.upper)}
        encoded = {form for text in cases for form in _encoded(text.encode(errors="replace"))}
        pattern = "|".join(map(_pattern_of, spellings)) or "(?!)"
        if whole_words:
            pattern = f"{_WORD_START}(?:{pattern})(?!{_LETTER})"
        exact = [f"(?-i:{regex.escape(form)})" for form in sorted(encoded)]
        self._pattern = regex.compile("|".join([pattern, *exact]), _FLAGS)
        words = (max(regex.findall(r"[^\W_]+", form) or ["_"], key=len) for form in spellings)
        self._hints = {_without_breaks(word.casefold()) for word in (*words, *encoded)}
        self._is_own_id = is_own_id
        self._phrases = [phrase for phrase in own_phrases() if self._pattern.search(phrase)]

    def may_be_in(self, folded_json: str) -> bool:
        """A quick test of a payload that is case-folded, but not parsed."""
        folded_json = _without_breaks(folded_json)
        return any(hint in folded_json for hint in self._hints)

    def places_in(self, text: str) -> list[Place]:
        found = [] if text in own_words() else [m.span() for m in self._pattern.finditer(text)]
        return [place for place in found if not self._is_ours(text, *place)]

    def is_in(self, text: str) -> bool:
        return bool(self.places_in(text))

    def _is_ours(self, text: str, start: int, end: int) -> bool:
        for phrase in self._phrases:
            if phrase in text[max(end - len(phrase), 0) : start + len(phrase)]:
                return True
        near = (max(start - 50, 0), end + 50)
        for mark in _MARKS.finditer(text, *near):
            if mark.start() < start and end < mark.end():
                return True
        ids = (id for id in _ID.finditer(text, *near) if id.start() <= start and end <= id.end())
        return any(id.span() != (start, end) and self._is_own_id(id[0]) for id in ids)


def without(text: str, places: Iterable[Place]) -> str:
    """It reads [erased] in those places, on as many lines as before."""
    parts, kept_from = [], 0
    for start, end in sorted(places):
        if start >= kept_from:
            parts += [text[kept_from:start], ERASED]
        parts.append("\n" * text.count("\n", max(start, kept_from), end))
        kept_from = max(kept_from, end)
    return "".join([*parts, text[kept_from:]])


def word_around(text: str, place: Place) -> str | None:
    """The longer word of which the match is only a part, if it is."""
    start, end = place
    before = regex.search(rf"(?r){_LETTER}{{0,40}}\Z", text, endpos=start)
    after = regex.match(rf"{_LETTER}{{0,40}}", text, pos=end)
    word = text[before.start() if before else start : after.end() if after else end]
    return word if len(word) > end - start else None


def _spellings(text: str) -> Iterator[str]:
    for form in (unicodedata.normalize(name, text) for name in ("NFC", "NFD")):
        yield from (form, quote(form, safe="", errors="replace"), html.escape(form))
        if not form.isascii():
            yield json.dumps(form)[1:-1]
            for entity in (_decimal_entity, _hex_entity, _named_entity):
                yield "".join(c if c.isascii() else entity(ord(c)) for c in form)


def _decimal_entity(code: int) -> str:
    return f"&#{code};"


def _hex_entity(code: int) -> str:
    return f"&#x{code:x};"


def _named_entity(code: int) -> str:
    return f"&{html.entities.codepoint2name.get(code, f'#{code}')};"


def _encoded(data: bytes) -> Iterator[str]:
    """As hex, and the part of its base64 that does not depend on what stands around it."""
    if len(data) < _SHORTEST_ENCODED:
        return
    yield from (data.hex(), data.hex().upper())
    for offset in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            digits = encode(bytes(offset) + data).decode()
            yield digits[-(-offset * 4 // 3) : (offset + len(data)) * 4 // 3]


def _pattern_of(spelling: str) -> str:
    words = regex.split(r"(?<=[^\W_])[\W_]++(?=[^\W_])", spelling)
    pattern = _word_pattern(words[0])
    for before, word in pairwise(words):
        least = 0 if before[-1].isdigit() and word[0].isdigit() else 1  # as in a card's number
        pattern += f"{_SEPARATOR}{{{least},64}}?{_word_pattern(word)}"
    return str(pattern)


def _word_pattern(word: str) -> str:
    """Whole too, since only then does "ss" match its one-letter form."""
    letters = (f"[{_ANY_I}]" if letter in _ANY_I else regex.escape(letter) for letter in word)
    return f"(?:{regex.escape(word)}|{f'{_BREAK}?'.join(letters)})"


def _without_breaks(folded_json: str) -> str:
    if folded_json.isascii() and "-\\" not in folded_json:
        return folded_json
    return _BREAK_IN_JSON.sub("", folded_json).replace("\u0131", "i")
