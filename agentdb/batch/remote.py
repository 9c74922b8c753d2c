"""Run a batch or a suite on a cluster."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Spend
from agentdb.batch.cluster import Cluster, Job
from agentdb.batch.local import Batch, Common
from agentdb.batch.tasks import Outcome, Task
from agentdb.batch.worker import TaskResult, do_grading, do_task
from agentdb.custody.parcel import pack
from agentdb.errors import AgentDBError, RunLockedError
from agentdb.evals.evaluation import Trials
from agentdb.evals.grading import Grade
from agentdb.evals.suite import Suite
from agentdb.host.listener import Listener
from agentdb.host.settings import Ceilings
from agentdb.journal import Entry
from agentdb.journal.kinds.runs import OutcomeEntry, RunEntry
from agentdb.runs.locks import run_lock
from agentdb.runs.record import family_of
from agentdb.runs.result import spent_by

_KILLED = "Every worker that took this task died."
_MOST_DEATHS = 3
_GROWTH = 4


class _Waiting(NamedTuple):
    task: Task
    share: float  # of the budget that is left: what it gets next
    outcome: Outcome  # if it gets nothing


class RemoteBatch:
    """Workers share no memory, so each run leases a part of the budget, and more if it needs it."""

    def __init__(self, batch: Batch, common: Common, cluster: Cluster) -> None:
        self._batch = batch
        self._journal = batch.core.journal
        self._common = common
        self._cluster = cluster
        self._fresh = batch.left[::-1]
        self._waiting: list[_Waiting] = []
        self._leases: dict[str, Spend] = {}  # by the task's key, like the next three
        self._runs = {key: [run_id] for key, run_id in batch.unfinished.items()}
        self._locks: dict[str, ExitStack] = {}  # so that nothing here resumes a run beside a worker
        self._deaths: Counter[str] = Counter()
        cluster.on_arrival = self._note_run

    def run(self, most: int | None) -> None:
        try:
            self._cluster.run(self._next_job, most)
        finally:
            while self._locks:
                self._locks.popitem()[1].close()
            for waiting in self._waiting:
                self._batch.report(waiting.outcome)

    def _next_job(self) -> Job | None:
        """While a run waits for more, nothing new begins."""
        budget = self._batch.budget
        taken, most = sum(self._leases.values(), budget.spent), budget.ceilings
        free = Spend(
            max(most.usd - taken.usd, 0), most.tokens - taken.tokens, most.turns - taken.turns
        )
        if free.tokens < 1 or free.turns < 1:
            budget.was_met |= not self._leases and bool(self._fresh or self._waiting)
        elif not budget.was_met:
            while self._fresh and not self._waiting:
                share = 1 / (_GROWTH * sum(self._cluster.threads.values()))
                if job := self._job(self._fresh.pop(), free, share):
                    return job
            for waiting in self._waiting:
                if waiting.share < 1 or not self._leases:
                    self._waiting.remove(waiting)
                    return self._job(waiting.task, free, min(waiting.share, 1))
        return None

    def _job(self, task: Task, free: Spend, share: float) -> Job | None:
        """None if its run is being executed here."""
        journal, runs = self._journal, self._runs.setdefault(task.key, [])
        previous, so_far, parcel = runs[-1] if runs else None, Spend(), b""
        locks = ExitStack()
        if previous:
            try:
                locks.enter_context(run_lock(journal.store, previous))
            except RunLockedError as error:
                self._batch.report(
                    Outcome(task.line, task.id, "paused", previous, error=str(error))
                )
                return None
            entries = (
                e for run in runs for id in family_of(journal, run) for e in journal.of_run(id)
            )
            parcel = msgspec.json.encode(pack(self._batch.core.knowledge, entries))
            if not journal.last_of_run(previous, OutcomeEntry):  # else a fork goes on, from nothing
                so_far = spent_by(journal, previous)
        lease = Spend(
            free.usd * share, math.ceil(free.tokens * share), math.ceil(free.turns * share)
        )
        self._leases[task.key], self._locks[task.key] = lease, locks
        ceilings, before = Ceilings(**msgspec.structs.asdict(so_far + lease)), self._spent_on(task)
        return Job(
            do_task,
            (task, self._common, ceilings, previous, parcel),
            partial(self._done, task, before, share),
            partial(self._lost, task, before, share),
        )

    def _note_run(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry) and entry.body and (key := entry.body.digest) in self._locks:
            self._runs[key].append(str(entry.id))
            self._locks[key].enter_context(run_lock(self._journal.store, str(entry.id)))

    def _spent_on(self, task: Task) -> Spend:
        return sum((spent_by(self._journal, run_id) for run_id in self._runs[task.key]), Spend())

    def _end_lease(self, task: Task, before: Spend) -> None:
        del self._leases[task.key]
        self._locks.pop(task.key).close()
        self._batch.budget.spent += self._spent_on(task) - before

    def _done(self, task: Task, before: Spend, share: float, data: Any) -> None:
        self._end_lease(task, before)
        result = msgspec.convert(data, TaskResult)
        if result.needs_more:
            outcome = replace(result.outcome, error="The batch's budget has too little left.")
            self._waiting.append(_Waiting(task, share * _GROWTH, outcome))
            self._batch.budget.was_met |= share == 1
        else:
            self._batch.report(result.outcome)

    def _lost(self, task: Task, before: Spend, share: float) -> None:
        self._end_lease(task, before)
        self._deaths[task.key] += 1
        run_id = next(reversed(self._runs[task.key]), None)
        outcome = Outcome(task.line, task.id, "failed", run_id, error=_KILLED)
        if self._deaths[task.key] >= _MOST_DEATHS:
            self._batch.report(outcome)
        else:
            self._waiting.append(_Waiting(task, share, outcome))
            self._batch.core.host.listener.notice(
                f"A worker died with line {task.line}, which goes on from its last step."
            )


def grade_remotely(
    cluster: Cluster,
    listener: Listener,
    trials: Trials,
    suite: Suite,
    scope: Sequence[str],
) -> list[Grade]:
    grades: dict[int, Grade] = {}
    left, deaths = list(reversed(range(len(suite.tasks)))), Counter[int]()

    def done(number: int, result: Any) -> None:
        grades[number] = msgspec.convert(result, Grade)
        listener.progress("Evaluating", len(grades), len(suite.tasks))

    def lost(number: int) -> None:
        deaths[number] += 1
        if cluster.has_had_effects:
            raise AgentDBError(
                f"A worker died with task {number + 1}. It is not started again, since this "
                "suite's tools have effects."
            )
        if deaths[number] >= _MOST_DEATHS:
            raise AgentDBError(f"Task {number + 1}: {_KILLED}")
        left.append(number)

    def next_job() -> Job | None:
        if not left:
            return None
        one = replace(suite, tasks=(suite.tasks[number := left.pop()],))
        return Job(do_grading, (trials, one, scope), partial(done, number), partial(lost, number))

    cluster.run(next_job)
    return [grades[number] for number in sorted(grades)]
