"""Attributes that are made on first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class lazy(Generic[T]):
    """Like `functools.cached_property`, but without its lock.

    In Python 3.11 all instances share that lock, so it stalls threads and can hang a forked child.
    Here two threads may both compute the value, and both get the one that was stored first.
    """

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: object, _owner: type | None = None) -> T:
        return cast(T, vars(instance).setdefault(self._make.__name__, self._make(instance)))
