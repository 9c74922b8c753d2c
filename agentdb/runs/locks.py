"""Let one process at a time execute a run. The system frees the lock of one that dies."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from agentdb.errors import RunLockedError, StoreError
from agentdb.store import Store

_in_memory: set[str] = set()
_held: set[IO[bytes]] = set()
_guard = threading.Lock()


@contextmanager
def run_lock(store: Store, run_id: str, name: str | None = None) -> Iterator[None]:
    busy = RunLockedError(
        f"{name or f'Run {run_id}'} is being executed right now. Wait for that to end."
    )
    with _memory_lock(run_id, busy) if store.in_memory else _file_lock(store.path, run_id, busy):
        yield


@contextmanager
def _memory_lock(run_id: str, busy: RunLockedError) -> Iterator[None]:
    with _guard:
        if run_id in _in_memory:
            raise busy
        _in_memory.add(run_id)
    try:
        yield
    finally:
        _in_memory.discard(run_id)


@contextmanager
def _file_lock(database: Path, run_id: str, busy: RunLockedError) -> Iterator[None]:
    # Hex, because the id comes from the file and must not choose a path.
    path = Path(f"{database.resolve()}-run-{run_id.encode().hex()[:48]}")
    while True:
        try:
            file = path.open("ab")
        except OSError as error:
            raise StoreError(f"Cannot create {path}: {error.strerror}.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy from None
            if os.fstat(file.fileno()).st_nlink:  # else its last holder has just removed it
                _held.add(file)
                try:
                    yield
                finally:
                    if file in _held:
                        _held.remove(file)
                        path.unlink(missing_ok=True)
                return


def _leave_to_parent() -> None:
    """A forked child that kept the lock would keep a dead parent's run from being resumed."""
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_leave_to_parent)
