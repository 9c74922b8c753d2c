"""Hand a file's one connection to one thread at a time, and keep it from crossing a fork."""

import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import apsw

from agentdb.base.compat import at_fork
from agentdb.errors import AgentDBError, UsageError
from agentdb.store.faults import LostLogError, explain
from agentdb.store.opening import OpenFile, open_file


class Connector:
    """`with connector as opened` takes the connection, and puts its errors into plain words."""

    def __init__(self, path: Path, readonly: bool, unnamed: OpenFile | None) -> None:
        """`unnamed` is a database that is open already, and that could not be opened again."""
        self.opened = unnamed  # None until it is needed, and again after a fork
        self.connections = 0  # how many it has opened
        self.refusal: AgentDBError | None = None  # why it can no longer be used
        self.lock = threading.RLock()
        self.transaction: str | None = None  # "read" or "write", while one is open
        self.prepared: Mapping[str, object] = {}  # the functions that its connection has been given
        self._path = path
        self._readonly = readonly
        self._has_file = unnamed is None
        self._depth = 0
        self._holder: int | None = None  # the thread that has the connection
        self._cleanup = ExitStack()
        with _registering:
            _connectors.add(self)

    def __enter__(self) -> OpenFile:
        self.lock.acquire()
        try:
            self._depth += 1
            self._holder = threading.get_ident()
            if self.refusal:
                raise type(self.refusal)(*self.refusal.args)
            return self.opened or self._connect()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if isinstance(error, apsw.Error):
                explained = explain(error, self._path, self._readonly)
                if isinstance(error, LostLogError) and self.opened:
                    self.refusal = explained
                    opened, self.opened = self.opened, None
                    self._cleanup.close()
                    opened.salvage()
                    self._cleanup.callback(opened.close, keep_log=True)  # that log may be another's
                raise explained from error
        finally:
            self._depth -= 1
            if not self._depth:
                self._holder = None
            self.lock.release()

    @property
    def is_held_here(self) -> bool:
        return self._holder == threading.get_ident()

    def close(self) -> None:
        with self.lock:
            self.refusal = UsageError(f"{self._path} has been closed.")
            self._disconnect()

    def before_fork(self) -> None:
        """SQLite forbids a connection to cross a fork. Each side opens a new one on next use."""
        if self._has_file and not self._depth:
            self._disconnect()

    def in_forked_child(self) -> None:
        if self._has_file and self.opened:
            _never_closed.append(self.opened)  # closing it could undo the parent's transaction
            self.opened.guard.abandon()
            self.opened = None
            self.refusal = UsageError(
                f"This process was forked in the middle of a transaction on {self._path}, so it "
                "cannot use that file."
            )

    def _connect(self) -> OpenFile:
        try:
            opened = self.opened = open_file(self._path, readonly=self._readonly)
        except OSError as error:
            raise apsw.CantOpenError(error.strerror) from error
        self.connections += 1
        self.prepared = {}
        closer = weakref.finalize(self, _close_if_idle, self.lock, opened, os.getpid())
        self._cleanup.callback(closer.detach)
        return opened

    def _disconnect(self) -> None:
        opened, self.opened = self.opened, None
        self._cleanup.close()
        if opened:
            opened.close()


def _close_if_idle(lock: threading.RLock, opened: OpenFile, owner: int) -> None:
    """For a file that is dropped, or still open at exit. A daemon thread may be using it."""
    if os.getpid() == owner and lock.acquire(blocking=False):
        opened.close()
        lock.release()


_connectors: weakref.WeakSet[Connector] = weakref.WeakSet()
_registering = threading.RLock()
_held_for_fork: list[threading.RLock] = []
_never_closed: list[OpenFile] = []


def _before_fork() -> None:
    """Wait until no other thread is using any file. One may need two, so hold all or none."""
    while True:
        _registering.acquire()
        _held_for_fork.append(_registering)
        connectors = list(_connectors)
        for connector in connectors:
            if not connector.lock.acquire(timeout=0.05):
                _after_fork()
                break
            _held_for_fork.append(connector.lock)
        else:
            break
    for connector in connectors:
        connector.before_fork()


def _after_fork() -> None:
    locks = _held_for_fork[::-1]
    _held_for_fork.clear()
    for lock in locks:
        lock.release()


def _in_forked_child() -> None:
    for connector in _connectors:
        connector.in_forked_child()
    _after_fork()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)
