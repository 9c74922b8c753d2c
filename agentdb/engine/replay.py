"""Execute a run's real loop against its record: no key, network, model or source folder."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec

from agentdb.engine.modes import describe_failure, perform
from agentdb.engine.run import Run
from agentdb.errors import ConfigError, NotFoundError, UsageError
from agentdb.journal import Journal
from agentdb.journal.chain import DamagedEntryError
from agentdb.journal.steps import Diverged, EndOfRecord
from agentdb.journal.verify import removal_reason
from agentdb.runs.payloads import Ending, NewSetup, Setup
from agentdb.runs.record import RunRecord, load_record, read_as
from agentdb.runs.stops import Unavailable


class Replayed(msgspec.Struct, frozen=True):
    run_id: str
    result: Literal["identical", "diverged", "record-only", "unavailable", "unreadable"]
    answer: str | None = None
    diverged_at: int | None = None
    reason: str | None = None
    steps: int = 0
    diff: str | None = None  # against today's set-up: what differs from the recorded one

    @property
    def is_withheld(self) -> bool:
        return self.result == "unavailable" and str(self.reason).endswith("withheld")

    @property
    def summary(self) -> str:
        where = (
            f", {self.steps} steps" if self.diverged_at is None else f" at step {self.diverged_at}"
        )
        reason, diff = self.reason and f": {self.reason}", self.diff and f"\n{self.diff}"
        return f"{self.run_id[:8]} {self.result}{where}{reason or ''}{diff or ''}"


class Replay(msgspec.Struct, frozen=True):
    identical: bool  # every run was executed, and matched its record
    runs: list[Replayed]


Today = Callable[[RunRecord], Setup]


def replay_of(runs: list[Replayed]) -> Replay:
    """A snapshot of one run withholds the others. They are no part of what it claims."""
    return Replay({run.result for run in runs if not run.is_withheld} == {"identical"}, runs)


def replay_runs(
    journal: Journal, root: Path, run_ids: Iterable[str], today: Today | None
) -> Replay:
    runs = []
    for run_id in run_ids:
        try:
            runs.append(_replay(journal, root, load_record(journal, run_id), today))
        except ConfigError:
            raise  # it is the host's, and would stop every run
        except (UsageError, LookupError, TypeError, AttributeError) as error:
            why = str(error) if isinstance(error, UsageError) else "Run `agentdb verify`."
            runs.append(Replayed(run_id, "unreadable", reason=why.rstrip(".")))
    return replay_of(runs)


def _replay(journal: Journal, root: Path, record: RunRecord, today: Today | None) -> Replayed:
    steps, diff = len(record.steps), None
    try:
        run = Run(journal, record, None)
        outcome = record.last("outcome")
        recorded = read_as(outcome, Ending) if outcome else None
        numbers = [entry.step for entry in record.steps]
        if numbers != list(range(steps)) or (outcome and outcome.facts["steps"] > steps):
            gap = next((i for i, number in enumerate(numbers) if i != number), steps)
            raise Diverged(gap, "the record lacks this step")
        if today:
            diff = _set_up_anew(run, today)
        handler, lack = _handler(root, run)
        if lack:
            answer = recorded.answer if recorded else None
            return Replayed(record.id, "record-only", answer, None, lack, steps)
        answer = _compare(run, handler, recorded)
    except Diverged as difference:
        why = "today's agent would take another step here" if diff else difference.reason
        return Replayed(record.id, "diverged", None, difference.step, why, steps, diff)
    except Unavailable as lost:
        with journal.store.locked() as connection:
            why = removal_reason(connection, lost.seq)
        return Replayed(
            record.id, "unavailable", None, None, f"the text of entry {lost.seq} is {why}", steps
        )
    notes = [] if recorded else [f"as far as it has got: the run is {record.status}"]
    if run.steps.matcher.guessed:
        notes.append("redacted values were compared by shape only, as this host lacks their key")
    return Replayed(record.id, "identical", answer, None, "; ".join(notes) or None, steps)


def _set_up_anew(run: Run, today: Today) -> str | None:
    from agentdb.engine.current_setup import changes_between

    try:
        run.setups[-1] = NewSetup(run.setups[-1].at, today(run.record))
    except NotFoundError:
        raise Diverged(0, f"there is no agent {run.record.agent} today") from None
    return changes_between(run.record.setup, run.setups[-1].setup) or None


def _compare(run: Run, handler: Callable[..., Any] | None, recorded: Ending | None) -> str | None:
    """The answer, once the loop has taken exactly the recorded steps and ended as recorded."""
    try:
        ending = Ending(answer=perform(run, handler))
    except EndOfRecord:
        # A run that failed while taking a step has no record of that step either.
        if recorded and recorded.error is None:
            raise Diverged(
                run.steps.next, "the code takes a step where the run had ended"
            ) from None
        return None
    except DamagedEntryError:
        raise
    except Exception as error:
        ending = Ending(error=describe_failure(error))
    run.require_end_of_record(ending)
    if recorded is None:
        return None
    # An error's wording can hold a path or an address, so only the fact of it is compared.
    if not run.steps.matcher.same(recorded.answer, ending.answer):
        now = (
            f"it fails ({ending.error})"
            if ending.error
            else f"it answers {str(ending.answer)[:200]!r}"
        )
        raise Diverged(run.steps.next, f"the run ends differently: {now}")
    return recorded.answer


def _handler(root: Path, run: Run) -> tuple[Callable[..., Any] | None, str | None]:
    """The host's own code for the run's agent, or why there is none."""
    record = run.record
    if run.setup.handler is None:
        return None, None
    from agentdb.agents.code import load_code
    from agentdb.agents.registry import agent_folders

    lack = f"this host lacks the code of the agent {record.agent}"
    folder = agent_folders(root).get(record.agent)
    try:
        handler = load_code(folder).handler if folder else None
    except ConfigError as error:
        return None, f"{lack} ({error})"
    return handler, None if handler else f"{lack}, so only its record was checked"
