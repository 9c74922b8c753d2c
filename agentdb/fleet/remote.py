"""Run a batch or a suite on a cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Spend
from agentdb.errors import AgentDBError
from agentdb.evals.evaluation import Trials
from agentdb.evals.grading import Grade
from agentdb.evals.suite import Suite
from agentdb.fleet.batch import Batch, Setting
from agentdb.fleet.cluster import Cluster, Job
from agentdb.fleet.tasks import Outcome, Task
from agentdb.fleet.worker import Delivery, do_grading, do_task
from agentdb.host.listener import Listener
from agentdb.host.settings import Ceilings

_KILLED = "Every worker that took this task died."
_GROWTH = 4


@dataclass
class _Paused:
    task: Task
    delivery: Delivery
    share: float  # of the budget that is left: what it gets next


class RemoteBatch:
    """Workers share no memory, so each run leases a part of the budget, and more if it needs it."""

    def __init__(self, batch: Batch, setting: Setting, cluster: Cluster) -> None:
        self._batch = batch
        self._setting = setting
        self._cluster = cluster
        self._fresh = batch.left[::-1]
        self._paused: list[_Paused] = []
        self._leases: dict[int, Spend] = {}  # by line
        self._forfeited = Spend()

    def run(self, most: int | None) -> None:
        try:
            self._cluster.run(self._next_job, most)
        finally:
            for paused in self._paused:
                self._file(paused.delivery)

    def _next_job(self, worker: str) -> Job | None:
        """While a run waits for more, nothing new begins."""
        budget, workers = self._batch.budget, self._cluster.threads
        taken = sum(self._leases.values(), budget.spent + self._forfeited)
        most = budget.ceilings
        free = Spend(
            max(most.usd - taken.usd, 0), most.tokens - taken.tokens, most.turns - taken.turns
        )
        if free.tokens < 1 or free.turns < 1:
            budget.was_met |= not self._leases and bool(self._fresh or self._paused)
        elif not (self._paused or budget.was_met) and self._fresh:
            return self._job(
                self._fresh.pop(), Spend(), free, 1 / (_GROWTH * sum(workers.values()))
            )
        elif not budget.was_met:
            for paused in self._paused:
                is_home = paused.delivery.worker == worker
                can_go = is_home or paused.delivery.worker not in workers
                if can_go and (paused.share < 1 or not self._leases):
                    self._paused.remove(paused)
                    so_far = paused.delivery.spend if is_home else Spend()
                    return self._job(paused.task, so_far, free, min(paused.share, 1))
        return None

    def _job(self, task: Task, so_far: Spend, free: Spend, share: float) -> Job:
        lease = Spend(
            free.usd * share, math.ceil(free.tokens * share), math.ceil(free.turns * share)
        )
        self._leases[task.line] = lease
        ceilings = Ceilings(**msgspec.structs.asdict(so_far + lease))
        return Job(
            do_task, (task, self._setting, ceilings), partial(self._done, task, so_far, share)
        )

    def _done(
        self, task: Task, so_far: Spend, share: float, delivery: Delivery | None, died: bool
    ) -> None:
        budget, lease = self._batch.budget, self._leases.pop(task.line)
        if died:  # what it spent is unknown, so all that it might have spent is held back
            self._forfeited += lease
            self._batch.core.host.listener.notice(
                f"A worker died with line {task.line}, which was started again. What the first "
                "try cost is unknown."
            )
        else:
            budget.spent -= so_far
        if delivery is None:
            self._batch.report(Outcome(task.line, task.id, "failed", error=_KILLED))
            return
        budget.spent += delivery.spend
        if delivery.needs_more:
            self._paused.append(_Paused(task, delivery, share * _GROWTH))
            budget.was_met |= share == 1
        else:
            self._file(delivery)

    def _file(self, delivery: Delivery) -> None:
        outcome = msgspec.convert(delivery.result, Outcome)
        error = "The batch's budget has too little left." if delivery.needs_more else outcome.error
        self._batch.report(replace(outcome, error=error, shard=self._cluster.file(delivery)))


def grade_remotely(
    cluster: Cluster,
    listener: Listener,
    trials: Trials,
    suite: Suite,
    scope: Sequence[str],
) -> list[Grade]:
    grades: dict[int, Grade] = {}

    def done(number: int, delivery: Delivery | None, _died: bool) -> None:
        if delivery is None:
            raise AgentDBError(f"Task {number + 1}: {_KILLED}")
        cluster.file(delivery)
        grades[number] = msgspec.convert(delivery.result, Grade)
        listener.progress("Evaluating", len(grades), len(suite.tasks))

    jobs = (
        Job(
            do_grading,
            (trials, replace(suite, tasks=(task,)), scope),
            partial(done, n),
        )
        for n, task in enumerate(suite.tasks)
    )
    cluster.run(lambda _worker: next(jobs, None))
    return [grades[number] for number in sorted(grades)]
