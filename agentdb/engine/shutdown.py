"""The runs that this process is executing, so that a cancel or a shutdown can stop them."""

import atexit
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from agentdb.base.cancel import Cancel, Cancelled
from agentdb.base.compat import at_fork
from agentdb.core import Core
from agentdb.engine.session import Session
from agentdb.errors import AgentDBError

_WATCH_SECONDS = 0.25


@dataclass(eq=False)
class Execution:
    """Work of this process on a file. Closing the file asks it to stop, and waits for that."""

    core: Core
    cancel: Cancel
    session: Session | None = None
    thread: int | None = None
    has_ended: threading.Event = field(default_factory=threading.Event)

    def begin(self) -> None:
        _executions.add(self)
        if _watching.acquire(blocking=False):
            threading.Thread(target=_watch, name="agentdb cancels", daemon=True).start()

    def end(self) -> None:
        _executions.discard(self)
        self.has_ended.set()


_executions: set[Execution] = set()
_watching = threading.Lock()


def _watch() -> None:
    """Stop the runs that another process has cancelled, whatever they are waiting for."""
    while True:
        time.sleep(_WATCH_SECONDS)
        for each in list(_executions):
            with suppress(Cancelled, AgentDBError):  # its file may have been closed
                if each.session:
                    each.session.check()
        if not _executions:
            _watching.release()
            if not (_executions and _watching.acquire(blocking=False)):
                return


def _in_forked_child() -> None:
    _executions.clear()
    _watching.acquire(blocking=False)
    _watching.release()


at_fork(after_in_child=_in_forked_child)


def stop_executing(run_id: str) -> None:
    for each in list(_executions):
        if each.session and each.session.run_id == run_id:
            each.cancel.set()


def pause_all(core: Core | None = None) -> None:
    """Before a file is closed or, without `core`, before the process ends."""
    executions = [each for each in list(_executions) if core in (None, each.core.shared)]
    for each in executions:
        each.cancel.set()
    started = time.monotonic()
    # Neither this thread's own run nor a tool on this thread's loop can end while it waits.
    stuck = [e for e in executions if e.thread == threading.get_ident() or _needs_this_loop(e)]
    cancels = [e.session.supervisor.cancel for e in stuck if e.session]
    for each in (e for e in executions if e not in stuck and e.cancel not in cancels):
        grace = each.core.host.config.limits.shutdown_seconds
        each.has_ended.wait(max(started + grace - time.monotonic(), 0))
    for each in filter(_needs_this_loop, stuck):
        each.core.host.notice_once(
            "An async tool is running, and cannot end while `close` blocks its loop. Use `aclose`."
        )


def _needs_this_loop(execution: Execution) -> bool:
    return bool(execution.session and execution.session.awaiter.awaits_on_this_loop)


atexit.register(pause_all)
