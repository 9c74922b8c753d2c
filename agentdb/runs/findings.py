"""Build a finding from an answer, and check each citation against what the run really read."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agentdb.base.passages import CitationFinder, Span, without_citations
from agentdb.base.text import shortened
from agentdb.journal.kinds.runs import Citation, Claim, Finding
from agentdb.journal.kinds.steps import Reading

_TITLE_CHARS, _SUMMARY_CHARS = 120, 600
_SENTENCE_GAP = re.compile(r"(?<=[.!?\]])\s+(?=[A-Z])")


def sources_of(
    answer: str, readings: Sequence[Reading], earlier: Sequence[Reading] = ()
) -> list[Citation]:
    """What the answer cites or, if it cites nothing, what the run read.

    It may also cite what `earlier` turns of its conversation read.
    """
    return _Checker([*readings, *earlier]).cited_in(answer) or [
        Citation(r.span.source, r.span.start_line, r.span.end_line, False, True, r.entry)
        for r in dict.fromkeys(readings)
    ]


def build_finding(task: str, answer: str, readings: Sequence[Reading]) -> Finding:
    claims: list[Claim] = []
    checker = _Checker(readings)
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


class _Stretch(NamedTuple):
    """The lines of one reading, and how far the readings that follow it go on without a gap."""

    start_line: int
    end_line: int
    reach: int
    entry: int | None


class _Checker:
    """A run's readings, arranged so that no citation has to go through them all."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        by_source = defaultdict(list)
        for reading in readings:
            by_source[reading.span.source].append(reading)
        self._finder = CitationFinder(by_source)
        self._stretches = {source: _stretches(some) for source, some in by_source.items()}
        self._by_tail = defaultdict(list)  # models shorten paths
        for source in by_source:
            for slash in re.finditer("/", source):
                self._by_tail[source[slash.end() :]].append(source)

    def cited_in(self, text: str) -> list[Citation]:
        return [self._check(span) for span in dict.fromkeys(self._finder.spans_in(text))]

    def _check(self, span: Span) -> Citation:
        name, first, last = span.source.removeprefix("./"), span.start_line, span.end_line
        if name not in self._stretches and len(longer := self._by_tail.get(name, [])) == 1:
            name = longer[0]
        stretches = self._stretches.get(name, [])
        at = bisect_left(stretches, first, key=lambda stretch: stretch.end_line)
        if at < len(stretches) and stretches[at].start_line <= first <= last <= stretches[at].reach:
            return Citation(name, first, last, True, True, stretches[at].entry)
        return Citation(name, first, last, True, False, None)


def _stretches(readings: list[Reading]) -> list[_Stretch]:
    """In the order of their lines, and without those that lie within an earlier one."""
    kept: list[_Stretch] = []
    for reading in sorted(readings, key=lambda reading: reading.span.start_line):
        start, end = reading.span.start_line, reading.span.end_line
        if not kept or end > kept[-1].end_line:
            kept.append(_Stretch(start, end, end, reading.entry))
    for at in reversed(range(len(kept) - 1)):
        this, following = kept[at], kept[at + 1]
        if following.start_line <= this.end_line + 1:
            kept[at] = this._replace(reach=following.reach, entry=this.entry or following.entry)
    return kept
