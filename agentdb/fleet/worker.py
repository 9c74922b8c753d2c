"""What runs on a Dask worker. Keys, grants, agents and config come from the worker's own folder."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from distributed import Worker, WorkerPlugin, get_worker
from msgspec.structs import asdict

from agentdb.api import AgentDB
from agentdb.api.running import Authority
from agentdb.evals.suite import Suite
from agentdb.fleet.batch import Setting, attempt
from agentdb.fleet.shards import extract
from agentdb.fleet.tasks import Outcome, Task, outcome_of
from agentdb.host.settings import Ceilings
from agentdb.journal import Entry
from agentdb.providers.budget import Spend
from agentdb.runs.result import spent_by


class Delivery(msgspec.Struct):
    result: Any
    run_ids: list[str] = []
    entries: list[Entry] = []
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
    def db(self) -> AgentDB:
        with self._opening:
            if self._db is None:
                self._db = AgentDB(self._folder / "agent.db")
                _ = self._db._parts  # built once, before threads share it
            return self._db

    def with_grants(self, authority: Authority) -> Authority:
        granted = self.db._host.variable("AGENTDB_GRANTS") or ""
        return authority | {"grants": granted.replace(",", " ").split()}


def perform(plugin: str, job: Callable[..., Delivery], *arguments: Any) -> bytes:
    worker = get_worker()
    place = worker.plugins[plugin]
    assert isinstance(place, Workplace)
    delivery, journal = job(place, *arguments), place.db._journal
    delivery.worker = worker.address
    delivery.entries = extract(journal, delivery.run_ids)
    delivery.spend = sum((spent_by(journal, id) for id in delivery.run_ids), Spend())
    return msgspec.json.encode(delivery)


def do_task(place: Workplace, task: Task, setting: Setting, lease: Ceilings) -> Delivery:
    own = asdict(place.db._host.config.budget)
    lower: Any = {
        f"budget_{name}": most for name, most in asdict(lease).items() if most < own[name]
    }
    setting = Setting(setting.scope, setting.memory, place.with_grants(setting.authority) | lower)
    run = attempt(place.db, task, setting, place.runs.get(task.key))
    if isinstance(run, Outcome):
        return Delivery(run)
    place.runs[task.key] = run.id
    needs_more = any(flag[2:].replace("-", "_") in lower for flag in run.resume_flags)
    return Delivery(outcome_of(task, run), [run.id], needs_more=needs_more)


def do_grading(
    place: Workplace,
    agent: str,
    suite: Suite,
    scope: Sequence[str],
    judging: Authority,
    authority: Authority,
) -> Delivery:
    """`suite` holds only the task to grade."""
    grade = place.db._grade(
        agent, suite, suite.tasks[0], scope, judging, place.with_grants(authority)
    )
    return Delivery(grade, [grade.run_id, *grade.judge_runs])
