"""Hand jobs to a Dask cluster's workers, and merge their runs into the file as the steps arrive."""

import hashlib
import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec
from distributed import Client, Event, KilledWorker, Queue
from distributed.comm.core import CommClosedError
from msgspec.structs import replace

from agentdb.base.records import Spend, new_id
from agentdb.batch.local import Batch, Common
from agentdb.batch.tasks import Outcome, Task
from agentdb.batch.worker import TaskResult, WorkerReport, Workplace, do_grading, do_job, do_task
from agentdb.core import Core
from agentdb.custody.erasure import finish
from agentdb.custody.parcel import pack
from agentdb.custody.sharing import snapshot
from agentdb.custody.unpacking import unpack
from agentdb.errors import AgentDBError, RunLockedError, UsageError
from agentdb.evals.evaluation import Trials
from agentdb.evals.grading import Grade
from agentdb.evals.suite import Suite
from agentdb.host.listener import Listener
from agentdb.host.settings import Ceilings
from agentdb.journal import Entry
from agentdb.journal.kinds.runs import IntentEntry, RunEntry
from agentdb.runs.locks import run_lock
from agentdb.runs.record import family_of
from agentdb.runs.result import spent_by, spent_on

_CONNECT_SECONDS = 10
_LOOK_EVERY_SECONDS = 0.5  # for workers that have come or gone
_KILLED = "Every worker that took this task died."
_MOST_DEATHS = 3
_GROWTH = 4


class Job(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    done: Callable[[Any], None]  # it gets the function's result, as JSON data
    lost: Callable[[], None]  # its worker has died. What it had committed is in the file


class Cluster:
    def __init__(self, core: Core, client: Any, plugin: str) -> None:
        self._core = core
        self._client = client
        self._plugin = plugin
        self._queue: Any = Queue(f"{plugin}-{new_id()}", client)  # type: ignore[no-untyped-call]
        self._flying: dict[str, tuple[str, Job, Any]] = {}  # by name: its worker, and its future
        self._names: list[str] = []
        self.threads: dict[str, int] = {}  # by worker
        self.on_arrival: Callable[[Entry], None] = lambda _: None
        self.has_had_effects = False
        with TemporaryDirectory() as private:
            snapshot(core, copy := Path(private, "base.db"), None, None)
            workplace = Workplace(copy.read_bytes(), core.host.key(), self._queue.name)
        with warnings.catch_warnings(action="ignore"):  # Dask frowns on large messages
            client.register_plugin(workplace, name=plugin)

    def run(self, next_job: Callable[[], Job | None], most: int | None = None) -> None:
        """Asks for a job whenever a worker has room, until none is given and none is running."""
        flying = self._flying
        while True:
            self.threads = self._client.nthreads()
            free = Counter(self.threads) - Counter(worker for worker, *_ in flying.values())
            for worker in free.elements():
                if len(flying) != most and (job := next_job()):
                    self._submit(worker, job)
            if not self.threads:
                self._core.host.notice_once("The cluster has no worker. Waiting for one.")
            elif not flying:
                return
            # Noted first: whatever these have sent is in the queue by now.
            over = [name for name, (_, _, future) in flying.items() if future.done()]
            self._receive(wait=not over)
            for name in filter(flying.__contains__, over):
                _, job, future = flying.pop(name)
                if (error := future.exception()) and not isinstance(error, KilledWorker):
                    raise error
                job.lost()

    def close(self) -> None:
        """Stop the workers, and keep what they have sent."""
        with suppress(Exception):  # the scheduler may be gone
            self._client.unregister_worker_plugin(self._plugin)
            self._flying.clear()
            self._receive(wait=False)
            for name in self._names:
                Event(name, self._client).clear()  # type: ignore[no-untyped-call]

    def _submit(self, worker: str, job: Job) -> None:
        placed = {"workers": [worker], "allow_other_workers": True, "pure": False}
        self._names.append(name := f"{self._plugin}-{new_id()}")
        arguments = (self._plugin, name, job.function, *job.arguments)
        self._flying[name] = worker, job, self._client.submit(do_job, *arguments, **placed)

    def _receive(self, *, wait: bool) -> None:
        messages = self._queue.get(batch=True)
        if wait and not messages:
            with suppress(TimeoutError):
                messages = [self._queue.get(timeout=_LOOK_EVERY_SECONDS)]
        reports = [msgspec.json.decode(message, type=WorkerReport) for message in messages]
        knowledge = self._core.knowledge
        with self._core.store.call(), self._core.store.transaction():
            filed = [
                (report, unpack(knowledge, report.parcel, as_current=True))
                for report in reports
                if report.parcel
            ]
        for report, unpacked in filed:
            for entry in unpacked.written:
                self.has_had_effects |= isinstance(entry, IntentEntry)
                self.on_arrival(entry)
            # A worker that was taken for dead must not act beside the one that took over its run.
            if report.receipt and not unpacked.diverged and self._flying:
                Event(report.receipt, self._client).set()  # type: ignore[no-untyped-call]
        if any(unpacked.kept_out for _, unpacked in filed):
            finish(self._core)
        for report in reports:
            if flight := self._flying.pop(report.job or "", None):
                flight[1].done(report.result)


@contextmanager
def connected(core: Core, address: str, name: str) -> Iterator[Cluster]:
    for logger in ("distributed", "distributed.client"):  # we report their failures
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    core.journal.begin()  # the workers' copies must have its id
    # The same for the same work, so that a second go replaces what a killed one left on workers.
    plugin = (
        f"agentdb-{hashlib.sha256(repr((core.journal.file_id(), name)).encode()).hexdigest()[:16]}"
    )
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
    with closing(client), client.as_current(), core.writing(embed=True):
        try:
            with closing(Cluster(core, client, plugin)) as cluster:
                yield cluster
        except (CancelledError, ConnectionError, CommClosedError, TimeoutError) as error:
            raise AgentDBError(
                f"Lost the scheduler at {address}. What has arrived is safe; run this again."
            ) from error
        except ImportError as error:
            raise AgentDBError(f"{error}. Install agentdb wherever Dask runs.") from error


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
            so_far = spent_on(journal, previous)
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
