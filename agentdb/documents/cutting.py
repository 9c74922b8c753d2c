"""Cut a document into chunks, in the way that suits its kind."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import PurePosixPath

from agentdb.documents import outlines
from agentdb.documents.outlines import Block, Section
from agentdb.documents.parts import parts_in
from agentdb.host.settings import Chunking
from agentdb.index.chunking import CHARS_PER_TOKEN, Range, windows
from agentdb.journal.kinds.knowledge import Chunk

_LAYOUTS = {
    "markdown": "md markdown mdx docx",
    "table": "csv tsv xlsx xlsm",
    "code": "py pyi js mjs cjs jsx ts tsx go rs java kt scala c h cc cpp hpp cs rb php swift sh",
}
_LAYOUT_OF = {f".{suffix}": name for name, some in _LAYOUTS.items() for suffix in some.split()}
# On one line, or wrapped over several.
_ENCODED = re.compile(
    r"(?<![\w+/=-])[\w+/=-]{60,}+(?:(?:\n|\\n)[\w+/=-]{60,}+)*+(?:\n[\w+/]++=+$)?",
    re.ASCII | re.MULTILINE,
)
_BLOB_CHARS = 256


def cut(source: str, text: str, settings: Chunking) -> list[Chunk]:
    """No chunk reaches across the end of a page, or into a blob."""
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
    """Encoded data, which nobody searches for."""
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
            return outlines.markdown_outline(text)
        case "table":
            return outlines.table_outline(text)
        case "code":
            return outlines.code_outline(text, settings.size * CHARS_PER_TOKEN)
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
    if layout == "fixed":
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
