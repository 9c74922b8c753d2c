"""Build a finding from an answer, and check each citation against what the run really read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from agentdb.base.citations import CitationFinder, without_citations
from agentdb.base.passages import Span
from agentdb.base.text import shortened
from agentdb.journal.kinds.runs import Citation, Claim, Finding
from agentdb.journal.kinds.steps import Reading

_TITLE_CHARS, _SUMMARY_CHARS = 120, 600
_SENTENCE_GAP = re.compile(r"(?<=[.!?\]])\s+(?=[A-Z])")


def sources_of(
    answer: str, readings: Sequence[Reading], earlier: Sequence[Reading] = ()
) -> list[Citation]:
    """What the answer cites or, if it cites nothing, what the run read.

    It may also cite what it was shown of `earlier` runs.
    """
    return Checker([*earlier, *readings]).cited_in(answer) or [
        Citation(r.span.source, r.span.start_line, r.span.end_line, False, True, r.entry)
        for r in dict.fromkeys(readings)
    ]


def build_finding(task: str, answer: str, readings: Sequence[Reading]) -> Finding:
    claims: list[Claim] = []
    checker = Checker(readings)
    for part in (sentence for line in answer.split("\n") for sentence in _sentences(line)):
        text, sources = without_citations(part).strip().lstrip("-*+ "), checker.cited_in(part)
        is_aside = text.startswith(("#", "```", "(")) or text.endswith(":") or len(text.split()) < 3
        if text and (sources or not is_aside):
            claims.append(Claim(text, sources))
        elif claims:
            claims[-1].sources.extend(sources)
    backed = sum(bool(c.sources) and all(s.verified for s in c.sources) for c in claims)
    summary = without_citations(answer.strip().split("\n\n")[0]) or "(no answer)"
    return Finding(
        shortened(task.strip().split("\n")[0], _TITLE_CHARS),
        shortened(summary, _SUMMARY_CHARS),
        claims,
        round(backed / len(claims), 2) if claims else 0.0,
    )


def _sentences(line: str) -> Iterator[str]:
    """Each with the citations that follow it. A quotation that ends in a citation stays whole."""
    start, next_quote = 0, -1
    for gap in _SENTENCE_GAP.finditer(line):
        if next_quote < gap.end():  # looking again at each gap would be quadratic
            found = line.find('"', gap.end())
            next_quote = found if found >= 0 else len(line)
        if not line.startswith('" [', next_quote):
            yield line[start : gap.start()]
            start = gap.end()
    yield line[start:]


class Checker:
    """Checks citations against a run's readings, which it takes in the order of their reading."""

    def __init__(self, readings: Iterable[Reading] = ()) -> None:
        self._finder = CitationFinder()
        self._entries: dict[str, dict[int, int | None]] = {}  # by source and line, as last read
        self._by_tail: dict[str, list[str]] = {}  # models shorten paths
        self.add(readings)

    def add(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            span = reading.span
            if span.source not in self._entries:
                self._finder.add_source(span.source)
                for slash in re.finditer("/", span.source):
                    self._by_tail.setdefault(span.source[slash.end() :], []).append(span.source)
            lines = dict.fromkeys(range(span.start_line, span.end_line + 1), reading.entry)
            self._entries.setdefault(span.source, {}).update(lines)

    def cited_in(self, text: str) -> list[Citation]:
        spans = dict.fromkeys(cited.span for cited in self._finder.cited_in(text))
        return list({c.span: c for c in map(self._check, spans)}.values())

    def _check(self, span: Span) -> Citation:
        name, first, last = span.source.removeprefix("./"), span.start_line, span.end_line
        if name not in self._entries and len(longer := self._by_tail.get(name, [])) == 1:
            name = longer[0]
        read = self._entries.get(name, {})
        if 0 <= last - first < len(read):
            with suppress(KeyError):
                entry, *others = set(map(read.__getitem__, range(first, last + 1)))
                return Citation(name, first, last, True, True, None if others else entry)
        return Citation(name, first, last, True, False, None)
