"""Execute a run on a thread of its own, for a caller that awaits it or reads its events."""

import asyncio
import atexit
import contextvars
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import cast

from agentdb.agents.definition import Agent
from agentdb.base.cancel import Cancel, Cancelled
from agentdb.core import Core
from agentdb.engine.runner import resume_run, start_run
from agentdb.engine.session import ResumeOptions, StreamOptions, Supervisor
from agentdb.errors import UsageError
from agentdb.runs.result import RunResult, StreamEvent

Work = Callable[[Supervisor], RunResult]
# An event, with a flag to set once its reader asks for more; or the error that ended the work.
_Item = tuple[StreamEvent, threading.Event | None] | BaseException

# How long a caller that cancels waits for the pause. A tool may take longer, and is left to end.
_GRACE_SECONDS = 2
_EXIT_SECONDS = 10

_executing: dict["_Execution", Core] = {}


class _Execution:
    def __init__(
        self,
        core: Core,
        work: Work,
        deliver: Callable[[_Item], object],
        *,
        streams: bool,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.cancel = Cancel()
        self._deliver = deliver
        self._streams = streams
        self._text: list[str] = []  # of the latest reply
        supervisor = Supervisor(self.cancel, loop, self._emit if streams else None)
        run = partial(contextvars.copy_context().run, self._execute, work, supervisor)
        self.thread = threading.Thread(target=run, name="agentdb run", daemon=True)
        _executing[self] = core
        self.thread.start()

    def _execute(self, work: Work, supervisor: Supervisor) -> None:
        try:
            result = work(supervisor)
            # A handler's answer, or one that was recorded earlier, has not been streamed.
            if self._streams and result.answer and not self._text:
                self._send((StreamEvent("text", result.id, result.answer), None))
            self._send((StreamEvent("end", result.id, run=result), None))
        except BaseException as error:
            self._send(error)
        finally:
            del _executing[self]

    def _emit(self, event: StreamEvent) -> None:
        """Around a tool the run waits for its reader, who can then stop it exactly there."""
        if event.type == "text":
            self._text.append(event.text)
        elif event.type != "reasoning":
            self._text.clear()
        if not event.type.startswith("tool"):
            self._send((event, None))
            return
        was_read = threading.Event()
        with suppress(Cancelled), self.cancel.waking(was_read.set):
            self._send((event, was_read))
            if not self.cancel.is_set():
                was_read.wait()

    def _send(self, item: _Item) -> None:
        try:
            self._deliver(item)
        except RuntimeError:  # the caller's loop is closed
            self.cancel.set()


def work_of(
    core: Core, task: str | None, run: str | None, agent: str | Agent | None, options: StreamOptions
) -> Work:
    if task is not None and run is None:
        return partial(start_run, core, task, agent, options)
    if task is None and run is not None:
        return partial(resume_run, core, run, agent, cast(ResumeOptions, options))
    raise UsageError("Give either a task or resume=, the run to go on with.")


def events(core: Core, work: Work) -> Generator[StreamEvent, None, None]:
    items: queue.SimpleQueue[_Item] = queue.SimpleQueue()
    execution = _Execution(core, work, items.put, streams=True)
    try:
        while True:
            event, was_read = _opened(items.get())
            yield event
            if event.type == "end":
                return
            if was_read:
                was_read.set()
    finally:
        execution.cancel.set()
        if execution.thread is not threading.current_thread():  # as in a garbage collection
            execution.thread.join(_GRACE_SECONDS)


async def async_events(
    core: Core, work: Work, *, streams: bool = True
) -> AsyncGenerator[StreamEvent, None]:
    items: asyncio.Queue[_Item] = asyncio.Queue()
    loop, has_ended = asyncio.get_running_loop(), False

    def deliver(item: _Item) -> None:
        loop.call_soon_threadsafe(items.put_nowait, item)

    execution = _Execution(core, work, deliver, streams=streams, loop=loop)
    try:
        while not has_ended:
            has_ended = _is_last(item := await items.get())
            event, was_read = _opened(item)
            yield event
            if was_read:
                was_read.set()
    finally:
        execution.cancel.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while not has_ended:
                    has_ended = _is_last(await items.get())


async def awaited(core: Core, work: Work) -> RunResult:
    (end,) = [event async for event in async_events(core, work, streams=False)]
    return end.run


def pause_all(core: Core | None = None, seconds: float = _GRACE_SECONDS) -> None:
    """Before a file is closed or, without `core`, before the process ends."""
    executions = [each for each, its in list(_executing.items()) if core in (None, its.shared)]
    for execution in executions:
        execution.cancel.set()
    deadline = time.monotonic() + seconds
    for execution in executions:
        with suppress(RuntimeError):  # it has not started yet, or is this thread
            execution.thread.join(max(deadline - time.monotonic(), 0))


def _is_last(item: _Item) -> bool:
    return isinstance(item, BaseException) or item[0].type == "end"


def _opened(item: _Item) -> tuple[StreamEvent, threading.Event | None]:
    if isinstance(item, BaseException):
        raise item
    return item


atexit.register(pause_all, seconds=_EXIT_SECONDS)
