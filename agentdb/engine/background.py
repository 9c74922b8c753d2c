"""Execute a run on a thread of its own, for a caller that awaits it or reads its events."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from agentdb.agents.definition import Agent
from agentdb.base.cancel import Cancel, Cancelled
from agentdb.core import Core
from agentdb.engine.events import Position
from agentdb.engine.recovery import follow_run
from agentdb.engine.runner import resume_run, start_run
from agentdb.engine.session import ResumeOptions, StreamOptions, Supervisor
from agentdb.engine.shutdown import Execution
from agentdb.errors import UsageError
from agentdb.runs.result import RunResult, StreamEvent

Work = Callable[[Supervisor], RunResult]
# An event, with a flag to set once its reader asks for more; or the error that ended the work.
_Item = tuple[StreamEvent, threading.Event | None] | BaseException

# How long a caller that cancels waits for the pause. A tool may take longer, and is left to end.
_GRACE_SECONDS = 2
T = TypeVar("T")


class _Background:
    def __init__(
        self,
        core: Core,
        work: Callable[[Supervisor], Any],
        deliver: Callable[[_Item], object],
        *,
        streams: bool,
        loop: asyncio.AbstractEventLoop | None = None,
        is_detached: bool = False,
    ) -> None:
        self.execution = Execution(core, Cancel())
        self._deliver = deliver
        self._is_detached = is_detached
        self._last_id = Position().id
        supervisor = Supervisor(self.execution.cancel, loop, self._emit if streams else None)
        run = partial(contextvars.copy_context().run, self._execute, work, supervisor)
        self.execution.begin()
        threading.Thread(target=run, name="agentdb run", daemon=True).start()

    def let_go(self) -> bool:
        """Its reader has gone. Returns whether that stops it."""
        if self._is_detached:
            self._deliver = lambda _: None
        else:
            self.execution.cancel.set()
        return not self._is_detached

    def _execute(self, work: Callable[[Supervisor], Any], supervisor: Supervisor) -> None:
        self.execution.thread = threading.get_ident()
        try:
            result = work(supervisor)
            end = StreamEvent("end", getattr(result, "id", ""), run=result, id=self._last_id)
            self._send((end, None))
        except Cancelled:
            self._send(UsageError("The file was closed while the run was being followed."))
        except BaseException as error:
            if self._is_detached:
                self.execution.core.host.listener.notice(f"A detached run has stopped: {error}")
            self._send(error)
        finally:
            self.execution.end()

    def _emit(self, event: StreamEvent) -> None:
        """Around a tool the run waits for its reader, who can then stop it exactly there."""
        self._last_id, cancel = event.id, self.execution.cancel
        if self._is_detached or not event.type.startswith("tool"):
            self._send((event, None))
            return
        was_read = threading.Event()
        with suppress(Cancelled), cancel.waking(was_read.set):
            self._send((event, was_read))
            if not cancel.is_set():
                was_read.wait()

    def _send(self, item: _Item) -> None:
        try:
            self._deliver(item)
        except RuntimeError:  # the caller's loop is closed
            self.let_go()


def work_of(
    core: Core,
    task: str | None,
    resume: str | None,
    follow: str | None,
    after: str | None,
    agent: str | Agent | None,
    options: StreamOptions,
) -> Work:
    if sum(given is not None for given in (task, resume, follow)) != 1:
        raise UsageError("Give either a task, resume= or follow=.")
    if follow is not None:
        if options:
            raise UsageError(f"Following a run executes nothing, so it takes no {min(options)}=.")
        return partial(follow_run, core, follow, agent, after)
    if after is not None:
        raise UsageError("after= is for follow=.")
    if task is not None:
        return partial(start_run, core, task, agent, options)
    return partial(resume_run, core, str(resume), agent, cast(ResumeOptions, options))


def events(core: Core, work: Work, *, detach: bool) -> Generator[StreamEvent, None, None]:
    items: queue.SimpleQueue[_Item] = queue.SimpleQueue()
    running = _Background(core, work, items.put, streams=True, is_detached=detach)
    try:
        while True:
            event, was_read = _opened(items.get())
            yield event
            if event.type == "end":
                return
            if was_read:
                was_read.set()
    finally:
        # A garbage collection may close it on the run's own thread.
        if running.let_go() and running.execution.thread != threading.get_ident():
            running.execution.has_ended.wait(_GRACE_SECONDS)


async def async_events(
    core: Core, work: Callable[[Supervisor], Any], *, streams: bool = True, detach: bool = False
) -> AsyncGenerator[StreamEvent, None]:
    items: asyncio.Queue[_Item] = asyncio.Queue()
    loop, has_ended = asyncio.get_running_loop(), False

    def deliver(item: _Item) -> None:
        loop.call_soon_threadsafe(items.put_nowait, item)

    running = _Background(core, work, deliver, streams=streams, loop=loop, is_detached=detach)
    try:
        while not has_ended:
            has_ended = _is_last(item := await items.get())
            event, was_read = _opened(item)
            yield event
            if was_read:
                was_read.set()
    finally:
        if running.let_go():
            with suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_SECONDS):
                    while not has_ended:
                        has_ended = _is_last(await items.get())


async def awaited(core: Core, work: Callable[[Supervisor], T]) -> T:
    (end,) = [event async for event in async_events(core, work, streams=False)]
    return cast(T, end.run)


def _is_last(item: _Item) -> bool:
    return isinstance(item, BaseException) or item[0].type == "end"


def _opened(item: _Item) -> tuple[StreamEvent, threading.Event | None]:
    if isinstance(item, BaseException):
        raise item
    return item
