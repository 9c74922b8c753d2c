"""Let the synchronous core call a user's async function."""

import inspect
from typing import Any


def resolved(value: Any) -> Any:
    """`value`, or its result if it is a coroutine."""
    if not inspect.iscoroutine(value):
        return value
    import asyncio
    import contextvars
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a thread can run only one loop, and in a notebook this one already does
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, asyncio.run, value).result()
    return asyncio.run(value)
