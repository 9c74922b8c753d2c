"""A run's citations, each with the passages that the run was shown of it."""

from agentdb.base.passages import Passage
from agentdb.base.records import Json, as_json
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import Citation, OutcomeEntry, ProvenanceEntry
from agentdb.journal.kinds.steps import ModelEntry
from agentdb.runs.findings import Checker
from agentdb.runs.record import RunRecord
from agentdb.runs.shown import Shown


def citations_of(journal: Journal, record: RunRecord) -> Json:
    """`sources` are the answer's, and `replies` has those of each model step, by its entry.

    Each names its `passages` by their positions in one list, so that the page has each once.
    """
    shown, checker = Shown(journal), Checker()
    passages: list[Json] = []
    positions: dict[tuple[int, Passage], int] = {}

    def with_passages(citation: Citation) -> Json:
        showings = shown.behind(citation.span) if citation.verified else []
        keys = [(showing.step.seq, showing.passage) for showing in showings]
        for key, (step, passage, origin, _) in zip(keys, showings, strict=True):
            if positions.setdefault(key, len(passages)) == len(passages):
                where = {"run_id": step.run_id, "step": step.step, "origin": origin}
                passages.append(as_json(passage) | where)
        entry = citation.entry or (showings[0].origin if showings else None)
        return {
            **as_json(citation),
            "entry": entry,
            "passages": [positions[key] for key in keys],
            "is_before_a_gap": bool(showings) and showings[0].is_before_a_gap,
        }

    # Of another program's readings, and of removed ones, nothing is known.
    is_known, replies = not record.facts.program, {}
    for step in record.steps:
        is_known &= step.body is not None
        checker.add(shown.add(step))
        said = step.message.text if is_known and isinstance(step, ModelEntry) else ""
        if cited := checker.cited_in(said):
            replies[step.seq] = list(map(with_passages, cited))
    outcome, provenance = record.last(OutcomeEntry), record.last(ProvenanceEntry)
    answer = (outcome.body.answer if is_known and outcome and outcome.body else None) or ""
    recorded = provenance.body.sources if provenance and provenance.body else []
    if record.facts.program:  # it may have shown its model those lines in any way
        recorded = [source for source in recorded if source.verified]
    # An older file does not list every member of a group.
    sources = {source.span: source for source in (*checker.cited_in(answer), *recorded)}
    return {
        "sources": list(map(with_passages, sources.values())),
        "replies": replies,
        "passages": passages,
    }
