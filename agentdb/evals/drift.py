"""Ask today's model an agent's stored tasks, and report how the answers have moved."""

from collections.abc import Callable

import msgspec

from agentdb.base.records import Json
from agentdb.errors import NotFoundError
from agentdb.evals.grading import similarity, steps_of
from agentdb.memory.knowledge import Knowledge
from agentdb.runs.record import RunRecord, load_record
from agentdb.runs.result import RunResult, result_of

_SAME_ABOVE = 0.85


class Drift(msgspec.Struct, frozen=True):
    task: str
    drifted: bool  # the answer means something else, or other tools were used
    similarity: float | None  # None without an embedder; then any change of wording is drift
    then: Json
    now: Json


class DriftReport(msgspec.Struct, frozen=True):
    agent: str
    drifted: int
    tasks: list[Drift]


def measure_drift(
    knowledge: Knowledge, agent: str, limit: int, ask_again: Callable[[RunRecord], RunResult]
) -> DriftReport:
    """A turn of a conversation makes no sense alone, so only runs outside one are taken."""
    journal, drifts = knowledge.journal, []
    rows = journal.store.rows(
        "SELECT id FROM runs JOIN payloads ON seq = entry WHERE agent = ? AND answer IS NOT NULL "
        "AND coalesce(parent_run, fork_of, trial, body ->> 'conversation') IS NULL "
        "AND (SELECT coalesce(facts ->> 'user', '') FROM entries WHERE seq = entry) = ? "
        "ORDER BY entry DESC LIMIT ?",
        (agent, journal.user_id, limit),
    )
    if not rows:
        raise NotFoundError(f"{journal.store.path} holds no completed run of {agent} to ask again.")
    for record, then in [
        (load_record(journal, id), _side(knowledge, result_of(journal, id))) for (id,) in rows
    ]:
        now = _side(knowledge, result_of(journal, ask_again(record).id))
        score = similarity(knowledge, then["answer"], now["answer"]) if now["answer"] else 0.0
        same = then["answer"] == now["answer"] or (score or 0) > _SAME_ABOVE
        drifts.append(
            Drift(record.start.task, not same or then["tools"] != now["tools"], score, then, now)
        )
    return DriftReport(agent, sum(drift.drifted for drift in drifts), drifts)


def _side(knowledge: Knowledge, run: RunResult) -> Json:
    tools = sorted({str(step.name) for step in steps_of(knowledge, run.id) if step.kind == "tool"})
    fields = {
        name: getattr(run, name) for name in ("status", "model", "answer", "error", "cost_usd")
    }
    return {"run_id": run.id, **knowledge.host.redactor.export(fields), "tools": tools}
