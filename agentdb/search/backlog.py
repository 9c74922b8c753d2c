"""Vectors that the file still lacks, made by a thread or on demand and held until they are stored.

The thread never writes. So once a call has returned, the file stays as it is and can be copied.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from agentdb.errors import AgentDBError

if TYPE_CHECKING:
    from agentdb.search.embeddings import Embedder, Floats

_MOST_HELD = 8192  # pieces

# Held while the thread loads or runs a model, whose own locks a child must not inherit.
delaying_forks = threading.Lock()
_exiting = threading.Event()
_unfinished: "weakref.WeakSet[Backlog]" = weakref.WeakSet()


class Piece(NamedTuple):
    item: int
    texts: tuple[str, ...]  # whose vectors stand for it


class Backlog:
    def __init__(self, work: Callable[[], Iterable[object]], at_exit: Callable[[], None]) -> None:
        """The thread can be stopped between any two items of `work`."""
        self._work, self.at_exit = work, at_exit
        self._held: dict[int, tuple[int, Floats]] = {}  # by item: a hash of its texts, and vectors
        self._thread: threading.Thread | None
        self.forget_thread()

    def items(self) -> list[int]:
        return list(self._held)

    def held(self, piece: Piece) -> "Floats | None":
        made_of, matrix = self._held.get(piece.item, (None, None))
        return matrix if made_of == hash(piece.texts) else None

    def drop(self, items: Iterable[int]) -> None:
        for item in items:
            self._held.pop(item, None)

    def vectors(self, embedder: "Embedder", pieces: Sequence[Piece]) -> "list[Floats]":
        """A matrix for each piece. Only those that are not held yet are made."""
        import numpy as np

        if len(self._held) > 2 * _MOST_HELD:  # a read-only handle never stores them
            self._held.clear()
        known = [self.held(piece) for piece in pieces]
        texts = [t for p, m in zip(pieces, known, strict=True) if m is None for t in p.texts]
        each, matrices = iter(embedder.embed_documents(texts) if texts else ()), []
        for piece, matrix in zip(pieces, known, strict=True):
            matrices.append(
                np.vstack([next(each) for _ in piece.texts]) if matrix is None else matrix
            )
            self._held[piece.item] = hash(piece.texts), matrices[-1]
        return matrices

    @property
    def is_full(self) -> bool:
        return len(self._held) >= _MOST_HELD

    def start(self, delay: float) -> None:
        """Have the thread go through the work, after `delay` seconds. Then it ends."""
        with self._lock:
            self._is_wanted = True
            _unfinished.add(self)
            _finish_at_exit()
            if self._thread is None and not _exiting.is_set():
                thread = threading.Thread(
                    target=self._run, args=(delay,), name="agentdb vectors", daemon=True
                )
                with suppress(RuntimeError):  # the interpreter is ending
                    thread.start()
                    self._thread = thread

    def stop(self) -> None:
        if thread := self._thread:
            self._stopping.set()
            thread.join()
        self._stopping.clear()

    def _run(self, delay: float) -> None:
        try:
            while self._goes_on() and not self._stopping.wait(delay):
                self._is_wanted = False
                with suppress(AgentDBError):  # whoever needs the vectors meets it too, and says so
                    for _ in self._work():
                        if self._stopping.is_set():
                            return
        finally:
            with self._lock:
                if self._thread is threading.current_thread():
                    self._thread = None

    def _goes_on(self) -> bool:
        with self._lock:
            if not self._is_wanted:
                self._thread = None
            return self._is_wanted

    def forget_thread(self) -> None:
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = None
        self._is_wanted = False


@cache
def _finish_at_exit() -> None:
    """Registered after a file has been opened, so it comes before the files are closed."""
    atexit.register(_finish_all)


def _finish_all() -> None:
    """A thread that is inside the model when the interpreter ends would abort the process."""
    _exiting.set()
    for backlog in list(_unfinished):
        backlog.stop()
        with suppress(AgentDBError, RuntimeError):
            backlog.at_exit()


def _in_a_child() -> None:
    delaying_forks.release()
    for backlog in _unfinished:
        backlog.forget_thread()
    _unfinished.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=delaying_forks.acquire,
        after_in_parent=delaying_forks.release,
        after_in_child=_in_a_child,
    )
