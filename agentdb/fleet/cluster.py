"""Hand jobs to a Dask cluster's workers, and file what comes back in shards."""

import hashlib
import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple

import msgspec
from distributed import Client, Future, KilledWorker, wait
from distributed.comm.core import CommClosedError

from agentdb.core import Core
from agentdb.errors import AgentDBError, UsageError
from agentdb.export.copies import note_copies
from agentdb.fleet.shards import Shard
from agentdb.fleet.worker import Delivery, Workplace, do_job
from agentdb.removal.sharing import snapshot

_CONNECT_SECONDS = 10
_LOOK_EVERY_SECONDS = 0.5  # for workers that have come or gone


class Job(NamedTuple):
    function: Callable[..., Delivery]
    arguments: tuple[Any, ...]
    # It gets None if the job killed every worker that took it, and whether the first one died.
    done: Callable[[Delivery | None, bool], None]


class Cluster:
    def __init__(
        self, core: Core, client: Any, plugin: str, folder: Path, cleanup: ExitStack
    ) -> None:
        self._core = core
        self._client = client
        self._plugin = plugin
        self._folder = folder
        self._cleanup = cleanup
        self._shards: dict[str, Shard] = {}
        self.threads: dict[str, int] = {}  # by worker
        with TemporaryDirectory() as private:
            copy = Path(private, "base.db")
            self._base = snapshot(core, copy, None, None)
            workplace = Workplace(copy.read_bytes())
        with warnings.catch_warnings(action="ignore"):  # Dask frowns on large messages
            client.register_plugin(workplace, name=plugin)

    def run(self, next_job: Callable[[str], Job | None], most: int | None = None) -> None:
        """Asks for a job whenever a worker has room, until none is given and none is running."""
        flying: dict[Any, tuple[str, Job]] = {}
        while True:
            self.threads = self._client.nthreads()
            free = Counter(self.threads) - Counter(worker for worker, _ in flying.values())
            for worker in free.elements():
                if len(flying) != most and (job := next_job(worker)):
                    flying[self._submit(worker, job)] = worker, job
            if not self.threads:
                self._core.host.notice_once("The cluster has no worker. Waiting for one.")
                time.sleep(_LOOK_EVERY_SECONDS)
            elif not flying:
                return
            else:
                with suppress(TimeoutError):
                    wait(list(flying), _LOOK_EVERY_SECONDS, "FIRST_COMPLETED")  # type: ignore[no-untyped-call]
            for future in [future for future in flying if future.done()]:
                with suppress(TimeoutError):  # its worker has just died, so it is running again
                    delivery = _fetch(future)
                    worker, job = flying.pop(future)
                    future.release()  # or Dask would run it again if its worker died later
                    job.done(delivery, delivery is None or delivery.worker != worker)

    def file(self, delivery: Delivery) -> str | None:
        """Add the runs to their worker's shard. Returns its path."""
        if not delivery.entries:
            return None
        if delivery.worker not in self._shards:
            shard = self._shards[delivery.worker] = Shard(self._core, self._base, self._folder)
            self._cleanup.enter_context(shard.core)
            note_copies(self._core.journal, [shard.core.store.path])
        self._shards[delivery.worker].add(delivery.entries, delivery.blobs, delivery.run_ids)
        return str(self._shards[delivery.worker].core.store.path)

    def _submit(self, worker: str, job: Job) -> Any:
        placed = {"workers": [worker], "allow_other_workers": True, "pure": False}
        return self._client.submit(do_job, self._plugin, job.function, *job.arguments, **placed)


@contextmanager
def connected(core: Core, address: str, name: str, folder: Path) -> Iterator[Cluster]:
    for logger in ("distributed", "distributed.client"):  # we report their failures
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write shards to {folder}: {error.strerror}.") from error
    core.journal.begin()  # a shard names its base, which needs an id for that
    # The same for the same work, so that a second go replaces what a killed one left on workers.
    plugin = (
        f"agentdb-{hashlib.sha256(repr((core.journal.file_id(), name)).encode()).hexdigest()[:16]}"
    )
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
    with closing(client), client.as_current(), ExitStack() as cleanup:
        try:
            yield Cluster(core, client, plugin, folder, cleanup)
        except (CancelledError, ConnectionError, CommClosedError, TimeoutError) as error:
            raise AgentDBError(
                f"Lost the scheduler at {address}. What has arrived is safe; run this again."
            ) from error
        except ImportError as error:
            raise AgentDBError(f"{error}. Install agentdb wherever Dask runs.") from error
        finally:
            with suppress(Exception):  # the scheduler may be gone
                client.unregister_worker_plugin(plugin)  # type: ignore[no-untyped-call]


def _fetch(future: Future[bytes]) -> Delivery | None:
    try:
        return msgspec.json.decode(future.result(_CONNECT_SECONDS), type=Delivery)
    except KilledWorker:
        return None
