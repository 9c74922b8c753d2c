"""Whether the file verifies, checked in the background and again whenever it has changed."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from agentdb.base.records import Json
from agentdb.database import AgentDB
from agentdb.journal.verify import Verification

_REST = 4  # times as long as a check took, before a file that keeps changing is checked again
_WAIT_SECONDS = 1.0


class Verdict:
    def __init__(self, path: Path, open_file: Callable[[], AgentDB]) -> None:
        self._files = (path, Path(f"{path}-wal"))
        self._open_file = open_file
        self._lock = threading.Lock()
        self._checking: threading.Thread | None = None
        self._latest: tuple[object, Verification | None, float] = (None, None, 0)
        self._not_before = 0.0

    def latest(self) -> Json:
        """It waits a moment for a check that is due, but never for a long one."""
        with self._lock:
            is_due = self._latest[0] != self._stamp() and time.monotonic() >= self._not_before
            if is_due and not (self._checking and self._checking.is_alive()):
                self._checking = threading.Thread(target=self._check, daemon=True)
                self._checking.start()
        if self._checking:
            self._checking.join(_WAIT_SECONDS)
        stamp, verification, at = self._latest
        return {"verification": verification, "is_current": stamp == self._stamp(), "at": at}

    def _stamp(self) -> object:
        stats = (file.stat() for file in self._files if file.exists())
        return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats if s.st_size]

    def _check(self) -> None:
        stamp, at, began = self._stamp(), time.time(), time.monotonic()
        try:
            with self._open_file() as db:
                verification = db.verify()
        except Exception as error:  # whatever keeps a file from being read is the verdict on it
            verification = Verification(False, 0, None, None, str(error).rstrip("."))
        self._latest = (stamp, verification, at)
        self._not_before = time.monotonic() + _REST * (time.monotonic() - began)
