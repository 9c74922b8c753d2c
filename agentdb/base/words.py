"""Split text into the words that carry its meaning."""

import re
import unicodedata

# Scripts that are written without spaces: Thai, kana, Han and Hangul.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff"
_WORD = re.compile(r"[^\W_](?:[^\W_]|[\u0300-\u036f\u0900-\u0dff])*")
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_SENTENCE_END = re.compile(r"(?<=[.!?\n])\s+|\n|(?<=[\u3002\uff01\uff1f])")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a about am an and any are as at be been being but by can could d did do does for from had "
        "has have he her him his how i if in into is it its ll m me my no not of on or our re s "
        "she should so such t than that the their them then there these they this those to ve was "
        "we were what when where which who whom why will with would you your",
    )
)


def spaced(text: str) -> str:
    """Unspaced runs become overlapping pairs, so that any word in them can be looked up."""
    if text.isascii():
        return text

    def pairs(run: re.Match[str]) -> str:
        return " " + " ".join(run[0][i : i + 2] for i in range(len(run[0]))) + " "

    return _UNSPACED_RUN.sub(pairs, unicodedata.normalize("NFKC", text))


def words(text: str) -> list[str]:
    return _WORD.findall(spaced(text).lower())


def content_words(text: str) -> list[str]:
    return [word for word in words(text) if word not in _STOP_WORDS]


def sentences(text: str) -> list[str]:
    return [part for part in _SENTENCE_END.split(text.strip()) if part]
