"""A run as a tracing system sees it: one envelope, and events that form a tree.

Both are redacted once more, since today's rules may be stricter than the run's were.
"""

from typing import NamedTuple

from agentdb.base.records import Json
from agentdb.host import Host
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import OutcomeEntry, PauseEntry, ResumeEntry
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry
from agentdb.runs.result import run_row

_EVENTS = (PauseEntry, ResumeEntry, OutcomeEntry, ModelEntry)  # beside the steps
_AS_THEY_ARE = (
    *("agent", "mode", "status", "started_at", "ended_at", "duration_ms", "provider", "model"),
    *("input_tokens", "output_tokens", "cost_usd", "quality", "quality_source", "fork_of"),
)


class ExportedEvent(NamedTuple):
    id: str
    parent_id: str | None  # a run's id, or RUN:STEP
    entry: Entry


def envelope_of(journal: Journal, host: Host, run_id: str) -> Json:
    run = run_row(journal, run_id)
    texts = [run[name] for name in ("correlation_id", "task", "answer", "error")]
    correlation_id, task, answer, error = host.redactor.export(texts)
    return {
        "run_id": run_id,
        "parent_id": run["parent_run"] and f"{run['parent_run']}:{run['parent_step']}",
        **{name: run[name] for name in _AS_THEY_ARE},
        "correlation_id": correlation_id,
        "input": task,
        "output": answer,
        "error": error,
    }


def events_of(journal: Journal, run_id: str) -> list[ExportedEvent]:
    """The run's own events, oldest first. Their ids are those of the `traces` view."""
    events = []
    for entry in journal.of_run(run_id):
        if entry.step is not None or isinstance(entry, _EVENTS):
            id = f"{run_id}#{entry.seq}" if entry.step is None else f"{run_id}:{entry.step}"
            asked_by = entry.facts.asked_by if isinstance(entry, ToolEntry) else None
            parent = run_id if asked_by is None else f"{run_id}:{asked_by}"
            events.append(ExportedEvent(id, parent, journal.redacted(entry)))
    return events
