"""Whose run this thread or task is inside of. There, every handle on the file is that user's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from agentdb.store import Store

_by_file: ContextVar[Mapping[object, str]] = ContextVar("users", default=MappingProxyType({}))


def acting_user(store: Store) -> str | None:
    return _by_file.get().get(store.identity)


@contextmanager
def acting_as(store: Store, user: str | None) -> Iterator[None]:
    outer = _by_file.get()
    _by_file.set(outer if user is None else {**outer, store.identity: user})
    try:
        yield
    finally:
        _by_file.set(outer)  # a fixture's block may end in another context, where `reset` fails
