"""When a commit reaches the disk, and when it reaches the main file.

A commit survives a killed process at once. It survives a power cut after `sync`, which each call
ends with, and which must come before any effect that depends on it.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from agentdb.errors import AgentDBError, StoreError
from agentdb.store.connector import Connector
from agentdb.store.faults import BUSY_SECONDS
from agentdb.store.opening import OpenFile

_BEHIND_SECONDS = 0.3  # how long the main file may lack a commit
_PATIENCE_SECONDS, _PAUSE_SECONDS = 0.05, 0.002  # for a reader that has not been in the way before
_LARGE_LOG_BYTES = 1_000_000


@dataclass
class _Call:
    durability: "Durability"
    outer: "_Call | None"
    is_open: bool = True  # a task that was started inside it keeps its context


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


class Durability:
    def __init__(self, path: Path, connector: Connector, notice: Callable[[str], None]) -> None:
        self._path, self._connector, self._notice = path, connector, notice
        self._calls: dict[int, int] = {}  # those that are running, each with its process
        self._is_behind = False  # the main file lacks a commit of ours
        self._is_blocked = False  # by a reader, when it last tried to catch up
        self._follower_in: int | None = None  # the process whose thread will catch up

    @contextmanager
    def call(self, *, more_follows: bool = False, ends: bool = True) -> Iterator[None]:
        """Its commits share one sync. Unless another is running, a plain copy is then whole.

        more_follows: its caller is known to go on writing, so the main file can wait for that.
        ends: without it nothing is synced, which is left to a call that is sure to follow.
        """
        own = _Call(self, _call.get())
        _call.set(own)
        self._calls[id(own)] = os.getpid()
        try:
            yield
        finally:
            own.is_open = False
            # A fixture's block may end in another context, where `reset` fails.
            _call.set(own.outer)
            del self._calls[id(own)]
            if ends:
                self._end_call(more_follows)

    def committed(self, opened: OpenFile) -> None:
        """Call it while still holding the connection."""
        if opened.log is None:
            return
        opened.log.commits += 1
        self._is_behind = True
        if self._follower_in != os.getpid():
            self._follower_in = os.getpid()
            threading.Thread(target=self._follow, name="agentdb log", daemon=True).start()

    def settle(self) -> None:
        """Call it after letting go of the connection. A commit outside a call is one by itself."""
        call = _call.get()
        while call and not (call.is_open and call.durability is self):
            call = call.outer
        if call is None:
            self._end_call(more_follows=False)

    def sync(self) -> None:
        opened = self._connector.opened
        if opened and opened.log and not opened.log.sync():
            # The system may have dropped those pages, so a later sync would prove nothing.
            self._connector.refusal = refusal = StoreError(
                f"Cannot write {self._path}-wal to its disk. Check the disk, then open it again."
            )
            raise refusal

    def before_closing(self) -> None:
        if self._is_behind and not self._connector.refusal:
            with suppress(AgentDBError):
                self._catch_up()

    def _end_call(self, more_follows: bool) -> None:
        if self._connector.refusal or self._connector.is_held_here:
            return
        is_last = not more_follows and os.getpid() not in list(self._calls.values())
        if is_last and self._is_behind:
            self._catch_up_or_say_why_not()  # if that works, it leaves nothing to sync
        if not self._connector.refusal:
            self.sync()

    def _catch_up_or_say_why_not(self) -> None:
        was_blocked, deadline = self._is_blocked, time.monotonic() + _PATIENCE_SECONDS
        try:
            while not self._catch_up():
                if was_blocked:
                    return
                if time.monotonic() > deadline:
                    self._is_blocked = True
                    self._notice(
                        f"Another program is reading {self._path}, so a plain copy of it would "
                        "lack the latest entries. Use `agentdb snapshot`, or close that program."
                    )
                    return
                time.sleep(_PAUSE_SECONDS)
        except StoreError as error:
            self._notice(f"{error} Until then, a plain copy of it lacks the latest entries.")

    def _catch_up(self) -> bool:
        """Move the log into the main file. It waits for no reader. Returns whether all is there."""
        with self._connector as opened:
            opened.require_own_files()
            mark = opened.log and opened.log.mark
            busy, frames, moved = opened.guard.checkpoint(opened.connection, "PASSIVE")
            if busy or moved < frames:
                return False
            self._is_behind = self._is_blocked = False
            if opened.log and mark:
                opened.log.note_synced(mark)
            if frames * opened.page_size > _LARGE_LOG_BYTES and not self._calls:
                empty_log(opened, 0)
        return True

    def _follow(self) -> None:
        """Keep the main file close behind, while calls are running or a reader is in the way."""
        while True:
            time.sleep(_BEHIND_SECONDS)
            with self._connector.lock:
                is_open = self._connector.opened is not None
                if not (self._is_behind and is_open):
                    self._follower_in = None
                    return
                with suppress(AgentDBError):  # the next call's end says why
                    self._catch_up()


def empty_log(opened: OpenFile, patience_ms: int) -> bool:
    """Writers wait while it waits for a reader."""
    opened.connection.set_busy_timeout(patience_ms)
    try:
        with opened.guard.sole_writer():
            return not opened.guard.checkpoint(opened.connection, "TRUNCATE")[0]
    finally:
        opened.connection.set_busy_timeout(BUSY_SECONDS * 1000)
