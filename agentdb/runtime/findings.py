"""Build a finding from an answer, and check each citation against what the run really read."""

import re
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from agentdb.passages import Span, find_citations, without_citations
from agentdb.runtime.payloads import Citation, Reading

_TITLE_CHARS, _SUMMARY_CHARS = 120, 600
# A claim ends at a line's end, or at a sentence's once the citations that follow it are over.
_CLAIM_END = re.compile(r"\n+|(?<=[.!?\]])\s+(?=[A-Z])(?![^\n\"]*\" \[)")

Text = Annotated[str, Meta(min_length=1)]


class Claim(msgspec.Struct, frozen=True):
    text: Text
    sources: list[Citation]


class Finding(msgspec.Struct, frozen=True):
    title: Text
    summary: Text
    claims: list[Claim]
    confidence: Annotated[float, Meta(ge=0, le=1)]  # the share of claims that the run can back


def cited_in(text: str, readings: Sequence[Reading]) -> list[Citation]:
    spans = (span for _, span in find_citations(text, {r.span.source for r in readings}))
    return [_check(span, readings) for span in dict.fromkeys(spans)]


def sources_of(answer: str, readings: Sequence[Reading]) -> list[Citation]:
    """What the answer cites or, if it cites nothing, what the run read."""
    return cited_in(answer, readings) or [
        Citation(r.span.source, r.span.start_line, r.span.end_line, False, True, r.entry)
        for r in dict.fromkeys(readings)
    ]


def build_finding(task: str, answer: str, readings: Sequence[Reading]) -> Finding:
    claims: list[Claim] = []
    for part in _CLAIM_END.split(answer):
        text, sources = without_citations(part).strip().lstrip("-*+ "), cited_in(part, readings)
        is_aside = text.startswith(("#", "```", "(")) or text.endswith(":") or len(text.split()) < 3
        if text and (sources or not is_aside):
            claims.append(Claim(text, sources))
        elif claims:
            claims[-1].sources.extend(sources)
    backed = sum(bool(c.sources) and all(s.verified for s in c.sources) for c in claims)
    summary = without_citations(answer.strip().split("\n\n")[0]) or "(no answer)"
    finding = Finding(
        _shortened(task.strip().split("\n")[0], _TITLE_CHARS),
        _shortened(summary, _SUMMARY_CHARS),
        claims,
        round(backed / len(claims), 2) if claims else 0.0,
    )
    return msgspec.convert(msgspec.to_builtins(finding), Finding)


def _check(span: Span, readings: Sequence[Reading]) -> Citation:
    """Several readings may cover the cited lines together."""
    name = span.source.removeprefix("./")
    names = {r.span.source for r in readings}
    if name not in names and len(longer := [n for n in names if n.endswith(f"/{name}")]) == 1:
        name = longer[0]  # models shorten paths
    unread, entry = span.start_line, None
    for reading in sorted(
        (r for r in readings if r.span.source == name), key=lambda r: r.span.start_line
    ):
        if reading.span.start_line <= unread <= reading.span.end_line:
            unread, entry = reading.span.end_line + 1, entry or reading.entry
    verified = span.start_line <= span.end_line < unread
    return Citation(
        name, span.start_line, span.end_line, True, verified, entry if verified else None
    )


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
