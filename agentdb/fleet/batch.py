"""Run many tasks under one budget, and on a second go only those that are left."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from agentdb.api import AgentDB
from agentdb.api.running import Authority
from agentdb.engine.session import Group
from agentdb.errors import ConfigError, UsageError
from agentdb.fleet.shards import receipts
from agentdb.fleet.tasks import Outcome, Task, outcome_of, read_tasks
from agentdb.host.settings import Ceilings
from agentdb.providers.budget import Budget
from agentdb.runs.payloads import Start
from agentdb.runs.result import RunResult, result_of, spent_by

_LOST_STEPS = "run_id = ? AND step IS NOT NULL AND body IS NULL"


@dataclass(frozen=True)
class Setting:
    """What all of a batch's runs have in common."""

    scope: Sequence[str]
    memory: bool
    authority: Authority


@dataclass
class Batch:
    db: AgentDB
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
            why = f": {' '.join(outcome.error.split())[:200]}" if outcome.error else ""
            self.db._host.listener.info(f"[{done}/{len(self.tasks)}] {name} {outcome.status}{why}")

    def results(self) -> list[Outcome]:
        waiting = [Outcome(task.line, task.id, "waiting") for task in self.left]
        return sorted(
            [*self.outcomes.values(), *self.invalid, *waiting], key=lambda outcome: outcome.line
        )


def load_batch(db: AgentDB, path: Path, name: str, total: Ceilings, shards: Path) -> Batch:
    """What is done and what was spent is read from the file's runs and shards' receipts."""
    tasks, invalid = read_tasks(db._host, path, name)
    batch, journal = Batch(db, tasks, invalid, Budget(total)), db._journal
    by_key = {task.key: task for task in tasks}
    for key, run_id, status in db._store.rows(
        "SELECT body ->> 'digest', id, status FROM runs JOIN payloads ON seq = entry "
        "WHERE body ->> 'digest' IS NOT NULL ORDER BY entry"
    ):
        if task := by_key.get(key):
            batch.budget.spent += spent_by(journal, run_id)
            batch.unfinished[key] = run_id
            if status == "completed":
                outcome = outcome_of(task, result_of(journal, run_id), earlier=True)
                batch.outcomes.setdefault(task.line, outcome)
    _skip_erased(batch)
    for receipt in receipts(db, shards):
        if task := by_key.get(receipt.key or ""):
            batch.budget.spent += receipt.spend
            if receipt.status == "completed":
                batch.outcomes.setdefault(task.line, receipt.outcome(task))
    for outcome in invalid:
        db._host.listener.notice(f"Skipping line {outcome.line}. {outcome.error}")
    return batch


def _skip_erased(batch: Batch) -> None:
    """Running such a task again would repeat its effects, and bring the erased text back."""
    rows = batch.db._store.rows(
        "SELECT facts ->> 'batch', id FROM entries AS r WHERE kind = 'run' AND step IS NULL "
        "AND facts ->> 'batch' IS NOT NULL "
        "AND NOT EXISTS (SELECT 1 FROM payloads WHERE seq = r.seq)"
    )
    erased = dict(rows)
    for task in batch.left:
        if task.mark in erased:
            run_id = erased[task.mark]
            batch.outcomes[task.line] = Outcome(task.line, task.id, "erased", run_id, earlier=True)
    if "" in erased and any(task.id is None for task in batch.left):
        batch.db._host.listener.notice(
            "A batch's run was erased. If its line is still here and has no id, it runs again."
        )


def run_here(batch: Batch, setting: Setting, jobs: int) -> None:
    """Ctrl-C, or a fault that would hit every task, pauses the runs that are under way."""
    group = Group(batch.budget)

    def work(task: Task) -> None:
        if group.interrupted.is_set() or batch.budget.was_met:
            return
        try:
            run = attempt(batch.db, task, setting, batch.unfinished.get(task.key), group)
        except BaseException:
            group.interrupted.set()
            raise
        batch.report(run if isinstance(run, Outcome) else outcome_of(task, run))

    with ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(work, batch.left))
        finally:
            group.interrupted.set()


def attempt(
    db: AgentDB, task: Task, setting: Setting, previous: str | None, group: Group | None = None
) -> RunResult | Outcome:
    """A run that was paused, killed or failed goes on, so its steps are not paid for again."""
    try:
        with db._runner(setting.authority, (), group) as runner:
            if previous and not db._journal.select(_LOST_STEPS, previous):
                return runner.resume(previous)
            live = runner.prepare(db._choose_agent(task.agent, task.text, None))
            start = Start(task.text, correlation_id=task.id, digest=task.key)
            return runner.start(
                live,
                start,
                "standard",
                memory=setting.memory,
                scope=setting.scope,
                batch=task.mark or "",
            )
    except ConfigError:
        raise
    except UsageError as error:
        status = "paused" if previous else "invalid"
        return Outcome(task.line, task.id, status, previous, error=str(error))
