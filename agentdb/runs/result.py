"""What a caller learns of a run. All of it is read back from the file."""

from typing import Generic

import msgspec
from msgspec.structs import replace

from agentdb.base.generics import Answer
from agentdb.base.records import Json, Spend
from agentdb.base.times import Moment, parse_time
from agentdb.journal import Journal, json_list
from agentdb.journal.kinds.runs import (
    Citation,
    OutcomeFacts,
    PauseEntry,
    PauseFacts,
    PendingCall,
    ProvenanceEntry,
)
from agentdb.journal.kinds.steps import Plan
from agentdb.journal.users import entries_of_user
from agentdb.runs.record import family_of


class RunResult(msgspec.Struct, Generic[Answer], frozen=True, kw_only=True):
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
    pending: list[PendingCall] = []  # the calls that wait for approval
    # The answer, of the agent's output type if it has one. It is None unless the run completed.
    output: Answer = None  # type: ignore[assignment]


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


def own_totals(journal: Journal, run_id: str) -> OutcomeFacts:
    """The run's tokens and cost without its children's, and its agent's baseline."""
    ((tokens, cost, baseline),) = journal.store.rows(
        "SELECT input_tokens + output_tokens, cost_usd, "
        "(SELECT quality FROM baselines WHERE agent = runs.agent ORDER BY entry DESC) "
        "FROM runs WHERE id = ?",
        (run_id,),
    )
    return OutcomeFacts(tokens=tokens, cost_usd=cost, baseline=baseline)


def run_row(journal: Journal, run_id: str) -> Json:
    """Its row of the `runs` view."""
    return journal.store.records("SELECT * FROM runs WHERE id = ?", (run_id,))[0]


def list_runs(
    journal: Journal,
    agent: str | None,
    status: str | None,
    since: Moment | None,
    matching: str | None,
    before: int | None,
    limit: int,
) -> list[Json]:
    earliest = parse_time(since, journal.clock()) if since else ""
    whose = "?7 = ''" if journal.user is None else f"entry IN ({entries_of_user('run', '?7')})"
    return journal.store.records(
        "SELECT * FROM runs WHERE (?1 IS NULL OR agent = ?1) AND (?2 IS NULL OR status = ?2) "
        "AND started_at >= ?3 AND (?4 IS NULL OR instr(casefold(task), casefold(?4))) "
        f"AND entry < ?5 AND {whose} ORDER BY entry DESC LIMIT ?6",
        (agent, status, earliest, matching, before or 2**62, limit, journal.user_id),
    )


def result_of(journal: Journal, run_id: str) -> RunResult:
    with journal.store.transaction(write=False):
        run, spend, head = run_row(journal, run_id), spend_of(journal, run_id), journal.head()
        provenance = journal.last_of_run(run_id, ProvenanceEntry)
        pause = journal.last_of_run(run_id, PauseEntry) if run["status"] == "paused" else None
    result = RunResult(
        id=run_id,
        **{name: run[name] for name in ("status", "agent", "answer", "error", "provider", "model")},
        **spend,
        sources=provenance.body.sources if provenance and provenance.body else [],
        decision_id=provenance.facts.decision_id if provenance else None,
        head=head,
        output=run["answer"],
    )
    if pause is None:
        return result
    return replace(
        result,
        pause_reason=pause.facts.reason,
        pause_message=pause.body.message if pause.body else None,
        resume_flags=list((pause.body and pause.body.flags) or _flags_for(pause.facts)),
        plan=pause.body.plan if pause.body else None,
        pending=list(pause.body.pending) if pause.body else [],
    )


def _flags_for(pause: PauseFacts) -> list[str]:
    """What `agentdb resume` needs in order to get further."""
    if pause.ceiling:
        return [f"--budget-{pause.ceiling}", f"{pause.raise_to:.{2 * (pause.ceiling == 'usd')}f}"]
    if pause.grant:
        return ["--grant", pause.grant, *(["--on-unknown", "retry"] * pause.unknown_outcome)]
    return ["--on-unknown", "retry|skip"] if pause.reason == "unknown_outcome" else []
