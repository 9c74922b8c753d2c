"""The very text that a run was shown of the lines that it cites, from its own record.

A file or a document may have changed since, or between two steps, so neither is consulted.
"""

from collections.abc import Iterator
from typing import NamedTuple

from agentdb.base.passages import Passage, Span, parse, parse_memories
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.steps import (
    ChildrenEntry,
    ChildrenStep,
    Reading,
    Recalled,
    RecallStep,
    ToolEntry,
    ToolStep,
)
from agentdb.runs.record import RunRecord, children_of, load_record


class Showing(NamedTuple):
    step: Entry  # of this run, of an earlier turn or of a child
    passage: Passage
    origin: int | None  # the entry of the document or the memory, if it holds these lines
    is_before_a_gap: bool  # a later step has lost its text, and may have shown them again


class Shown:
    """What a run has been shown so far. Give it the run's steps in their order."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_source: dict[str, list[tuple[Entry, Reading]]] = {}
        self._passages: dict[int, dict[Span, list[Passage]]] = {}
        self._children: dict[int, list[Shown]] = {}
        self._last_gap = 0

    @classmethod
    def whole(cls, journal: Journal, record: RunRecord) -> "Shown":
        shown = cls(journal)
        for step in record.steps:
            shown.add(step)
        return shown

    def add(self, step: Entry) -> list[Reading]:
        """Returns what the step has brought before the model."""
        found = list(self._readings_of(step))
        if step.body is None and isinstance(step, ToolEntry | ChildrenEntry):
            self._last_gap = step.seq
        for holder, reading in found:
            self._by_source.setdefault(reading.span.source, []).append((holder, reading))
        return [reading for _, reading in found]

    def behind(self, cited: Span) -> list[Showing]:
        """The latest first. An earlier one is left out unless it had other text at those lines."""
        seen: set[tuple[int, str]] = set()
        kept = []
        for showing in self._overlapping(cited):
            numbered = enumerate(showing.passage.text.split("\n"), showing.passage.start_line)
            lines = {line for line in numbered if cited.start_line <= line[0] <= cited.end_line}
            if not lines <= seen:
                seen |= lines
                kept.append(showing)
        return kept

    def _readings_of(self, step: Entry) -> Iterator[tuple[Entry, Reading]]:
        match step.body:
            case ToolStep(output=output):
                yield from ((step, reading) for reading in output.readings)
            case ChildrenStep(output=children):
                yield from ((step, reading) for child in children for reading in child.readings)
            case RecallStep(output=Recalled() as recalled):
                earlier = [seq for work in recalled.work for seq in work.steps]
                fetched = {entry.seq: entry for entry in self._journal.fetch(step.reads)}
                for seq in (seq for seq in earlier if seq in fetched):
                    yield from self._readings_of(fetched[seq])
                entries = {f"memory/{e.id[:8]}": e.seq for e in fetched.values() if e.id}
                for span in self._passages_of(step):
                    yield step, Reading(span, entries.get(span.source))

    def _overlapping(self, cited: Span) -> Iterator[Showing]:
        for step, reading in reversed(self._by_source.get(cited.source, [])):
            first = max(cited.start_line, reading.span.start_line)
            last = min(cited.end_line, reading.span.end_line)
            if first > last:
                continue
            is_before_a_gap = step.seq < self._last_gap
            if children := self._children_of(step):  # their answers pass on what they cite
                for child in reversed(children):
                    for theirs in child.behind(Span(cited.source, first, last)):
                        yield theirs._replace(
                            passage=theirs.passage.within(first, last),
                            is_before_a_gap=is_before_a_gap or theirs.is_before_a_gap,
                        )
            else:
                for passage in self._passages_of(step).get(reading.span, []):
                    yield Showing(step, passage, reading.entry or None, is_before_a_gap)

    def _passages_of(self, step: Entry) -> dict[Span, list[Passage]]:
        if step.seq not in self._passages:
            found: list[Passage] = []
            match step.body:
                case ToolStep(output=output):
                    text = output.text[: output.shown]
                    found = [*parse(text), *parse_memories(text)]
                case RecallStep(output=Recalled() as recalled):
                    found = parse_memories(recalled.prompt) or list(recalled.memories)
            by_span = self._passages[step.seq] = {}
            for passage in found:
                by_span.setdefault(passage.span, []).append(passage)
        return self._passages[step.seq]

    def _children_of(self, step: Entry) -> list["Shown"]:
        if step.seq not in self._children:
            self._children[step.seq] = [
                Shown.whole(self._journal, load_record(self._journal, str(child.id)))
                for child in children_of(self._journal, str(step.run_id))
                if child.facts.parent_step == step.step
            ]
        return self._children[step.seq]
