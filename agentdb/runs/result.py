"""What a caller learns of a run. All of it is read back from the file."""

import re
from collections.abc import Sequence
from typing import Any, Generic, Literal

import msgspec
from msgspec.structs import replace

from agentdb.base.compat import Answer
from agentdb.base.records import Json, Spend, nested_too_deeply
from agentdb.base.shapes import Mismatch, Shape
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
from agentdb.journal.kinds.steps import Plan
from agentdb.journal.users import entries_of_user
from agentdb.redact.placeholders import placeholders_in
from agentdb.runs.record import RunRecord, family_of, load_record, vault_of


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
    resume_options: Json = {}  # what `resume` needs in order to get further
    plan: Plan | None = None
    pending: list[PendingCall] = []  # the calls that wait for approval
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
        resume_options=_options_for(_facts_of(pause)),
        plan=pause.body.plan if pause.body else None,
        pending=list(pause.body.pending) if pause.body else [],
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
        raise UsageError(
            f"The answer of run {record.id} does not have today's output type: {mismatch}"
        ) from None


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
