"""Sources of evidence, and which of their passages get into the prompt."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentdb.base.passages import Passage, render
from agentdb.journal.kinds.steps import Scored
from agentdb.search.chunking import CHARS_PER_TOKEN
from agentdb.search.models import Scorer
from agentdb.tools.definition import ToolResult, as_tool

_REJECTED_SHOWN = 3
_NOTHING = "Nothing was found."
_REJECTED = "No passage bears clearly on the task. These were rejected, but came closest:"


@dataclass(frozen=True)
class Source:
    """A kind of evidence. Its tools return a list of passages or strings, which are then scored.

    `description` goes into the prompt. A passage that scores under `floor` against the run's
    original task is rejected; None stands for the reranker's own floor.
    """

    name: str
    description: str
    tools: Sequence[Callable[..., Any]]
    floor: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tools", list(map(as_tool, self.tools)))


class Evidence(NamedTuple):
    passage: Passage
    core: Passage  # the part that matched; shown alone where the whole would not fit
    entry: int | None = None
    relevance: float | None = None


class Admission(NamedTuple):
    scorer: Scorer | None
    task: str  # the run's original one
    tokens: int
    exploit: bool  # little room is left, so prefer what serves both the query and the task

    def admit(
        self, query: str, found: list[Evidence], floor: float | None, *, ranked: bool
    ) -> ToolResult:
        if not found:
            return ToolResult(_NOTHING)
        order = list(range(len(found)))
        preface: list[str] = []
        relevance: Sequence[float | None] = [None] * len(found)
        entailment = relevance
        if (scorer := self.scorer) and scorer.can_read(query):
            texts = [f"{e.core.heading}\n{e.core.text}".strip() for e in found]
            local = [e.relevance for e in found if e.relevance is not None]
            if len(local) < len(found):
                local = scorer.relevance(query, texts)
            original = local if query == self.task else scorer.entailment(self.task, texts)
            if self.exploit:
                order.sort(key=lambda i: -min(local[i], original[i]))
            elif not ranked:
                order.sort(key=lambda i: -local[i])
            passing = [i for i in order if scorer.should_proceed(original[i], floor)]
            order, preface = (passing, []) if passing else (order[:_REJECTED_SHOWN], [_REJECTED])
            relevance, entailment = local, original
        shown = self._pack(found, order)
        scores = [
            Scored(
                shown.get(i, e.passage).span.citation,
                relevance[i],
                entailment[i],
                i in shown and not preface,
            )
            for i, e in enumerate(found)
        ]
        held = {(found[i].passage.source, entry) for i in shown if (entry := found[i].entry)}
        holders = Counter(source for source, _ in held)  # collections may each have that name
        entries = {source: entry for source, entry in held if holders[source] == 1}
        text = "\n\n".join([*preface, *map(render, shown.values())])
        return ToolResult(text, entries, [entry for _, entry in held], scores=scores)

    def admit_results(
        self, query: str, results: Sequence[Any], prefix: str, floor: float | None
    ) -> ToolResult:
        """For what a `Source`'s tool returns. Strings are named after `prefix`."""
        passages = [
            item if isinstance(item, Passage) else Passage(f"{prefix}.{number}", 1, str(item))
            for number, item in enumerate(results, 1)
        ]
        return self.admit(query, [Evidence(p, p) for p in passages], floor, ranked=False)

    def _pack(self, found: list[Evidence], order: list[int]) -> dict[int, Passage]:
        budget = room = self.tokens * CHARS_PER_TOKEN
        shown: dict[int, Passage] = {}
        for i in order:
            whole = len(found[i].passage.text) <= min(room, budget // 2)
            passage = found[i].passage if whole else found[i].core
            if len(passage.text) <= room or not shown:
                shown[i] = passage
                room -= len(passage.text)
        return shown
