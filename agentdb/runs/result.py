"""What a caller learns of a run. All of it is read back from the file."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Generic, Literal

import msgspec
from msgspec.structs import replace

from agentdb.base.compat import Answer
from agentdb.base.portable import Codec, UnportableError
from agentdb.base.records import Json, Spend, as_json, nested_too_deeply
from agentdb.base.shapes import Mismatch, Shape, with_root_inlined
from agentdb.base.times import Moment, parse_time
from agentdb.errors import UsageError
from agentdb.journal import Journal, json_list
from agentdb.journal.kinds.runs import (
    Citation,
    OutcomeEntry,
    OutcomeFacts,
    PauseEntry,
    PauseFacts,
    PendingCall,
    ProvenanceEntry,
)
from agentdb.journal.kinds.steps import Plan, ValidationEntry
from agentdb.journal.users import entries_of_user
from agentdb.redact.placeholders import placeholders_in
from agentdb.runs.locks import is_being_executed
from agentdb.runs.record import RunRecord, attempts_of, family_of, load_record, outermost, vault_of
from agentdb.runs.waiting import pending_calls

_UNFINISHED = """
SELECT id FROM entries AS run WHERE seq IN (SELECT entry FROM open_runs)
AND name IN (SELECT value FROM json_each(?1))
AND coalesce(facts ->> 'parent_run', facts ->> 'program', facts ->> 'trial', facts ->> 'batch',
             facts ->> 'origin') IS NULL
AND (?2 = '' OR facts ->> 'user' = ?2)
ORDER BY seq
"""
_NOT_OVER = """
SELECT DISTINCT run_id FROM entries AS own
WHERE seq IN (SELECT value FROM json_each(?)) AND run_id IS NOT NULL
AND NOT EXISTS (SELECT 1 FROM entries WHERE run_id = own.run_id AND step IS NULL
                AND +kind IN ('outcome', 'cancel') AND status != 'failed')
"""


class RunResult(msgspec.Struct, Generic[Answer], frozen=True, kw_only=True):
    """Tokens and cost include the run's children, but not the steps that a fork inherited."""

    id: str = msgspec.field(name="run_id")
    status: str  # completed, failed, paused, cancelled, running or interrupted
    agent: str
    answer: str | None
    sources: list[Citation]
    provider: str | None
    model: str | None
    input_tokens: int
    output_tokens: int
    cost_usd: float | None  # None if some call's price is unknown
    estimated_cost_usd: float  # the part of it for attempts that could not be priced in full
    decision_id: str | None
    head: str | None
    error: str | None = None
    pause_reason: str | None = None
    pause_message: str | None = None
    resume_options: Json = {}  # what `resume` needs in order to get further
    plan: Plan | None = None
    pending: list[PendingCall] = []  # the calls that wait
    # The answer, of the agent's output type if it has one. It is None unless the run completed.
    output: Answer = None  # type: ignore[assignment]


class StreamEvent(msgspec.Struct, Generic[Answer], frozen=True, omit_defaults=True):
    """After a `retry`, drop the text of the reply so far. The last event is the `end`."""

    type: Literal["text", "reasoning", "tool_call", "tool_result", "retry", "end"]
    run_id: str
    text: str = ""  # a piece of text or of reasoning, or a tool's result
    call_id: str = ""  # with `tool`: in a tool_call and in its tool_result
    tool: str = ""
    arguments: Json = {}
    is_error: bool = False
    run: RunResult[Answer] = None  # type: ignore[assignment]  # in the `end` only
    id: str = ""  # for `stream(follow=, after=)`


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


def runs_with_estimates(journal: Journal, run_ids: Iterable[str]) -> set[str]:
    """Those whose own cost is in part an estimate."""
    sql = (
        "SELECT run_id FROM model_attempts WHERE run_id IN (SELECT value FROM json_each(?)) "
        "AND estimated AND cost_usd > 0"
    )
    return set(journal.store.column(sql, (json_list(run_ids),)))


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


def spent_on(journal: Journal, run_id: str) -> Spend:
    """`spent_by`, with the failed runs that it goes on from."""
    spent = spent_by(journal, run_id)
    for later, failed in pairwise(attempts_of(journal, run_id)):
        if later.facts.parent_run:
            break
        spent += spent_by(journal, str(failed.id))
    return spent


def _lacks_a_process(journal: Journal, run_id: str, status: str) -> bool:
    return status == "running" and not is_being_executed(journal.store, outermost(journal, run_id))


def status_now(journal: Journal, row: Json) -> str:
    """Its status in the file, but "interrupted" for a run that no process is executing."""
    if not _lacks_a_process(journal, row["id"], row["status"]):
        return str(row["status"])
    status = str(run_row(journal, row["id"])["status"])  # it may have ended just now
    return "interrupted" if status == "running" else status


def can_be_taken_up(journal: Journal, run_id: str) -> bool:
    """Whether it has stopped without waiting for anything, unless a process is executing it."""
    status, pause = run_row(journal, run_id)["status"], journal.last_of_run(run_id, PauseEntry)
    if status != "paused" or pause is None:
        return bool(status == "running")
    if pause.body is None and pause.facts.reason in ("approval", "result", "unknown_outcome"):
        # An erasure has taken its list of calls, and going on makes a new one.
        family = (load_record(journal, id) for id in family_of(journal, run_id))
        return not any(record.first_removed() for record in family)
    is_decided = pause.body and pause.body.pending and not pending_calls(journal, run_id)
    return pause.facts.reason == "interrupt" or bool(is_decided)


def runs_to_take_up(journal: Journal, agents: Iterable[str]) -> list[str]:
    """Not those that something else drives, such as a parent, a batch or another file's owner."""
    unfinished = journal.store.column(_UNFINISHED, (json_list(agents), journal.user_id))
    return [id for id in unfinished if can_be_taken_up(journal, id)]


def runs_not_over(journal: Journal, seqs: Iterable[int]) -> list[str]:
    """The runs of these entries that are neither completed nor cancelled."""
    return journal.store.column(_NOT_OVER, (json_list(seqs),))


def run_row(journal: Journal, run_id: str) -> Json:
    """Its row of the `runs` view."""
    return journal.store.records("SELECT * FROM runs WHERE id = ?", (run_id,))[0]


def may_have_status(status: str | None, entry: str) -> str:
    """SQL that narrows a column of runs' entries, so that a rare status is found without a scan."""
    opening = "SELECT run.seq FROM entries AS e CROSS JOIN entries AS run ON run.id = e.run_id"
    among = {
        **dict.fromkeys(("running", "paused"), "SELECT entry FROM open_runs"),
        "failed": f"{opening} WHERE e.seq IN (SELECT entry FROM run_totals WHERE failed)",
        "cancelled": f"{opening} WHERE e.kind = 'cancel' AND e.step IS NULL",
    }
    return f"{entry} IN ({among[status]})" if status in among else "1"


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
    is_by_state = status in ("running", "interrupted")  # the file has both as running
    stored, most = ("running", -1) if is_by_state else (status, limit)
    rows = journal.store.records(
        "SELECT * FROM runs WHERE (?1 IS NULL OR agent = ?1) AND (?2 IS NULL OR status = ?2) "
        "AND started_at >= ?3 AND (?4 IS NULL OR instr(casefold(task), casefold(?4))) "
        f"AND entry < ?5 AND {whose} AND {may_have_status(stored, 'entry')} "
        "ORDER BY entry DESC LIMIT ?6",
        (agent, stored, earliest, matching, before or 2**62, most, journal.user_id),
    )
    rows = [row | {"status": status_now(journal, row)} for row in rows]
    return [row for row in rows if row["status"] == status][:limit] if is_by_state else rows


def result_of(journal: Journal, run_id: str) -> RunResult:
    result = _as_stored(journal, run_id)
    if _lacks_a_process(journal, run_id, result.status):
        result = _as_stored(journal, run_id)  # it may have ended just now
        return replace(result, status="interrupted") if result.status == "running" else result
    return result


def _as_stored(journal: Journal, run_id: str) -> RunResult:
    with journal.store.transaction(write=False):
        run, spend, head = run_row(journal, run_id), spend_of(journal, run_id), journal.head()
        provenance = journal.last_of_run(run_id, ProvenanceEntry)
        pause = journal.last_of_run(run_id, PauseEntry) if run["status"] == "paused" else None
        waits = run["status"] in ("paused", "running")
        pending = [call for call, _ in pending_calls(journal, run_id)] if waits else []
    result = RunResult(
        id=run_id,
        **{name: run[name] for name in ("status", "agent", "answer", "error", "provider", "model")},
        **spend,
        sources=provenance.body.sources if provenance and provenance.body else [],
        decision_id=provenance.facts.decision_id if provenance else None,
        head=head,
        output=run["answer"],
        pending=pending,
    )
    if pause is None:
        return result
    return replace(
        result,
        pause_reason=pause.facts.reason,
        pause_message=pause.body.message if pause.body else None,
        resume_options=_options_for(_facts_of(pause)),
        plan=pause.body.plan if pause.body else None,
        pending=list(pause.body.pending) if pause.body and run["parent_run"] else pending,
    )


def _options_for(pause: PauseFacts) -> Json:
    """Whether to retry an unknown outcome is for a person to choose, so that is left out."""
    if pause.ceiling and pause.raise_to is not None:
        most = pause.raise_to if pause.ceiling == "usd" else int(pause.raise_to)
        return {f"budget_{pause.ceiling}": most}
    if pause.grant:
        return {"grants": [pause.grant]} | (
            {"on_unknown": "retry"} if pause.unknown_outcome else {}
        )
    return {}


def _facts_of(pause: PauseEntry) -> PauseFacts:
    """Format 1 has them as the flags of a command."""
    match pause.body and pause.body.flags:
        case ("--grant", tool, *rest):
            return replace(pause.facts, grant=tool, unknown_outcome=bool(rest))
        case (flag, most) if flag.startswith("--budget-"):
            return replace(
                pause.facts, ceiling=flag.removeprefix("--budget-"), raise_to=float(most)
            )
    return pause.facts


def result_with_values(journal: Journal, run_id: str) -> RunResult:
    result = result_of(journal, run_id)
    if not placeholders_in(result):
        return result
    vault = vault_of(journal, load_record(journal, run_id))
    return journal.vaults.opened_with(result, vault.seals_for(result), fit=True)


def result_for_caller(
    journal: Journal,
    record: RunRecord,
    own: Shape | None,
    given: Shape | None = None,
    made: Sequence[Any] = (),
) -> RunResult:
    """`given` replaces the agent's `own` output type. `made` holds the output, if that is known."""
    result = result_with_values(journal, record.id)
    answer = result.answer
    result = replace(result, output=answer)
    outcome = record.last(OutcomeEntry)
    if answer is None or (outcome and outcome.body is None):  # what an erasure left has no type
        return result
    if made:
        return replace(result, output=made[0])
    output = record.setup.output if record.opening.body and record.steps[0].body else None
    shape = given or (None if output and output.given else own)
    try:
        return replace(result, output=read_output(answer, shape)) if shape or output else result
    except Mismatch as mismatch:
        # Its type's own code may look at the world, which has moved on since it was accepted.
        if shape and output and as_json(with_root_inlined(shape.schema)) == output.schema:
            return replace(result, output=_as_accepted(journal, record, answer))
        raise UsageError(
            f"The answer of run {record.id} does not have today's output type: {mismatch}"
        ) from None


def _as_accepted(journal: Journal, record: RunRecord, answer: str) -> Any:
    """Plain JSON, if no more was kept of it."""
    for _, step in load_record(journal, record.id).steps_of(ValidationEntry)[-1:]:
        if step.body and step.body.accepted:
            with suppress(UnportableError):
                return Codec().decode(journal.vaults.opened_with(step.body.accepted, step.seals))[0]
    return read_output(answer, None)


_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL | re.IGNORECASE)


def read_output(answer: str, shape: Shape | None) -> Any:
    """Its JSON, of that shape if one is given. Raises Mismatch."""
    fenced = _FENCED.fullmatch(answer.strip())
    try:
        data = msgspec.json.decode(fenced[1] if fenced else answer)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Mismatch(f"it is not one JSON value ({error})") from error
    if nested_too_deeply(data):
        raise Mismatch("it is nested too deeply")
    return shape.convert(data) if shape else data
