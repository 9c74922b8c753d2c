"""A run's citations, and where each one leads."""

from agentdb.base.records import Json, as_json
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import Citation, ProvenanceEntry
from agentdb.journal.kinds.steps import ToolEntry
from agentdb.runs.record import RunRecord


def sources_shown(journal: Journal, record: RunRecord) -> list[Json]:
    provenance = record.last(ProvenanceEntry)
    read = {seq for step in record.steps for seq in step.reads}
    cited = provenance.body.sources if provenance and provenance.body else []
    recalled = (
        {f"memory/{entry.id[:8]}": entry.seq for entry in journal.fetch(read) if entry.id}
        if any(source.entry is None for source in cited)
        else {}
    )
    return [
        as_json(s)
        | {"entry": s.entry or recalled.get(s.source), "shown_at": _step_that_showed(record, s)}
        for s in cited
    ]


def _step_that_showed(record: RunRecord, source: Citation) -> int | None:
    for _, step in record.steps_of(ToolEntry):
        for span in (reading.span for reading in (step.body.output.readings if step.body else ())):
            if (
                span.source == source.source
                and span.start_line <= source.start_line <= span.end_line
            ):
                return step.seq
    return None
