"""How source text is shown to a model, and read back from what it was shown."""

import re

from agentdb.base.records import Record
from agentdb.base.roles import Text

GRAPH_PATH = "graph/path"  # the source of a passage whose lines are the edges of one path

PLACE = r"(?:page|slide|cell) \d{1,9}|sheet [^\[\]\n]{1,100}?"  # a part of a document

_HEADING_PLACE = re.compile(rf"({PLACE})(?: > |$)")
_HEADER = re.compile(r"\[(.+):(\d{1,18})-(\d{1,18})\](?: (.*))?")
_LINE = re.compile(r"(\d{1,18})\|(?: (.*))?")
_MEMORY = re.compile(r"^- \[(memory/\w+):1\] (.*)$", re.MULTILINE)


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

    def within(self, first: int, last: int) -> "Passage":
        start = max(first, self.start_line)
        lines = self.text.split("\n")[start - self.start_line : last + 1 - self.start_line]
        return Passage(self.source, start, "\n".join(lines), self.heading)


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


def parse_memories(text: str) -> list[Passage]:
    """The memories that a text lists. Each is one line, which starts with its citation."""
    return [Passage(source, 1, line) for source, line in _MEMORY.findall(text)]
