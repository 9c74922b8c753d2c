"""What a caller learns of a run. All of it is read back from the file."""

import msgspec

from agentdb.base.records import Json
from agentdb.journal import Journal, json_list
from agentdb.providers.budget import Spend
from agentdb.runs.payloads import Citation, Plan
from agentdb.runs.record import family_of


class RunResult(msgspec.Struct, frozen=True, kw_only=True):
    """Tokens and cost include the run's children, but not the steps that a fork inherited."""

    id: str = msgspec.field(name="run_id")
    status: str  # completed, failed, paused or running
    agent: str
    answer: str | None
    sources: list[Citation]
    provider: str | None
    model: str | None
    input_tokens: int
    output_tokens: int
    cost_usd: float | None  # None if some call's price is unknown
    estimated_cost_usd: float  # the part of it for attempts that reported no usage
    decision_id: str | None
    head: str | None
    error: str | None = None
    pause_reason: str | None = None
    pause_message: str | None = None
    resume_flags: list[str] = []
    plan: Plan | None = None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after the run has been paused."""

    def __init__(self, result: RunResult) -> None:
        self.result = result


def spend_of(journal: Journal, run_id: str) -> Json:
    return journal.store.records(
        "SELECT coalesce(sum(input_tokens), 0) AS input_tokens, "
        "coalesce(sum(output_tokens), 0) AS output_tokens, "
        "iif(count(cost_usd) = count(*), round(total(cost_usd), 12), NULL) AS cost_usd, "
        "round(total(cost_usd) FILTER (WHERE estimated), 12) AS estimated_cost_usd "
        "FROM model_attempts WHERE run_id IN (SELECT value FROM json_each(?))",
        (json_list(family_of(journal, run_id)),),
    )[0]


def spent_by(journal: Journal, run_id: str) -> Spend:
    """What a run and its children count against a budget: every cost that is known."""
    ((usd, tokens, turns),) = journal.store.rows(
        "SELECT total(cost_usd), total(input_tokens + output_tokens), count(step) "
        "FROM model_calls WHERE run_id IN (SELECT value FROM json_each(?))",
        (json_list(family_of(journal, run_id)),),
    )
    return Spend(usd, int(tokens), turns)


def result_of(journal: Journal, run_id: str) -> RunResult:
    columns = "status, agent, answer, error, provider, model"
    with journal.store.transaction(write=False):
        (run,) = journal.store.records(f"SELECT {columns} FROM runs WHERE id = ?", (run_id,))
        where = "run_id = ? AND step IS NULL AND +kind IN ('pause', 'decision', 'provenance')"
        last = {entry.kind: entry for entry in journal.select(where, run_id)}
        fields = run | spend_of(journal, run_id) | {"run_id": run_id, "head": journal.head()}
    fields["decision_id"] = last["decision"].id if "decision" in last else None
    fields["sources"] = (
        (last["provenance"].body or {}).get("sources", []) if "provenance" in last else []
    )
    if run["status"] == "paused":
        pause = last["pause"].body or {}
        fields |= {
            "pause_reason": last["pause"].facts["reason"],
            "pause_message": pause.get("message"),
            "resume_flags": pause.get("flags", []),
            "plan": pause.get("plan"),
        }
    return msgspec.convert(fields, RunResult)
