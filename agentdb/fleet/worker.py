"""What runs on a Dask worker. Keys, grants, agents and config come from the worker's own folder."""

import functools
import operator
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from distributed import Worker, WorkerPlugin, get_worker
from msgspec.structs import asdict

from agentdb.base.records import Spend
from agentdb.core import Core
from agentdb.database import AgentDB, core_of
from agentdb.evals.evaluation import Trials, grade_here
from agentdb.evals.suite import Suite
from agentdb.fleet.batch import Setting, attempt
from agentdb.fleet.shards import extract
from agentdb.fleet.tasks import Outcome, Task, outcome_of
from agentdb.host.authority import Authority
from agentdb.host.settings import Ceilings
from agentdb.journal.kinds import KINDS
from agentdb.journal.kinds.runs import PauseEntry
from agentdb.runs.result import spent_by

AnyEntry = functools.reduce(operator.or_, KINDS.values())


class Delivery(msgspec.Struct):
    result: Any
    run_ids: list[str] = []
    entries: list[AnyEntry] = []  # type: ignore[valid-type]
    blobs: dict[str, bytes] = {}  # of the attachments that those name
    spend: Spend = msgspec.field(default_factory=Spend)
    needs_more: bool = False  # it paused at the end of its share of the batch's budget
    worker: str = ""


class Workplace(WorkerPlugin):
    """Dask hands it to each worker once, also to one that joins later."""

    def __init__(self, snapshot: bytes) -> None:
        self._snapshot = snapshot

    def setup(self, worker: Worker) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=worker.local_directory))
        (self._folder / "agent.db").write_bytes(self._snapshot)
        self._snapshot = b""
        self._db: AgentDB | None = None
        self._opening = threading.Lock()
        self.runs: dict[str, str] = {}  # by the task's key

    def teardown(self, worker: Worker) -> None:
        if self._db:
            self._db.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def core(self) -> Core:
        with self._opening:
            if self._db is None:
                self._db = AgentDB(self._folder / "agent.db")
            return core_of(self._db)

    def with_grants(self, authority: Authority) -> Authority:
        granted = self.core.host.variable("AGENTDB_GRANTS") or ""
        return authority | {"grants": granted.replace(",", " ").split()}


def do_job(plugin: str, job: Callable[..., Delivery], *arguments: Any) -> bytes:
    worker = get_worker()
    place = worker.plugins[plugin]
    assert isinstance(place, Workplace)
    delivery, journal = job(place, *arguments), place.core.journal
    delivery.worker = worker.address
    delivery.entries = extract(place.core.knowledge, delivery.run_ids)
    delivery.blobs = journal.attachments.named_by(entry.body for entry in delivery.entries)
    delivery.spend = sum((spent_by(journal, id) for id in delivery.run_ids), Spend())
    return msgspec.json.encode(delivery)


def do_task(place: Workplace, task: Task, setting: Setting, lease: Ceilings) -> Delivery:
    own = asdict(place.core.host.config.budget)
    lower: Any = {
        f"budget_{name}": most for name, most in asdict(lease).items() if most < own[name]
    }
    setting = Setting(setting.scope, setting.memory, place.with_grants(setting.authority) | lower)
    run = attempt(place.core, task, setting, place.runs.get(task.key))
    if isinstance(run, Outcome):
        return Delivery(run)
    place.runs[task.key] = run.id
    pause = place.core.journal.last_of_run(run.id, PauseEntry) if run.status == "paused" else None
    needs_more = pause is not None and f"budget_{pause.facts.ceiling}" in lower
    return Delivery(outcome_of(task, run), [run.id], needs_more=needs_more)


def do_grading(place: Workplace, trials: Trials, suite: Suite, scope: Sequence[str]) -> Delivery:
    """`suite` holds only the task to grade."""
    trials = trials._replace(authority=place.with_grants(trials.authority))
    (grade,) = grade_here(place.core, trials, suite, scope)
    return Delivery(grade, [grade.run_id, *grade.judge_runs])
