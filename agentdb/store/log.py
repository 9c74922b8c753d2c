"""Sync a connection's write-ahead log, while other threads go on using that connection."""

import ctypes
import itertools
import sys
import threading
from contextlib import suppress

import apsw

from agentdb.store.guard import Guard

# SQLite has no call for it but the method of its file: https://sqlite.org/c3ref/io_methods.html
_SYNC_METHOD = 5
_Sync = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
# On macOS, only a full one gets past the drive's own cache.
_HOW = apsw.SQLITE_SYNC_FULL if sys.platform == "darwin" else apsw.SQLITE_SYNC_NORMAL


class Log:
    """Threads that ask while a sync is under way share the next one."""

    def __init__(self, connection: apsw.Connection, guard: Guard) -> None:
        """The connection must have read the file, which opens its log."""
        self.commits = 0  # of this connection
        self._guard = guard
        self._file = ctypes.c_void_p()
        connection.file_control(
            "main", apsw.SQLITE_FCNTL_JOURNAL_POINTER, ctypes.addressof(self._file)
        )
        methods = ctypes.cast(self._file, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
        self._sync = _Sync(methods[_SYNC_METHOD])
        self._changed = threading.Condition()
        self._tickets = itertools.count(1)
        self._served = 0  # all tickets up to this one
        self._is_syncing = False
        self._is_closed = self._has_failed = False
        self._synced_at = self.mark

    @property
    def mark(self) -> tuple[int, int]:
        """It changes with each commit, also of another process, whose run our caller may get."""
        with suppress(apsw.Error):  # its files are closed
            return self.commits, self._guard.log_state().commits
        return self.commits, 0

    def note_synced(self, mark: tuple[int, int]) -> None:
        self._synced_at = mark

    def sync(self) -> bool:
        """Whether it succeeded."""
        if self.mark == self._synced_at:
            return not self._has_failed
        with self._changed:
            ticket = next(self._tickets)
            self._changed.wait_for(lambda: self._served > ticket or not self._is_syncing)
            if self._served > ticket or self._is_closed:
                return not self._has_failed
            self._is_syncing, upto = True, next(self._tickets)
        code, mark = None, self.mark
        try:
            code = self._sync(self._file, _HOW)
        finally:
            with self._changed:
                self._is_syncing, self._has_failed = False, self._has_failed or bool(code)
                if code is not None:
                    self._served, self._synced_at = upto, mark
                self._changed.notify_all()
        return not self._has_failed

    def close(self) -> None:
        """Before its connection does."""
        self.sync()
        with self._changed:
            self._changed.wait_for(lambda: not self._is_syncing)
            self._is_closed = True
