"""A run as a tracing system sees it: one envelope, and events that form a tree."""

from agentdb.base.records import Json
from agentdb.journal import Journal

_EVENTS = ("pause", "resume", "outcome", "model")  # beside the steps


def envelope_of(journal: Journal, run_id: str) -> Json:
    return journal.store.records(
        "SELECT id AS run_id, parent_run || ':' || parent_step AS parent_id, correlation_id, "
        "agent, mode, status, started_at, ended_at, duration_ms, provider, model, input_tokens, "
        "output_tokens, cost_usd, quality, quality_source, task AS input, answer AS output, error, "
        "fork_of FROM runs WHERE id = ?",
        (run_id,),
    )[0]


def events_of(journal: Journal, run_id: str) -> list[Json]:
    """The run's own events, oldest first. A parent is a run's id, or RUN:STEP."""
    rows = journal.store.rows("SELECT entry, id, parent_id FROM traces WHERE run_id = ?", (run_id,))
    ids = {seq: {"id": id, "parent_id": parent} for seq, id, parent in rows}
    return [
        ids[e.seq]
        | {"run_id": run_id, "step": e.step, "kind": e.kind, "name": e.name, "status": e.status}
        | {"recorded_at": e.recorded_at, "facts": e.facts, "body": e.body}
        for e in journal.fetch(ids)
        if e.step is not None or e.kind in _EVENTS
    ]
