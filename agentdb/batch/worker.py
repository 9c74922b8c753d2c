"""What runs on a Dask worker. API keys, grants, agents and config come from its own folder."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from distributed import Event, Queue, Worker, WorkerPlugin, get_client, get_worker
from msgspec.structs import asdict

from agentdb.base.records import new_id
from agentdb.batch.local import Common, attempt
from agentdb.batch.tasks import Outcome, Task, outcome_of
from agentdb.core import Core
from agentdb.custody.parcel import Parcel, pack
from agentdb.custody.unpacking import unpack
from agentdb.database import AgentDB, core_of
from agentdb.errors import StoreError
from agentdb.evals.evaluation import Trials, grade_here
from agentdb.evals.grading import Grade
from agentdb.evals.suite import Suite
from agentdb.host.options import RunOptions
from agentdb.host.settings import Ceilings
from agentdb.journal.kinds.runs import IntentEntry, PauseEntry

_ANSWER_SECONDS = 60  # for the caller to say that it has an intent


class WorkerReport(msgspec.Struct):
    """From a worker to the caller: new entries, or the result of a job."""

    worker: str
    parcel: Parcel | None = None
    receipt: str | None = None  # the event that the worker waits for, until the parcel is filed
    job: str | None = None
    result: Any = None


class TaskResult(msgspec.Struct):
    outcome: Outcome
    needs_more: bool = False  # it paused at the end of its share of the batch's budget


class Workplace(WorkerPlugin):
    """A private copy of the caller's file. Dask hands it to each worker, also to a later one."""

    def __init__(self, snapshot: bytes, key: bytes, queue: str) -> None:
        self._key = key
        self._snapshot = snapshot
        self._queue_name = queue

    def setup(self, worker: Worker) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=worker.local_directory))
        (self._folder / "agent.db").write_bytes(self._snapshot)
        self._snapshot = b""
        self._address = worker.address
        self._db: AgentDB | None = None
        self._lock = threading.RLock()
        self._is_cut_off = False

    def teardown(self, worker: Worker) -> None:
        self._is_cut_off = True
        if self._db:
            self._db.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def core(self) -> Core:
        with self._lock:
            if self._db is None:
                self._client = get_client()
                self._queue = Queue(self._queue_name, self._client)  # type: ignore[no-untyped-call]
                self._db = AgentDB(self._folder / "agent.db")
                core_of(self._db).host.given_key = self._key
                self._knowledge = core_of(self._db).knowledge
                self._sent = self._knowledge.journal.length()
                self._knowledge.journal.store.after_commit = self._send_new_entries
            return core_of(self._db)

    def with_grants(self, options: RunOptions) -> RunOptions:
        granted = self.core.host.variable("AGENTDB_GRANTS") or ""
        return options | {"grants": granted.replace(",", " ").split()}

    def send(self, **fields: Any) -> None:
        self._queue.put(msgspec.json.encode(WorkerReport(self._address, **fields)))  # type: ignore[no-untyped-call]

    def _send_new_entries(self) -> None:
        """An effect starts only once its intent is in the caller's file, as on one machine."""
        journal = self._knowledge.journal
        with self._lock:
            if self._is_cut_off:
                raise StoreError("The batch's file can no longer be reached from this worker.")
            with journal.store.transaction(write=False):
                entries = journal.fetch(range(self._sent + 1, journal.length() + 1))
                if not entries:
                    return
                parcel = pack(self._knowledge, entries)
            intends = any(isinstance(entry, IntentEntry) for entry in entries)
            self._is_cut_off = True  # unless all goes well
            self.send(parcel=parcel, receipt=(receipt := new_id() if intends else None))
            if receipt:
                filed = Event(receipt, self._client)  # type: ignore[no-untyped-call]
                if not filed.wait(_ANSWER_SECONDS):  # type: ignore[no-untyped-call]
                    raise StoreError("The batch's file did not take a step, so no tool was run.")
                filed.clear()  # type: ignore[no-untyped-call]
            self._sent, self._is_cut_off = entries[-1].seq, False


def do_job(plugin: str, name: str, job: Callable[..., Any], *arguments: Any) -> None:
    """Dask would start a job again if its worker died. Only the caller knows how far it had got."""
    place, begun = get_worker().plugins[plugin], Event(name, get_client())  # type: ignore[no-untyped-call]
    assert isinstance(place, Workplace)
    if not begun.is_set():  # type: ignore[no-untyped-call]
        begun.set()  # type: ignore[no-untyped-call]
        place.send(job=name, result=job(place, *arguments))


def do_task(
    place: Workplace,
    task: Task,
    common: Common,
    lease: Ceilings,
    previous: str | None,
    so_far: bytes,
) -> TaskResult:
    """`so_far` is a parcel with what the caller has of the run `previous`, which is to go on."""
    own = asdict(place.core.host.config.budget.ceilings)
    lower: Any = {
        f"budget_{name}": most for name, most in asdict(lease).items() if most < own[name]
    }
    common = common._replace(options=place.with_grants(common.options) | lower)
    if previous:
        unpack(place.core.knowledge, msgspec.json.decode(so_far, type=Parcel), as_current=True)
    run = attempt(place.core, task, common, previous)
    if isinstance(run, Outcome):
        return TaskResult(run)
    pause = place.core.journal.last_of_run(run.id, PauseEntry) if run.status == "paused" else None
    needs_more = pause is not None and f"budget_{pause.facts.ceiling}" in lower
    return TaskResult(outcome_of(task, run), needs_more)


def do_grading(place: Workplace, trials: Trials, suite: Suite, scope: Sequence[str]) -> Grade:
    """`suite` holds only the task to grade."""
    trials = trials._replace(options=place.with_grants(trials.options))
    (grade,) = grade_here(place.core, trials, suite, scope)
    return grade
