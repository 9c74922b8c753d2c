"""Run many tasks under one budget, and on a second go only those that are left."""

import hashlib
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

import msgspec
from msgspec.structs import replace

from agentdb.agents.definition import Agent
from agentdb.agents.registry import choose_agent
from agentdb.agents.setup import Choices
from agentdb.base.records import Spend
from agentdb.base.text import brief
from agentdb.base.threads import on_threads
from agentdb.batch.tasks import Outcome, Task, Tasks, outcome_of, read_tasks
from agentdb.core import Core
from agentdb.engine.executing import begin, writing
from agentdb.engine.runner import memory_of, resume_run
from agentdb.engine.session import ResumeOptions, Session, Supervisor
from agentdb.errors import ConfigError, UsageError
from agentdb.host.options import NO_CEILING, RunOptions, ceilings_of
from agentdb.host.settings import Ceilings
from agentdb.journal import Journal
from agentdb.journal.kinds.bookkeeping import ReceiptEntry
from agentdb.journal.kinds.runs import IntentEntry, RunEntry, RunFacts, Start
from agentdb.journal.kinds.steps import ValueEntry
from agentdb.providers.budget import Budget
from agentdb.runs.locks import run_lock
from agentdb.runs.record import RunRecord, family_of, load_record
from agentdb.runs.result import RunResult, result_with_values, spent_by

_STATUSES = ("completed", "erased", "failed", "paused", "invalid", "waiting", "cancelled")


class Common(NamedTuple):
    """What all of a batch's runs have in common."""

    agent: str | Agent | None  # for the tasks that name none
    memory: bool | None
    options: RunOptions
    scope: Sequence[str] = ()


class BatchResult(msgspec.Struct, frozen=True):
    completed: int
    erased: int
    failed: int
    paused: int
    invalid: int
    waiting: int
    cancelled: int
    spent: Spend  # over every call that has worked on it
    tasks: list[Outcome]
    met_budget: bool


class BatchInterrupted(KeyboardInterrupt):
    """Ctrl-C, after the runs that were under way have been paused."""

    def __init__(self, result: BatchResult) -> None:
        self.result = result


@dataclass
class Batch:
    core: Core
    tasks: list[Task]
    invalid: list[Outcome]  # lines that are no task
    budget: Budget  # of them all, over every command that has worked on them
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # by line
    unfinished: dict[str, str] = field(default_factory=dict)  # by key: a run to go on with
    _reporting: threading.Lock = field(default_factory=threading.Lock)

    @property
    def left(self) -> list[Task]:
        return [task for task in self.tasks if task.line not in self.outcomes]

    def report(self, outcome: Outcome) -> None:
        with self._reporting:
            self.outcomes[outcome.line] = outcome
            done = len(self.outcomes)
            name = f"line {outcome.line}" if outcome.id is None else outcome.id
            why = f": {brief(outcome.error, 200)}" if outcome.error else ""
            self.core.host.listener.info(f"[{done}/{len(self.tasks)}] {name} {outcome.status}{why}")

    def result(self) -> BatchResult:
        waiting = [Outcome(task.line, task.id, "waiting") for task in self.left]
        outcomes = sorted([*self.outcomes.values(), *self.invalid, *waiting], key=lambda o: o.line)
        counts = Counter(outcome.status for outcome in outcomes)
        totals = {status: counts[status] for status in _STATUSES}
        return BatchResult(
            **totals, spent=self.budget.spent, tasks=outcomes, met_budget=self.budget.was_met
        )


def load_batch(core: Core, given: Tasks, name: str, options: RunOptions, locks: ExitStack) -> Batch:
    """`core` may be a user's, whose tasks they all are."""
    host, lock = core.host, hashlib.sha256(repr(name).encode()).hexdigest()
    unlimited = replace(host.config.budget.ceilings, tokens=NO_CEILING, turns=NO_CEILING)
    total = ceilings_of(unlimited, options)
    locks.enter_context(run_lock(core.store, lock, f'The batch "{name}"'))
    return _load(core.shared, *read_tasks(host, given, name, core.journal.user), total)


def _load(core: Core, tasks: list[Task], invalid: list[Outcome], total: Ceilings) -> Batch:
    """What is done and what was spent is read from the file's runs."""
    batch, journal = Batch(core, tasks, invalid, Budget(total)), core.journal
    by_key = {task.key: task for task in tasks}
    for key, run_id, status in core.store.rows(
        "SELECT body ->> 'digest', id, status FROM runs JOIN payloads ON seq = entry "
        "WHERE entry IN (SELECT seq FROM entries JOIN payloads USING (seq) WHERE kind = 'run' "
        "AND step IS NULL AND body ->> 'digest' IS NOT NULL) ORDER BY entry"
    ):
        if task := by_key.get(key):
            batch.budget.spent += spent_by(journal, run_id)
            batch.unfinished[key] = run_id
            if status == "completed":
                outcome = outcome_of(task, result_with_values(journal, run_id), earlier=True)
                batch.outcomes.setdefault(task.line, outcome)
    _skip_erased(batch)
    _skip_those_in_shards(batch)
    for owner in filter(None, {task.user for task in batch.left}):
        journal.for_user(owner).enrol()  # here, so that every worker knows them by the same id
    for outcome in invalid:
        core.host.listener.notice(f"Skipping line {outcome.line}. {outcome.error}")
    return batch


def _skip_erased(batch: Batch) -> None:
    """Running such a task again would repeat its effects, and bring the erased text back."""
    rows = batch.core.store.rows(
        "SELECT facts ->> 'batch', id FROM entries AS r WHERE kind = 'run' AND step IS NULL "
        "AND facts ->> 'batch' IS NOT NULL "
        "AND NOT EXISTS (SELECT 1 FROM payloads WHERE seq = r.seq)"
    )
    erased = dict(rows)
    marks = batch.core.journal.marks
    lines = {marks.of_task(task.key): task for task in batch.left} if marks.exist() else {}
    gone = {lines[str(mark)].line for mark in marks.counts(lines)}
    for task in batch.left:
        if task.mark in erased or task.line in gone:
            run_id = erased.get(task.mark) if task.mark else None
            batch.outcomes[task.line] = Outcome(task.line, task.id, "erased", run_id, earlier=True)


def _skip_those_in_shards(batch: Batch) -> None:
    """In formats 1 and 2, a cluster's runs lay in other files, and this one has their receipts."""
    journal, fingerprint = batch.core.journal, batch.core.host.redactor.fingerprint
    receipts = [
        r for r in journal.of_kind(ReceiptEntry) if not journal.with_id(r.facts.run, RunEntry)
    ]
    tasks = {k: t for t in batch.tasks for k in (t.key, fingerprint(t.key))} if receipts else {}
    for receipt in receipts:
        facts, body = receipt.facts, receipt.body
        if body and (task := tasks.get(body.fingerprint or body.digest or "")):
            batch.budget.spent += facts.spend
            if receipt.status == "completed":
                done = Outcome(task.line, task.id, "completed", facts.run, earlier=True)
                batch.outcomes.setdefault(task.line, replace(done, cost_usd=facts.cost_usd))


def run_here(batch: Batch, common: Common, jobs: int) -> None:
    """Ctrl-C, or a fault that would hit every task, pauses the runs that are under way."""
    supervisor = Supervisor(budget=batch.budget)

    def work(task: Task) -> None:
        if supervisor.cancel.is_set() or batch.budget.was_met:
            return
        try:
            run = attempt(batch.core, task, common, batch.unfinished.get(task.key), supervisor)
        except BaseException:
            supervisor.cancel.set()
            raise
        batch.report(run if isinstance(run, Outcome) else outcome_of(task, run))

    with on_threads([partial(work, task) for task in batch.left], jobs) as futures:
        try:
            for future in futures:
                future.result()
        finally:
            supervisor.cancel.set()


def attempt(
    core: Core,
    task: Task,
    common: Common,
    previous: str | None,
    supervisor: Supervisor | None = None,
) -> RunResult | Outcome:
    """A run that was paused, killed or failed goes on, so its steps are not paid for again."""
    core = core if task.user is None else core.for_user(task.user)
    record = load_record(core.journal, previous) if previous else None
    if record and record.first_removed() and _has_had_effects(core.journal, record):
        why = "Its run has had effects, and lost the steps that say which. Give the line a new id."
        return Outcome(task.line, task.id, "failed", previous, error=why)
    try:
        if record and not record.first_removed():
            agent = common.agent if task.agent is None else None
            return resume_run(
                core, record.id, agent, cast(ResumeOptions, common.options), supervisor
            )
        session = Session(core, common.options, common.agent, supervisor)
        with writing(session):
            loaded = session.load(choose_agent(core.host, task.agent or common.agent, task.text))
            start = Start(task.text, correlation_id=task.id, digest=task.key)
            recalls, facts = memory_of(
                core, common.memory, RunFacts("standard", batch=task.mark or "")
            )
            return begin(session, loaded, start, facts, Choices("standard", recalls, common.scope))
    except ConfigError:
        raise
    except UsageError as error:
        status = "paused" if previous else "invalid"
        return Outcome(task.line, task.id, status, previous, error=str(error))


def _has_had_effects(journal: Journal, record: RunRecord) -> bool:
    """Or may have had: it, its children, or the runs that it goes on from."""
    attempts = {record.id, *(str(step.run_id) for step in record.steps)}
    return any(
        journal.of_run(id, IntentEntry, ValueEntry)
        for run in attempts
        for id in family_of(journal, run)
    )
