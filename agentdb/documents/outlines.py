"""Where a text is best cut: at the blocks of Markdown, the rows of a table, or definitions."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from statistics import median_low
from typing import TYPE_CHECKING, NamedTuple

from agentdb.base.text import one_line, shortened
from agentdb.documents.front_matter import FRONT_MATTER
from agentdb.index.chunking import Range

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock

_HEADING_CHARS = 200
_HEADER_CHARS = 1000
_QUOTE_LINES = 8
_LONE_RETURN = re.compile(r"\r(?!\n)")
_UNDER_A_HEADER = re.compile(r"(?=.*\|)(?=.*-)[ \t|:-]+")
_SEPARATORS = (r" \| ", r"\t", ";", ",(?! )", ",")  # in a tie, the earlier one
# A line after a blank one, indented by `depth` at most, that closes no bracket.
_DEFINITION = r"\n[ \t]*\n(?=[ \t]{{0,{depth}}}(?!end\b)[^\s)\]}}])"
_NAMING_LINE = re.compile(r"^[^\s#@/*\[<\"'-].*", re.MULTILINE)  # no comment or decorator


class Block(NamedTuple):
    span: Range
    under: str = ""  # a line that explains it: its table's header, or the start of its class


class Section(NamedTuple):
    heading: str
    blocks: list[Block]  # together, they cover all of its text


def table_outline(text: str) -> list[Section]:
    """Its header is the first line that has most of the columns. Titles may come before it."""
    lines = text[: 20 * _HEADER_CHARS].split("\n")[:20]
    by_separator = ([len(re.findall(each, line)) for line in lines] for each in _SEPARATORS)
    counts = max(by_separator, key=median_low)
    number = next((n for n, count in enumerate(counts) if 2 * count > median_low(counts)), 0)
    under, after = _header(lines[number]), sum(len(line) + 1 for line in lines[:number])
    rows = pairwise(_line_starts(text))
    return [Section("", [Block(row, under if row[0] > after else "") for row in rows])]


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
    """With the end of the text as the last."""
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
