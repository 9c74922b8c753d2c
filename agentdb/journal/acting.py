"""Whose run this thread or task is inside of. There, every handle on the file is that user's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType

from agentdb.redact import Vault
from agentdb.store import Store


@dataclass
class Acting:
    user: str | None = None
    is_anonymous: bool = False  # a run that may be anyone's
    vault: Vault | None = None
    has_ended: bool = False  # a task that was started inside it keeps its context


_NOBODY = Acting()
_by_file: ContextVar[Mapping[object, Acting]] = ContextVar("acting", default=MappingProxyType({}))


def acting_on(store: Store) -> Acting:
    return _by_file.get().get(store.identity, _NOBODY)


def is_in_a_users_run() -> bool:
    return any(acting.user is not None for acting in _by_file.get().values())


@contextmanager
def acting_as(
    store: Store, user: str | None, *, anonymous: bool = False, vault: Vault | None = None
) -> Iterator[None]:
    outer, acting = _by_file.get(), Acting(user, anonymous, vault)
    _by_file.set({**outer, store.identity: acting})
    try:
        yield
    finally:
        acting.has_ended = True
        _by_file.set(outer)  # a fixture's block may end in another context, where `reset` fails
