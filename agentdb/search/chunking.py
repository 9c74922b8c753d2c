"""Cut a text into chunks: within its pages, at its blocks, rows or definitions, and then to size.

A token is four characters here, so every machine cuts alike.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from agentdb.base.passages import PLACE
from agentdb.base.text import one_line, shortened
from agentdb.host.settings import Chunking
from agentdb.journal.kinds.knowledge import Chunk
from agentdb.search.table_headers import header_lines, ruled_tables

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock


CHARS_PER_TOKEN = 4
_BREAKS = ("\n\n", "\n", ". ", " ")

Range = tuple[int, int]

FRONT_MATTER = re.compile(
    r"(?:---[ \t]*\n(.*?)^(?:---|\.\.\.)|\+\+\+[ \t]*\n(.*?)^\+\+\+)[ \t]*$\n?",
    re.DOTALL | re.MULTILINE,
)
_HEADING_CHARS = 200
_HEADER_CHARS = 1000
_QUOTE_LINES = 8
_LONE_RETURN = re.compile(r"\r(?!\n)")
_UNDER_A_HEADER = re.compile(r"(?=.*\|)(?=.*-)[ \t|:-]+")
# A line after a blank one, indented by `depth` at most, that closes no bracket.
_DEFINITION = r"\n[ \t]*\n(?=[ \t]{{0,{depth}}}(?!end\b)[^\s)\]}}])"
_NAMING_LINE = re.compile(r"^[^\s#@/*\[<\"'-].*", re.MULTILINE)  # no comment or decorator

_LAYOUTS = {
    "markdown": "md markdown mdx docx",
    "page": "html htm xhtml",
    "table": "csv tsv xlsx xlsm",
    "code": "py pyi js mjs cjs jsx ts tsx go rs java kt scala c h cc cpp hpp cs rb php swift sh",
}
_LAYOUT_OF = {f".{suffix}": name for name, some in _LAYOUTS.items() for suffix in some.split()}
# On one line, or wrapped over several.
_ENCODED = re.compile(
    r"(?<![\w+/=-])[\w+/=-]{60,}+(?>(?:(?:\n|\\n)[\w+/=-]{60,}+)*)(?:\n[\w+/]++=+$)?",
    re.ASCII | re.MULTILINE,
)
_BLOB_CHARS = 256

# A part whose name was erased is still a part of its own.
_MARK = re.compile(rf"^\f(?:({PLACE})|.{{0,100}}\[erased\].{{0,100}})$\n?", re.MULTILINE)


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


class Block(NamedTuple):
    span: Range
    under: str = ""  # a line that explains it: its table's header, or the start of its class


class Section(NamedTuple):
    heading: str
    blocks: list[Block]  # together, they cover all of its text


def table_outline(text: str) -> list[Section]:
    lines = text[: 40 * _HEADER_CHARS].split("\n")[:40]
    first, last = header_lines(lines)
    under, after = _header(" / ".join(lines[first : last + 1])), len("\n".join(lines[: last + 1]))
    rows = pairwise(_line_starts(text))
    return [Section("", [Block(row, under if row[0] > after else "") for row in rows])]


def page_outline(text: str, size: int) -> list[Section]:
    """A table that is longer than `size` is a block of its own, under its header."""
    blocks, done = [], 0
    for start, end, header in ruled_tables(text):
        if end - start > size:
            blocks += [Block((done, start)), Block((start, end), _header(one_line(header)))]
            done = end
    return [Section("", [*blocks, Block((done, len(text)))])]


def code_outline(text: str, size: int) -> list[Section]:
    """A definition that is longer than `size` is cut at those within it."""
    blocks = []
    for start, end in _definitions(text, (0, len(text)), 0):
        first, *rest = _definitions(text, (start, end), 4) if end - start > size else [(start, end)]
        name = _NAMING_LINE.search(text, start, end) if rest else None
        under = shortened(name[0], _HEADING_CHARS) if name else ""
        blocks += [Block(first), *(Block(span, under) for span in rest)]
    return [Section("", blocks)]


def markdown_outline(text: str) -> Iterator[Section]:
    # Blanked, or its closing dashes would make a heading of it. It joins the first block of text.
    front = FRONT_MATTER.match(text)
    body = "\n" * front[0].count("\n") + text[front.end() :] if front else text
    body = _LONE_RETURN.sub(" ", body)  # the parser would count it as a line, and we do not
    tokens, line_starts = _block_parser().parse(body), _line_starts(text)
    starts: dict[int, tuple[int, str] | None] = {}  # offset to heading level and text
    for index, token in enumerate(tokens):
        if token.map and (token.level == 0 or token.type == "list_item_open"):
            is_heading = token.type == "heading_open"
            heading = (int(token.tag[1]), tokens[index + 1].content) if is_heading else None
            starts[line_starts[token.map[0]]] = heading
    trail: dict[int, str] = {}
    blocks: list[Block] = []
    has_body, covered = False, 0
    for start, end in pairwise([*(starts or [0]), len(text)]):
        if heading := starts.get(start):
            if has_body:  # else a bare heading stays with the subsection that follows it
                yield Section(" > ".join(trail.values()), blocks)
                blocks, has_body = [], False
            trail = {level: title for level, title in trail.items() if level < heading[0]}
            trail[heading[0]] = one_line(heading[1])[:_HEADING_CHARS]
            if front and not covered and end < len(text) and not starts[end]:
                continue
        has_body |= not heading and bool(text[start:end].strip())
        blocks += _with_rows_apart(text, covered, end)
        covered = end
    yield Section(" > ".join(trail.values()), blocks)


def _with_rows_apart(text: str, start: int, end: int) -> list[Block]:
    block = text[start:end]
    lines = block.split("\n") if "|" in block else []
    rule = next((n for n, line in enumerate(lines) if n and _UNDER_A_HEADER.fullmatch(line)), 0)
    if not rule:
        return [Block((start, end))]
    under = _header(lines[rule - 1])
    edges = [start + offset for offset in _line_starts(block)[rule + 1 :]]
    return [Block((start, edges[0])), *(Block(row, under) for row in pairwise(edges))]


def _header(line: str) -> str:
    return shortened(line.strip(), _HEADER_CHARS)


def _line_starts(text: str) -> list[int]:
    """The offset at which each line starts, and then that of the text's end."""
    return [0, *accumulate(len(line) + 1 for line in text.split("\n")[:-1]), len(text)]


def _definitions(text: str, whole: Range, depth: int) -> list[Range]:
    found = re.compile(_DEFINITION.format(depth=depth)).finditer(text, *whole)
    return list(pairwise([whole[0], *(match.end() for match in found), whole[1]]))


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


def cut(source: str, text: str, settings: Chunking) -> list[Chunk]:
    """Cut a document as suits its kind. No chunk crosses a page's end, or holds encoded data."""
    layout: str = settings.strategy
    if layout == "auto":
        layout = _LAYOUT_OF.get(PurePosixPath(source).suffix.lower(), "fixed")
    chunks = []
    for place, offset, end in parts_in(text):
        part = text[offset:end]
        blobs = blobs_in(part)
        for section in _outline(part, layout, settings):
            for blocks in _between(blobs, section.blocks):
                for child, parent in _pack(part, blocks, layout, settings):
                    heading = " > ".join(filter(None, (place, section.heading, child.under)))
                    start, stop, first, last = (offset + at for at in (*child.span, *parent))
                    chunks.append(Chunk(start, stop, first, last, heading))
    return chunks


def blobs_in(text: str) -> list[Range]:
    """The ranges of encoded data, such as base64, which nobody searches for."""
    runs = (run for run in _ENCODED.finditer(text) if len(run[0]) >= _BLOB_CHARS)
    return [run.span() for run in runs if _is_encoded(run[0])]


def _is_encoded(run: str) -> bool:
    """A list of paths has too few capitals and digits, and one of hashes has several lines."""
    sample = run[:4096]
    digits, capitals = (len(re.findall(kind, sample)) / len(sample) for kind in ("[0-9]", "[A-Z]"))
    if re.fullmatch(r"[0-9a-fA-F\n]+", sample):
        return "\n" not in sample and 0 < digits < 1
    return digits > 0.01 and capitals > 0.25


def _outline(text: str, layout: str, settings: Chunking) -> Iterable[Section]:
    match layout:
        case "markdown":
            return markdown_outline(text)
        case "table":
            return table_outline(text)
        case "page":
            return page_outline(text, settings.size * CHARS_PER_TOKEN)
        case "code":
            return code_outline(text, settings.size * CHARS_PER_TOKEN)
    return [Section("", [Block((0, len(text)))])]


def _between(blobs: list[Range], blocks: list[Block]) -> Iterator[list[Block]]:
    """The runs of blocks, or of parts of them, that no blob interrupts."""
    pieces: list[tuple[int, Block]] = []  # each with the number of blobs before it
    for (start, end), under in blocks:
        number = bisect_right(blobs, start, key=lambda blob: blob[1])
        while number < len(blobs) and blobs[number][0] < end:
            pieces.append((number, Block((start, blobs[number][0]), under)))
            start, number = blobs[number][1], number + 1
        pieces.append((number, Block((start, end), under)))
    for _, run in groupby(pieces, key=lambda piece: piece[0]):
        yield [block for _, block in run]


def _pack(
    text: str, blocks: list[Block], layout: str, settings: Chunking
) -> Iterator[tuple[Block, Range]]:
    """What is matched, each with the range that a hit returns."""
    size = settings.size * CHARS_PER_TOKEN
    parts = [Block(span, b.under) for b in blocks for span in windows(text, b.span, settings)]
    if layout in ("fixed", "page"):
        yield from ((part, part.span) for part in parts)
    elif layout == "code":
        yield from ((whole, whole.span) for whole in map(_joined, _groups(parts, size, 0)))
    else:  # small children of whole blocks, within parents of up to four times the size
        children = list(map(_joined, _groups(parts, size // 4, size // 16)))
        for family in _groups(children, size * 4, size):
            yield from ((child, _joined(family).span) for child in family)


def _groups(parts: list[Block], size: int, short: int) -> Iterator[list[Block]]:
    """Runs of parts that span at most `size`. A `short` run, such as a heading, joins the next."""
    group: list[Block] = []
    for part in parts:
        first, last = _joined(group).span if group else (0, 0)
        if group and part.span[1] - first > size and last - first > short:
            yield group
            group = []
        group.append(part)
    if group:
        yield group


def _joined(group: list[Block]) -> Block:
    return Block((group[0].span[0], group[-1].span[1]), group[0].under)


def has_parts(source: str) -> bool:
    return source.lower().endswith((".pdf", ".pptx", ".xlsx", ".xlsm", ".ipynb"))


def joined(parts: Iterable[tuple[str, str]]) -> str:
    """One text from pages, slides, sheets or cells. A line of its own names each one's place."""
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
        lines += text.count("\n", start, end) + (1 if start else 0)  # and the line that names it
        if line < lines or end == len(text):
            return place
    return ""


def has_same_words(text: str, other: str) -> bool:
    return _MARK.sub("", text).split() == _MARK.sub("", other).split()
