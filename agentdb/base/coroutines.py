"""Let the synchronous core call users' functions, which may be async or need a time limit."""

import contextvars
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from agentdb.base.cancel import Cancel, Cancelled

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_LOOP_CHECK_SECONDS = 0.5

_shared_loops: dict[int, "AbstractEventLoop"] = {}  # by process, since a fork takes no thread along


class OutOfTime(Exception):
    """Not a TimeoutError, which the user's function may raise itself."""


class _Outcome:
    """What a function returned or raised, for a thread that waits for it."""

    def __init__(self) -> None:
        self.is_settled = threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None

    def settle(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.is_settled.is_set():
            self._value, self._error = value, error
            self.is_settled.set()

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._value


class Awaiter:
    """Awaits on the caller's loop or, if the caller has none, on one that the process shares.

    Either way all calls have the same loop, so they can share a pool or a client.
    """

    def __init__(self, loop: "AbstractEventLoop | None" = None) -> None:
        self._loop = loop
        self._blocked_loop = _running_loop()  # as when an async tool calls `db.run`
        self._awaited: set[_Outcome] = set()

    @property
    def awaits_on_this_loop(self) -> bool:
        """Whether a result can come only if the calling thread lets its loop run."""
        return bool(self._awaited) and self._loop is not None and self._loop is _running_loop()

    def resolve(
        self, value: Any, seconds: float | None = None, cancel: Cancel | None = None
    ) -> Any:
        """`value`, or its result if it can be awaited. Raises OutOfTime or Cancelled."""
        if not inspect.isawaitable(value):
            return value
        import asyncio

        outcome, loop = _Outcome(), self._loop or _shared_loop()
        work = _settle(outcome, value, seconds)
        if loop is self._blocked_loop:
            on_own_loop(work)
            return outcome.result()
        try:
            with (
                cancel.waking(lambda: outcome.settle(error=Cancelled()))
                if cancel
                else nullcontext()
            ):
                if loop.is_closed():
                    raise Cancelled
                task = asyncio.run_coroutine_threadsafe(work, loop)
                try:
                    self._awaited.add(outcome)
                    while not outcome.is_settled.wait(_LOOP_CHECK_SECONDS):
                        if loop.is_closed():
                            raise Cancelled
                finally:
                    self._awaited.discard(outcome)
                    with suppress(RuntimeError):  # the loop is closed
                        task.cancel()
        except Cancelled:
            for unstarted in filter(inspect.iscoroutine, (work, value)):
                if inspect.getcoroutinestate(unstarted) == inspect.CORO_CREATED:
                    unstarted.close()
            raise
        return outcome.result()


def on_own_loop(value: Any) -> Any:
    """For an async handler, which blocks its loop whenever it calls its context."""
    if not inspect.iscoroutine(value):
        return value
    import asyncio

    if _running_loop():  # a thread can run only one loop, and in a notebook this one already does
        return on_a_thread(partial(asyncio.run, value))
    return asyncio.run(value)


def on_a_thread(function: Callable[[], Any], seconds: float | None = None) -> Any:
    """Raises OutOfTime after `seconds`. No thread can be stopped, so the function then goes on."""
    outcome = _Outcome()

    def work() -> None:
        try:
            outcome.settle(function())
        except BaseException as error:
            outcome.settle(error=error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    if not outcome.is_settled.wait(seconds):
        raise OutOfTime
    return outcome.result()


async def _settle(outcome: _Outcome, value: Awaitable[Any], seconds: float | None) -> None:
    """It raises nothing, since a SystemExit would end the caller's loop."""
    import asyncio

    limit, task = asyncio.timeout(seconds), asyncio.current_task()
    try:
        async with limit:
            outcome.settle(await value)
    except asyncio.CancelledError:
        is_ours = task is not None and task.cancelling()  # else something that it awaited was
        outcome.settle(error=Cancelled() if is_ours else RuntimeError("It was cancelled."))
    except BaseException as error:
        outcome.settle(error=OutOfTime() if limit.expired() else error)


def _running_loop() -> "AbstractEventLoop | None":
    with suppress(KeyError, AttributeError, RuntimeError):  # importing asyncio takes 20 ms
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
        return loop
    return None


def _shared_loop() -> "AbstractEventLoop":
    import asyncio

    if (pid := os.getpid()) not in _shared_loops:
        fresh = asyncio.new_event_loop()
        if _shared_loops.setdefault(pid, fresh) is fresh:
            threading.Thread(target=fresh.run_forever, name="agentdb tools", daemon=True).start()
        else:
            fresh.close()
    return _shared_loops[pid]
