"""Hand jobs to a Dask cluster's workers, and merge their runs into the file as the steps arrive."""

import hashlib
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec
from distributed import Client, Event, KilledWorker, Queue
from distributed.comm.core import CommClosedError

from agentdb.base.records import new_id
from agentdb.batch.worker import Delivery, Workplace, do_job
from agentdb.core import Core
from agentdb.custody.erasure import finish
from agentdb.custody.sharing import snapshot
from agentdb.custody.unpacking import unpack
from agentdb.errors import AgentDBError, UsageError
from agentdb.journal import Entry
from agentdb.journal.kinds.runs import IntentEntry

_CONNECT_SECONDS = 10
_LOOK_EVERY_SECONDS = 0.5  # for workers that have come or gone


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
        deliveries = [msgspec.json.decode(message, type=Delivery) for message in messages]
        knowledge = self._core.knowledge
        with self._core.store.transaction():
            filed = [
                (delivery, unpack(knowledge, delivery.parcel, as_current=True))
                for delivery in deliveries
                if delivery.parcel
            ]
        for delivery, unpacked in filed:
            for entry in unpacked.written:
                self.has_had_effects |= isinstance(entry, IntentEntry)
                self.on_arrival(entry)
            # A worker that was taken for dead must not act beside the one that took over its run.
            if delivery.receipt and not unpacked.diverged and self._flying:
                Event(delivery.receipt, self._client).set()  # type: ignore[no-untyped-call]
        if any(unpacked.kept_out for _, unpacked in filed):
            finish(self._core)
        for delivery in deliveries:
            if flight := self._flying.pop(delivery.job or "", None):
                flight[1].done(delivery.result)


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
