"""Do parts of a run at once: its children, or the tool calls of one reply."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from agentdb.base.cancel import Cancel
from agentdb.runs.stops import first_of

T = TypeVar("T")


def side_by_side(parts: Sequence[Callable[[], T]], cancel: Cancel, most: int) -> list[T]:
    """If one raises, the others still end, so that what they have done is recorded."""
    with ThreadPoolExecutor(min(most, len(parts))) as pool:
        try:
            futures = [pool.submit(contextvars.copy_context().run, part) for part in parts]
            stops = [stop for future in futures if (stop := future.exception())]
        except KeyboardInterrupt:  # it reaches only the main thread
            cancel.set()
            raise
    if stops:
        raise first_of(stops)
    return [future.result() for future in futures]
