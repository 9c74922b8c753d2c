"""Pages, slides, sheets and cells. In a document's text, a line of its own names each."""

import re
from collections.abc import Iterable, Iterator

from agentdb.base.passages import PLACE
from agentdb.base.text import one_line

# A part whose name was erased is still a part of its own.
_MARK = re.compile(rf"^\f(?:({PLACE})|.{{0,100}}\[erased\].{{0,100}})$\n?", re.MULTILINE)


def has_parts(source: str) -> bool:
    return source.lower().endswith((".pdf", ".pptx", ".xlsx", ".xlsm", ".ipynb"))


def joined(parts: Iterable[tuple[str, str]]) -> str:
    """From each part's place and text."""
    texts = ((one_line(place), text.replace("\f", " ").strip("\n")) for place, text in parts)
    return "\n".join(f"\f{place}\n{text}" for place, text in texts if text.strip())


def parts_in(text: str) -> Iterator[tuple[str, int, int]]:
    """Each part's place and offsets. Most texts are one part, whose place is empty."""
    place, start = "", 0
    for mark in _MARK.finditer(text) if "\f" in text else ():
        yield place, start, mark.start()
        place, start = mark[1] or "", mark.end()
    yield place, start, len(text)


def place_of(text: str, line: int) -> str:
    lines = 1
    for place, start, end in parts_in(text):
        lines += bool(start) + text.count("\n", start, end)
        if line < lines or end == len(text):
            return place
    return ""


def has_same_words(text: str, other: str) -> bool:
    return _MARK.sub("", text).split() == _MARK.sub("", other).split()
