"""Text to erase, as it may stand in a payload: in any case, wrapped over lines, or encoded."""

import base64
import binascii
import html
import html.entities
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from urllib.parse import quote

import re2
import regex

from agentdb.base.text import ERASED
from agentdb.base.words import UNSPACED
from agentdb.redact import PLACEHOLDER
from agentdb.search.chunking import blobs_in

Place = tuple[int, int]  # where something starts and ends in a text

_FLAGS = regex.IGNORECASE | regex.FULLCASE
# Between two words: spaces, punctuation, escapes of either, and a passage's line numbers.
# `(?-f:` is where no case needs folding in full, which makes each set slow to compile.
_SEPARATOR = r"(?-f:\n\d+\||\\n\d+\||\\[nrt]|\\u00[0-7]\w|%(?:25)?[0-7][0-9A-F]|&#?\w{2,8};|[\W_])"
# Inside a word: soft hyphens, zero-width signs, and the dot that a Turkish capital I folds to.
_INVISIBLE = "\u00ad\u200b\u200c\u200d\u2060\ufeff\u0307"
_BREAK = rf"(?-f:[{_INVISIBLE}]\n?|-\r?\n)"
_BREAK_IN_JSON = re.compile(rf"[{_INVISIBLE}](?:\\n)?|-(?:\\r)?\\n")
_ANY_I = "iI\u0130\u0131"
_LETTER = rf"(?-f:[^\W_{UNSPACED}])"
_WORD_START = rf"(?:(?<!{_LETTER}\u00ad?)|(?<=\\[nrt]|%[0-9A-F]{{2}}))"
_WORD_END = rf"(?!\u00ad?{_LETTER}|(?<=n)['\u2019]t\b)"  # "don't" is one word
# A match may cover one of these whole, but not begin or end inside it.
_OUR_MARKS = (
    rf"{PLACEHOLDER.pattern}|{re.escape(ERASED)}|(?m:^\d+\|)|:\d+(?:-\d+)?\]"
    r"|\b(?:memory/[0-9a-f]{8}|graph/(?:path|neighbours))\b"
)
_LONG_NUMBERS = (
    r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
    r"|(?<![\d.])(?!\d+\.0+(?!\.?\d))\d+(?:\.\d+)+|(?<![\d,])\d{1,3}(?:,\d{3})+(?!,?\d)"
)
_ADDRESS = r"[\w.+-]+@[\w-]+(?:\.[\w-]+)*"
_NEAR = 64  # characters on either side of a match that are looked at
_DATA_URL = re.compile(r"(?<=;base64,)[\w+/=-]+")
_ENCODING = r"[A-Za-z0-9+/_-]"
_SHORTEST_ENCODED = 6  # bytes; a shorter text would turn up in base64 by chance


class Needle:
    """Any of several texts. It never matches in binary data, nor inside agentdb's own marks."""

    def __init__(self, texts: Iterable[str], *, whole_words: bool = True) -> None:
        texts = [text.strip() for text in texts]
        spellings = sorted({form for text in texts for form in _spellings(text)}, key=len)[::-1]
        # An encoding hides the letters, so the usual cases are encoded one by one.
        cases = {case(text) for text in texts for case in (str, str.lower, str.title, str.upper)}
        encoded = {form for text in cases for form in _encoded(text.encode(errors="replace"))}
        patterns = map(_whole_words_of if whole_words else _pattern_of, spellings)
        self._plain = regex.compile("|".join(patterns), _FLAGS)
        self._encoded = re.compile("|".join(map(re.escape, encoded)) or "(?!)")
        units = [_OUR_MARKS]
        if whole_words:
            units += [_LONG_NUMBERS, _ADDRESS] if "@" in "".join(texts) else [_LONG_NUMBERS]
        self._units = re.compile("|".join(units))
        words = (max(regex.findall(r"[^\W_]+", form) or ["_"], key=len) for form in spellings)
        hints = {_without_breaks(word.casefold()) for word in (*words, *encoded)}
        self._hints = re2.compile("|".join(map(re2.escape, hints)).encode(errors="replace"))

    def may_be_in(self, folded_json: str) -> bool:
        """A quick test of a payload that is case-folded, but not parsed."""
        return bool(self._hints.search(_without_breaks(folded_json).encode()))

    def places_in(self, text: str) -> list[Place]:
        found = [m.span() for m in self._plain.finditer(text) if not self._splits(text, *m.span())]
        blobs = [*blobs_in(text), *(m.span() for m in _DATA_URL.finditer(text))] if found else []
        return [
            *(place for place in found if not any(a <= place[0] < b for a, b in blobs)),
            *(m.span() for m in self._encoded.finditer(text) if self._decodes(text, *m.span())),
        ]

    def is_in(self, text: str) -> bool:
        return bool(self.places_in(text))

    def _splits(self, text: str, start: int, end: int) -> bool:
        units = self._units.finditer(text, max(start - _NEAR, 0), end + _NEAR)
        return any(unit.start() < edge < unit.end() for unit in units for edge in (start, end))

    def _decodes(self, text: str, start: int, end: int) -> bool:
        """Whether it is the text once decoded, and not the start of a longer word."""
        before = regex.search(rf"(?r){_ENCODING}{{0,{_NEAR}}}\Z", text, endpos=start)
        after = regex.match(rf"{_ENCODING}{{0,{_NEAR}}}", text, pos=end)
        run = text[before.start() if before else start : after.end() if after else end]
        return any(self._plain.search(data.decode(errors="replace")) for data in _decodings(run))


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


def _decodings(run: str) -> Iterator[bytes]:
    """As base64 and as hex, from each place at which a group of digits may start."""
    for offset in range(4):
        digits = run[offset:]
        with suppress(binascii.Error):
            yield base64.urlsafe_b64decode(digits[: len(digits) - (len(digits) % 4 == 1)] + "==")
    for digits in re.findall(r"[0-9a-fA-F]+", run):
        for part in (digits, digits[1:]):
            yield bytes.fromhex(part[: len(part) // 2 * 2])


def _whole_words_of(spelling: str) -> str:
    """A script without spaces has no ends of words to look for."""
    start = _WORD_START if regex.match(_LETTER, spelling) else ""
    end = _WORD_END if regex.match(_LETTER, spelling[-1]) else ""
    return f"{start}{_pattern_of(spelling)}{end}"


def _pattern_of(spelling: str) -> str:
    parts = regex.split(r"(?<=[^\W_])([\W_]++)(?=[^\W_])", spelling)
    pattern = _word_pattern(parts[0])
    for (before, word), gap in zip(pairwise(parts[::2]), parts[1::2], strict=True):
        between = f"{_SEPARATOR}{{1,64}}?"
        if before[-1].isdigit() and word[0].isdigit():
            if gap == ".":  # it is part of the number
                between = r"(?:\.|%2E|&#46;)"
            elif not gap.strip(" -()"):  # groups of digits, as in a card's number
                between = f"{_SEPARATOR}{{0,64}}?"
        pattern += between + _word_pattern(word)
    return str(pattern)


def _word_pattern(word: str) -> str:
    """Whole too, since only then does "ss" match its one-letter form."""
    letters = (f"[{_ANY_I}]" if letter in _ANY_I else regex.escape(letter) for letter in word)
    return f"(?:{regex.escape(word)}|{f'{_BREAK}?'.join(letters)})"


def _without_breaks(folded_json: str) -> str:
    if folded_json.isascii() and "-\\" not in folded_json:
        return folded_json
    return _BREAK_IN_JSON.sub("", folded_json).replace("\u0131", "i")
