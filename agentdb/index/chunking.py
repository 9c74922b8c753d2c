"""Cut a text into windows. A token is four characters here, so every machine cuts alike."""

from collections.abc import Iterator

from agentdb.host.settings import Chunking
from agentdb.journal.kinds.knowledge import Chunk

CHARS_PER_TOKEN = 4
_BREAKS = ("\n\n", "\n", ". ", " ")

Range = tuple[int, int]


def split(text: str, settings: Chunking) -> list[Chunk]:
    return [Chunk(*part, *part) for part in windows(text, (0, len(text)), settings)]


def windows(text: str, whole: Range, settings: Chunking) -> Iterator[Range]:
    """Windows of at most the chunk size, which end and start at a break where one is near."""
    size, overlap = settings.size * CHARS_PER_TOKEN, settings.overlap * CHARS_PER_TOKEN
    start, stop = whole
    slack = (size - overlap) // 8
    while start < stop:
        end = min(start + size, stop)
        if end < stop:
            ends = (text.rfind(mark, end - slack, end) + len(mark) for mark in _BREAKS)
            end = next((position for position in ends if position > end - slack), end)
        yield from _trimmed(text, start, end)
        if end == stop:
            return
        start = end - overlap
        starts = (text.find(mark, start, start + overlap // 2) + len(mark) for mark in _BREAKS)
        start = next((position for position in starts if position > max(start, 1)), start)


def _trimmed(text: str, start: int, end: int) -> Iterator[Range]:
    """The range without blank lines at its ends; nothing if it is all blank."""
    part = text[start:end].rstrip()
    if part:
        leading = len(part) - len(part.lstrip())
        yield start + part.rfind("\n", 0, leading) + 1, start + len(part)
