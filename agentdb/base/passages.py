"""How source text is shown to a model, and how a model cites it."""

import re
from collections.abc import Iterable

from agentdb.base.records import Record
from agentdb.base.roles import Text

GRAPH_PATH = "graph/path"  # the source of a passage whose lines are the edges of one path

PLACE = r"(?:page|slide|cell) \d{1,9}|sheet [^\[\]\n]{1,100}?"  # a part of a document

_HEADING_PLACE = re.compile(rf"({PLACE})(?: > |$)")
_AT_PLACE = rf"(?:, (?:{PLACE}))?"
_HEADER = re.compile(r"\[(.+):(\d{1,18})-(\d{1,18})\](?: (.*))?")
_LINE = re.compile(r"(\d{1,18})\|(?: (.*))?")
_RANGE = r"L?(\d{1,9})(?: ?[-\u2013] ?L?(\d{1,9}))?"
_BRACKETS = re.compile(rf" ?\[[^\[\]\n]{{1,300}}:L?\d[\dL\u2013 -]{{0,20}}{_AT_PLACE}\]")
_ANY_CITATION = re.compile(rf"(?<![\w\]])\[`?([^\[\]\n:`]{{1,300}}):{_RANGE}{_AT_PLACE}`?\]")
_AFTER_SOURCE = re.compile(f":{_RANGE}")
_SOURCE_START = re.compile(r"(?<![\w/.-])")  # not in the middle of another name


class Span(Record, frozen=True):
    """Lines of a source, counted from 1, both ends included."""

    source: Text
    start_line: int
    end_line: int

    @property
    def citation(self) -> str:
        end = f"-{self.end_line}" if self.end_line != self.start_line else ""
        return f"[{self.source}:{self.start_line}{end}]"


class Passage(Record, frozen=True):
    source: Text
    start_line: int
    text: Text
    heading: Text = ""

    @property
    def span(self) -> Span:
        return Span(self.source, self.start_line, self.start_line + self.text.count("\n"))


def place_in(heading: str) -> str:
    """The page, slide, sheet or cell with which a passage's heading starts, if any."""
    return match[1] if (match := _HEADING_PLACE.match(heading)) else ""


def at_place(citation: str, place: str) -> str:
    return f"{citation[:-1]}, {place}]" if place else citation


def render(passage: Passage) -> str:
    """Every line of text is numbered, so no text can pass for another passage's header."""
    header = f"[{passage.source}:{passage.start_line}-{passage.span.end_line}] {passage.heading}"
    lines = enumerate(passage.text.split("\n"), passage.start_line)
    numbered = (f"{number}| {line}" if line else f"{number}|" for number, line in lines)
    return "\n".join([header.replace("\n", " ").rstrip(), *numbered])


def parse(text: str) -> list[Passage]:
    """The passages in a rendered text, with only those lines that survived any cut."""
    found: list[tuple[re.Match[str], list[str]]] = []
    for line in text.split("\n"):
        if numbered := _LINE.fullmatch(line):
            if found and int(numbered[1]) == int(found[-1][0][2]) + len(found[-1][1]):
                found[-1][1].append(numbered[2] or "")
        elif header := _HEADER.fullmatch(line):
            found.append((header, []))
    return [Passage(h[1], int(h[2]), "\n".join(lines), h[4] or "") for h, lines in found if lines]


def citation_at(text: str, position: int) -> tuple[Span, int] | None:
    """The citation that starts there, if one does, and where it ends."""
    match = _ANY_CITATION.match(text[position : position + 500])
    if not (match and any(c.isalpha() for c in match[1])):
        return None
    return Span(match[1], int(match[2]), int(match[3] or match[2])), position + match.end()


def without_citations(text: str) -> str:
    return _BRACKETS.sub("", text)


class CitationFinder:
    """Finds what a text cites. A known source counts without brackets, too."""

    def __init__(self, known_sources: Iterable[str]) -> None:
        self._known = set(known_sources)
        self._lengths = sorted({len(source) for source in self._known}, reverse=True)

    def spans_in(self, text: str) -> list[Span]:
        sources = {  # by where their colon stands
            match.end(1): match[1]
            for match in _ANY_CITATION.finditer(text)
            if any(c.isalpha() for c in match[1])  # else a time or a slice, such as [10:30]
        }
        spans = []
        for lines in _AFTER_SOURCE.finditer(text):
            colon = lines.start()
            if source := self._known_before(text, colon) or sources.get(colon):
                spans.append(Span(source, int(lines[1]), int(lines[2] or lines[1])))
        return spans

    def _known_before(self, text: str, colon: int) -> str | None:
        """Trying each length, longest first, costs the same however many sources there are."""
        for start in (colon - length for length in self._lengths if length <= colon):
            if text[start:colon] in self._known and _SOURCE_START.match(text, start):
                return text[start:colon]
        return None
