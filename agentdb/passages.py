"""How source text is shown to a model, and how a model cites it."""

import re
from collections.abc import Iterable, Iterator

from agentdb.records import Record

GRAPH_PATH = "graph/path"  # the source of a passage whose lines are the edges of one path

_HEADER = re.compile(r"\[(.+):(\d+)-(\d+)\](?: (.*))?")
_LINE = re.compile(r"(\d+)\|(?: (.*))?")
_RANGE = r"L?(\d{1,9})(?: ?[-\u2013] ?L?(\d{1,9}))?"
_BRACKETS = re.compile(r" ?\[[^\[\]\n]{1,300}:L?\d[\dL\u2013 -]{0,20}\]")
_ANY_CITATION = re.compile(rf"(?<![\w\]])\[`?([^\[\]\n:`]{{1,300}}):{_RANGE}`?\]")


class Span(Record, frozen=True):
    """Lines of a source, counted from 1, both ends included."""

    source: str
    start_line: int
    end_line: int

    @property
    def citation(self) -> str:
        end = f"-{self.end_line}" if self.end_line != self.start_line else ""
        return f"[{self.source}:{self.start_line}{end}]"


class Passage(Record, frozen=True):
    source: str
    start_line: int
    text: str
    heading: str = ""

    @property
    def span(self) -> Span:
        return Span(self.source, self.start_line, self.start_line + self.text.count("\n"))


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


def without_citations(text: str) -> str:
    return _BRACKETS.sub("", text)


def find_citations(text: str, known_sources: Iterable[str]) -> Iterator[tuple[int, Span]]:
    """Each citation with its position. A known source counts without brackets, too."""
    found: dict[int, tuple[int, Span]] = {}  # by where the line numbers start
    patterns = [
        re.compile(rf"\[?(?<![\w/.-])({re.escape(source)}):{_RANGE}")
        for source in sorted(set(known_sources), key=len, reverse=True)
        if source in text
    ]
    for pattern in [*patterns, _ANY_CITATION]:
        for match in pattern.finditer(text):
            if pattern is _ANY_CITATION and not any(c.isalpha() for c in match[1]):
                continue  # a time or a slice, such as [10:30]
            span = Span(match[1], int(match[2]), int(match[3] or match[2]))
            found.setdefault(match.start(2), (match.start(), span))
    return (found[position] for position in sorted(found))
