"""Cut a text into chunks. A token is four characters here, so every machine cuts alike."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from agentdb.host.settings import Chunking
from agentdb.journal.kinds.knowledge import Chunk

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock

CHARS_PER_TOKEN = 4
_BREAKS = ("\n\n", "\n", ". ", " ")
_FRONT_MATTER = re.compile(r"---\n.*?\n(?:---|\.\.\.)\n", re.DOTALL)
_LONE_RETURN = re.compile(r"\r(?!\n)")
_HEADING_CHARS = 200
_QUOTE_LINES = 8

Range = tuple[int, int]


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
    # Blanked, or its closing dashes would make a heading of it.
    front = _FRONT_MATTER.match(text)
    body = "\n" * front[0].count("\n") + text[front.end() :] if front else text
    body = _LONE_RETURN.sub(" ", body)  # the parser would count it as a line, and we do not
    tokens = _block_parser().parse(body)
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


def _block_parser() -> "MarkdownIt":
    """A parser for one text, which finds its blocks and leaves what is inside them."""
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import blockquote

    windows: dict[tuple[int, int], int] = {}  # so that a quote within a quote does not start over

    def quote(state: "StateBlock", start: int, end: int, silent: bool) -> bool:
        """The stock rule reads on to the next blank line, however soon the quote ends, which is
        quadratic for many quotes in a row. So it gets a window that doubles until the quote fits.
        """
        place, tokens_before = (start, state.level), len(state.tokens)
        while True:
            limit = min(start + windows.get(place, _QUOTE_LINES), end)
            found = blockquote(state, start, limit, silent)
            if silent or not found or state.line < limit or limit == end:
                return found
            del state.tokens[tokens_before:]
            windows[place] = 2 * (limit - start)

    parser = MarkdownIt("commonmark").disable(["inline", "text_join"])
    interrupts = ["paragraph", "reference", "blockquote", "list"]  # as the stock rule does
    parser.block.ruler.at("blockquote", quote, {"alt": interrupts})
    return parser
