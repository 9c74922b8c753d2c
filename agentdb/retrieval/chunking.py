"""Cut a text into chunks. A token is four characters here, so every machine cuts alike."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise

import msgspec

from agentdb.config import Chunking

CHARS_PER_TOKEN = 4
_BREAKS = ("\n\n", "\n", ". ", " ")
_FRONT_MATTER = re.compile(r"---\n.*?\n(?:---|\.\.\.)\n", re.DOTALL)
_HEADING_CHARS = 200

Range = tuple[int, int]


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """Offsets into a document: the part that is matched, and the part that a hit returns."""

    start: int
    end: int
    parent_start: int
    parent_end: int
    heading: str = ""


def split(text: str, settings: Chunking, *, markdown: bool) -> list[Chunk]:
    size, overlap = settings.size * CHARS_PER_TOKEN, settings.overlap * CHARS_PER_TOKEN
    if settings.strategy == "markdown" or (settings.strategy == "auto" and markdown):
        return list(_by_section(text, size, overlap))
    return [Chunk(*part, *part) for part in _fixed(text, (0, len(text)), size, overlap)]


def _fixed(text: str, whole: Range, size: int, overlap: int) -> Iterator[Range]:
    """Windows of at most `size`, which end and start at a break where one is near."""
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


def _by_section(text: str, size: int, overlap: int) -> Iterator[Chunk]:
    """Children of a quarter of `size`, made of whole blocks, within parents of up to four times."""
    for heading, blocks in _sections(text):
        parts = [part for block in blocks for part in _fixed(text, block, size, overlap)]
        children = [(group[0][0], group[-1][1]) for group in _packed(parts, size // 4)]
        for family in _packed(children, size * 4):
            for child in family:
                yield Chunk(*child, family[0][0], family[-1][1], heading)


def _packed(parts: list[Range], size: int) -> Iterator[list[Range]]:
    """Runs of parts that span at most `size`. A short part, such as a heading, joins the next."""
    group: list[Range] = []
    for part in parts:
        if group and part[1] - group[0][0] > size and group[-1][1] - group[0][0] > size // 4:
            yield group
            group = []
        group.append(part)
    if group:
        yield group


def _sections(text: str) -> Iterator[tuple[str, list[Range]]]:
    """Each section's trail of headings, and blocks that together cover all of its text."""
    from markdown_it import MarkdownIt

    # Blanked, or its closing dashes would make a heading of it.
    front = _FRONT_MATTER.match(text)
    body = "\n" * front[0].count("\n") + text[front.end() :] if front else text
    tokens = MarkdownIt("commonmark").disable(["inline", "text_join"]).parse(body)
    line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    starts: dict[int, tuple[int, str] | None] = {0: None}  # offset to heading level and text
    for index, token in enumerate(tokens):
        if token.map and (token.level == 0 or token.type == "list_item_open"):
            is_heading = token.type == "heading_open"
            heading = (int(token.tag[1]), tokens[index + 1].content) if is_heading else None
            starts[line_starts[token.map[0]]] = heading
    trail: dict[int, str] = {}
    blocks: list[Range] = []
    has_body = False
    for start, end in pairwise([*starts, len(text)]):
        if heading := starts[start]:
            if has_body:  # else a bare heading stays with the subsection that follows it
                yield " > ".join(trail.values()), blocks
                blocks, has_body = [], False
            trail = {level: title for level, title in trail.items() if level < heading[0]}
            trail[heading[0]] = " ".join(heading[1].split())[:_HEADING_CHARS]
        has_body |= not heading and bool(text[start:end].strip())
        blocks.append((start, end))
    yield " > ".join(trail.values()), blocks
