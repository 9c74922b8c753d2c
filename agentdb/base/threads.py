"""Do several things at once."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def on_threads(parts: Sequence[Callable[[], T]], most: int) -> Iterator[list[Future[T]]]:
    """Leaving the block drops the parts that have not begun, and waits for the others.

    A ThreadPoolExecutor would refuse all work once the main thread has ended.
    """
    futures: list[Future[T]] = [Future() for _ in parts]
    waiting, context = deque(zip(parts, futures, strict=True)), contextvars.copy_context()

    def work() -> None:
        with suppress(IndexError):  # none is left
            while True:
                part, future = waiting.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(context.copy().run(part))
                    except BaseException as error:
                        future.set_exception(error)

    threads = [threading.Thread(target=work) for _ in parts[:most]]
    for thread in threads:
        thread.start()
    try:
        yield futures
    finally:
        for future in futures:
            future.cancel()
        for thread in threads:
            thread.join()
