"""Tell whether another write of a thread is sure to follow. After the last, a copy must be whole.

LangGraph never says that a turn is over, and it writes on several threads, in no fixed order. A
checkpoint with a next step proves nothing, as `interrupt_before` stops there. A task's writes do.
"""

import threading
from dataclasses import dataclass
from enum import Enum

_MOST_THREADS = 10_000


class Follows(Enum):
    AT_ONCE = "LangGraph has queued a checkpoint already"
    LATER = "when the step's other tasks have ended"
    PERHAPS_NOT = "the turn may be over"


@dataclass
class _Marks:
    """Each is the id of the latest checkpoint of its sort. Ids sort by time."""

    written: str = ""
    left: str = ""  # a task has ended well after it
    reached: str = ""  # when it was written, no task had
    stopped: str = ""  # a task has failed after it, or was interrupted

    def follows(self, checkpoint: str) -> Follows:
        if checkpoint <= self.stopped or checkpoint < self.reached:
            return Follows.PERHAPS_NOT
        return Follows.AT_ONCE if self.written < self.left else Follows.LATER


class Progress:
    """Ask after the commit. Then, of a late write and the turn's last, one sees the other."""

    def __init__(self) -> None:
        self._threads: dict[str, _Marks] = {}
        self._lock = threading.Lock()

    def note_task(self, thread: str, checkpoint: str, *, has_stopped: bool) -> None:
        with self._lock:
            marks = self._of(thread)
            if has_stopped:
                marks.stopped = max(marks.stopped, checkpoint)
            else:
                marks.left = max(marks.left, checkpoint)

    def after_checkpoint(self, thread: str, checkpoint: str) -> Follows:
        with self._lock:
            marks = self._of(thread)
            marks.written = max(marks.written, checkpoint)
            if marks.left < checkpoint:
                marks.reached = max(marks.reached, checkpoint)
                return Follows.PERHAPS_NOT
            return marks.follows(checkpoint)

    def after_writes(self, thread: str, checkpoint: str) -> Follows:
        with self._lock:
            return self._of(thread).follows(checkpoint)

    def _of(self, thread: str) -> _Marks:
        if len(self._threads) > _MOST_THREADS:
            del self._threads[next(iter(self._threads))]
        return self._threads.setdefault(thread, _Marks())
