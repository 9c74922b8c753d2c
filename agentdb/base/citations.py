"""Find the citations in a model's text, alone or in groups such as [a.md:3, 7; b.md:12]."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from agentdb.base.passages import PLACE, Span
from agentdb.base.text import REDACTED

_RANGE = r"L?(\d{1,9})(?: ?[-\u2013] ?L?(\d{1,9}))?"
_LINES = r"L?\d{1,9}(?: ?[-\u2013] ?L?\d{1,9})?"
_AND = r"(?: ?[,;] ?(?:and )?| and )"
_FILE_NAME = r"[\w./-]{1,300}\.[^\W\d]\w{0,4}"
_IN_A_NAME = rf"{REDACTED}|\[[\w.-]{{1,100}}\]"  # brackets, as in app/[id]/page.tsx
# An address, or a name.
_SOURCE = rf"\w+://[^\s`/]+/[^\s`]{{0,300}}?|(?:{REDACTED}|[^:`]){{1,300}}?"

_RANGES = re.compile(_RANGE)
_BRACKETS = re.compile(rf"\[((?>(?:[^\[\]\n]|{_IN_A_NAME}){{3,2000}}))\]")
_MEMBER = re.compile(
    rf"(?:\w+: |[Ss]ee (?:also )?)?`?(?P<source>{_SOURCE}):(?P<lines>{_LINES}(?:, ?{_LINES})*)`?"
    rf"(?:, (?:{PLACE}))?`?(?:{_AND}(?=.*:L?\d)|$)"
)
_FILE = re.compile(_FILE_NAME)
_AFTER_SOURCE = re.compile(f":{_RANGE}")
_SOURCE_START = re.compile(r"(?<![\w/.-])")  # not in the middle of another name
_JOINT = re.compile(f"`?{_AND}`?")
_FILE_AT_THE_END = re.compile(rf"(?<![\w/.-]){_FILE_NAME}$")
_OF_A_SUBSCRIPT = re.compile(r"[A-Za-z0-9_\]]")  # what comes before the bracket in rows[i:3]


class Cited(NamedTuple):
    """A citation, and where it stands in the text."""

    span: Span
    start: int
    end: int


def group_at(text: str, position: int) -> tuple[list[Cited], int] | None:
    """The citations in the brackets that open there, and the end of those."""
    if not (brackets := _BRACKETS.match(text, position)):
        return None
    found: list[Cited] = []
    at, end = brackets.span(1)
    while at < end:
        member = _MEMBER.match(text, at, end)
        if not (member and any(map(str.isalpha, member["source"]))):  # [10:30] is a time
            return None
        for n, lines in enumerate(_RANGES.finditer(text, *member.span("lines"))):
            start = lines.start() if n else member.start("source")
            found.append(Cited(_span(member["source"], lines), start, lines.end()))
        at = member.end()
    if position and _OF_A_SUBSCRIPT.match(text, position - 1):
        name = found[0].span.source
        if not (_FILE.fullmatch(name) or "/" in name):
            return None
    return found, brackets.end()


def without_citations(text: str) -> str:
    kept, at = [], 0
    for start, _, end in _groups_in(text):
        kept.append(text[at:start].removesuffix(" "))
        at = end
    return "".join([*kept, text[at:]])


def _groups_in(text: str) -> Iterator[tuple[int, list[Cited], int]]:
    for brackets in _BRACKETS.finditer(text):
        if group := group_at(text, brackets.start()):
            yield brackets.start(), *group


def _span(source: str, lines: re.Match[str]) -> Span:
    return Span(source, int(lines[1]), int(lines[2] or lines[1]))


class CitationFinder:
    """Without brackets, a known source counts too, and so does any file in a list with one."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._lengths: list[int] = []

    def add_source(self, source: str) -> None:
        self._known.add(source)
        if len(source) not in self._lengths:
            self._lengths = sorted([*self._lengths, len(source)], reverse=True)

    def cited_in(self, text: str) -> list[Cited]:
        by_end = {cited.end: cited for _, group, _ in _groups_in(text) for cited in group}
        for listed in self._lists_in(text):
            if any(cited.span.source in self._known for cited in listed):
                by_end |= {
                    cited.end: cited
                    for cited in listed
                    if cited.span.source in self._known or cited.end not in by_end
                }
        return [by_end[end] for end in sorted(by_end)]

    def _lists_in(self, text: str) -> Iterator[list[Cited]]:
        listed: list[Cited] = []
        for lines in _AFTER_SOURCE.finditer(text):
            colon = lines.start()
            if not (source := self._known_before(text, colon) or _file_before(text, colon)):
                continue
            start = colon - len(source)
            if listed and not _JOINT.fullmatch(text, listed[-1].end, start):
                yield listed
                listed = []
            listed.append(Cited(_span(source, lines), start, lines.end()))
        yield listed

    def _known_before(self, text: str, colon: int) -> str | None:
        """Trying each length, longest first, costs the same however many sources there are."""
        for start in (colon - length for length in self._lengths if length <= colon):
            if text[start:colon] in self._known and _SOURCE_START.match(text, start):
                return text[start:colon]
        return None


def _file_before(text: str, colon: int) -> str | None:
    found = _FILE_AT_THE_END.search(text, max(colon - 300, 0), colon)
    return found[0] if found else None
