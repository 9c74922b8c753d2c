"""Let one process at a time execute a run. The system frees the locks of a process that dies."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import IO

from agentdb.base.compat import at_fork, fcntl
from agentdb.errors import RunLockedError, StoreError
from agentdb.store import Store

_TRIES = 3  # an onlooker holds a lock for a moment
_FIRST_WAIT, _LONGEST_WAIT = 0.001, 0.04  # in seconds

_in_memory: set[tuple[object, str]] = set()
_held: set[IO[bytes]] = set()
_guard = threading.Lock()


@contextmanager
def run_lock(
    store: Store,
    run_id: str,
    name: str | None = None,
    *,
    wait: Callable[[float], None] | None = None,
) -> Iterator[None]:
    """`wait` sleeps between tries, and may raise. Without it, a lock that is held is refused."""
    for tries in count(1):
        with _try_lock(store, run_id) as is_ours:
            if is_ours:
                yield
                return
        if not wait and tries > _TRIES:
            name = name or f"Run {run_id}"
            raise RunLockedError(f"{name} is being executed right now. Wait for that to end.")
        (wait or time.sleep)(min(_FIRST_WAIT * 2 ** min(tries, 10), _LONGEST_WAIT))


def is_locked(store: Store, run_id: str) -> bool:
    if not (store.in_memory or _path(store, run_id).exists()):
        return False
    with _try_lock(store, run_id) as is_ours:
        return not is_ours


def is_being_executed(store: Store, run_id: str) -> bool:
    """`is_locked` for a mere onlooker: it creates and removes no file."""
    if store.in_memory or not fcntl:
        return is_locked(store, run_id)
    try:
        with _path(store, run_id).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _try_lock(store: Store, name: str) -> AbstractContextManager[bool]:
    if store.in_memory:
        return _try_memory_lock((store.identity, name))
    return (_try_file_lock if fcntl else _try_portable_lock)(_path(store, name))


def _path(store: Store, name: str) -> Path:
    # Hex, because an id comes from the file and must not choose a path.
    return Path(f"{store.identity}-run-{name.encode().hex()[:48]}")


@contextmanager
def _try_memory_lock(key: tuple[object, str]) -> Iterator[bool]:
    with _guard:
        is_ours = key not in _in_memory
        _in_memory.add(key)
    try:
        yield is_ours
    finally:
        if is_ours:
            _in_memory.discard(key)


@contextmanager
def _try_file_lock(path: Path) -> Iterator[bool]:
    while True:
        try:
            file = path.open("ab")
        except OSError as error:
            raise StoreError(f"Cannot create {path}: {error.strerror}.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            if os.fstat(file.fileno()).st_nlink:  # else its last holder has just removed it
                _held.add(file)
                try:
                    yield True
                finally:
                    if file in _held:
                        _held.remove(file)
                        path.unlink(missing_ok=True)
                return
    yield False


@contextmanager
def _try_portable_lock(path: Path) -> Iterator[bool]:
    import filelock

    try:
        held = filelock.FileLock(path, timeout=0).acquire()
    except filelock.Timeout:
        held = None
    except OSError as error:
        raise StoreError(f"Cannot create {path}: {error.strerror}.") from error
    with held or nullcontext():
        yield held is not None


def _leave_to_parent() -> None:
    """A forked child that kept the lock would keep a dead parent's run from being resumed."""
    while _held:
        _held.pop().close()


at_fork(after_in_child=_leave_to_parent)
