"""What differs between POSIX systems and Windows, and between versions of Python."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, cast

fcntl: Any
try:
    import fcntl
except ImportError:
    fcntl = None

# These default to `Any`, so that `RunResult` alone is a type.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Answer = TypeVar("Answer", default=Any)
    Deps = TypeVar("Deps", default=Any)
else:  # `typing` has defaults only from Python 3.13 on
    from typing import TypeVar

    Answer, Deps = TypeVar("Answer"), TypeVar("Deps")

T = TypeVar("T")


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class lazy(Generic[T]):
    """An attribute that is made on first use, like `functools.cached_property` without its lock.

    In Python 3.11 all instances share that lock, so it stalls threads and can hang a forked child.
    Here two threads may both compute the value, and both get the one that was stored first.
    """

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: object, _owner: type | None = None) -> T:
        return cast(T, vars(instance).setdefault(self._make.__name__, self._make(instance)))
