"""The terms by which a text is found, and those that a query looks for."""

import re
import unicodedata
from collections.abc import Iterable

from agentdb.base.words import UNSPACED, content_words, spaced, words
from agentdb.journal.users import NOBODY, SHARED

# A term is removed by giving its text again. So raise this whenever the same entry would give other
# terms: when this file, `spaced`, `chunking.split` or an entry's pieces change. Indexes are then
# rebuilt.
TERMS_VERSION = 2

_MAX_TERMS = 64
_MAX_QUERY_CHARS = 10_000
_NO_VOWELS = str.maketrans("ae", "gh")
# Such as TCK-204, max_retries or v1.2.
_COMPOUND = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]++(?:[-_./:][A-Za-z0-9]++)+")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]{3,}")
_HUMP = re.compile(
    r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z]{3})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})"
)
_BROKEN_WORD = re.compile(r"(?<!\w)(\w++)[-\u00ad\u2010] ?\n[ \t]*(?=(\w+))")
# Accents, the vowel points of Hebrew and Arabic, the tatweel, soft hyphens and unseen spaces.
_OPTIONAL = re.compile(
    r"[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"
    r"\u0610-\u061a\u0640\u064b-\u065f\u0670\u00ad\u200b]"
)
_RAISED = re.compile(
    r"[\u00b2\u00b3\u00b9\u2070-\u2079\u2120\u2122]+"
)  # no part of the word before
_PLAIN_LETTERS = str.maketrans(
    {"\u00f8": "o", "\u0142": "l", "\u0111": "d", "\u0131": "i", "\u00e6": "ae", "\u0153": "oe"}
)


def indexed_terms(text: str, user: str) -> str:
    """With the parts of each camelCase name, and each word that a line's end broke, whole."""
    broken = _BROKEN_WORD.findall(text) if "\n" in text else ()
    text = _folded(" ".join([text, *_names_apart(text), *map("".join, broken)]))
    return _marked(words(text), user) if user else spaced(text)


def query_terms(query: str, user: str = SHARED) -> list[str]:
    """Quoted words and phrases. Only letters and digits get in, so no text is read as syntax."""
    folded, start = _folded(query), query[:_MAX_QUERY_CHARS]
    chosen = content_words(folded) or words(folded)
    chosen += [" ".join(words(name)) for name in (*_COMPOUND.findall(start), *_names_apart(start))]
    lone = [word for word in chosen if len(word) == 1 and _is_unspaced(word)]
    if any(len(word) == 2 and _is_unspaced(word) for word in chosen):
        chosen = [word for word in chosen if word not in lone]  # the ends of longer runs
    unique = list(dict.fromkeys(chosen))[:_MAX_TERMS]
    return [f'"{_marked(word.split(), user)}"{"*" * (word in lone)}' for word in unique]


def _is_unspaced(word: str) -> bool:
    return not word.isascii() and bool(re.fullmatch(f"[{UNSPACED}]+", word))


def _names_apart(text: str) -> list[str]:
    mixed = (name for name in _NAME.findall(text) if not name[1:].islower())
    return [apart for name in mixed if (apart := _HUMP.sub(" ", name)) != name]


def _folded(text: str) -> str:
    """Without the differences that people leave out when they type."""
    if text.isascii():
        return text
    bare = _OPTIONAL.sub("", unicodedata.normalize("NFKD", _RAISED.sub(r" \g<0>", text)).casefold())
    return unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS)


def _marked(terms: Iterable[str], user: str) -> str:
    """The mark has no vowel, so that it does not change how a word is stemmed."""
    mark = user[:12].translate(_NO_VOWELS).replace(NOBODY, "x")
    return " ".join(mark + term for term in terms)
