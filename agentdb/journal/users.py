"""Users. The chain knows one by a random id alone, so erasing the name leaves nobody to tell."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import cast

from agentdb.errors import UsageError
from agentdb.journal.marks import as_stored
from agentdb.journal.rows import json_list
from agentdb.redact import Redactor, Vault
from agentdb.redact.placeholders import PERSONAL_LABELS
from agentdb.store import Store

SHARED = ""  # in place of a user's id
# Of a shared entry: it was stated for all to know, and is not what a stranger's run has left.
FOR_ALL = (
    "(coalesce(run_id, facts ->> 'during') IS NULL OR (kind = 'memory' AND name NOT IN "
    "('episodic', 'pattern', 'residual')))"
)
NOBODY = "-"  # the id of a user who has written nothing yet
_OPENING = "[REDACTED:"
_ONE_LINE = re.compile("[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]{1,500}")


def accept_user(name: object) -> str:
    """An empty name is refused, since it would pass for no user and share what is written."""
    if not (isinstance(name, str) and name.strip() and _ONE_LINE.fullmatch(name)):
        raise UsageError("A user's name must be one line of text, of 1 to 500 characters.")
    return name


def entries_of_user(kind: str, user: str = ":user") -> str:
    """SQL for the `seq` of a user's entries of a kind, by the index for that."""
    where = f"facts ->> 'user' = {user} AND step IS NULL AND kind = '{kind}'"
    return f"SELECT seq FROM entries WHERE {where}"


class Users:
    """Nothing is cached, since another process may erase a user at any time."""

    def __init__(self, store: Store, redactor: Callable[[], Redactor]) -> None:
        self._store = store
        self._redactor = redactor

    def id_of(self, name: str) -> str:
        ids = self._ids_under(self._redactor().forms_of(name)) or self.ids_of(name)
        return next(iter(ids), NOBODY)

    def ids_of(self, name: str) -> list[str]:
        """Whatever the rules of redaction were when the name was stored."""
        redactor = self._redactor()
        forms = redactor.forms_of(name).union(self._stored_forms("", redactor.credentials(name)))
        if not (ids := self._ids_under(forms)):
            as_stored(self._store, redactor, name)  # or they would be enrolled twice
        return ids

    def _ids_under(self, forms: set[str]) -> list[str]:
        holes = ", ".join("?" * len(forms))
        sql = f"SELECT id FROM user_names WHERE name IN ({holes}) ORDER BY +entry"
        return self._store.column(sql, list(forms))

    def _stored_forms(self, done: str, rest: str) -> Iterator[str]:
        """A rule that is gone may have replaced any parts of `rest`. The index tells which."""
        yield done + rest
        starts = {done + rest[:start] + _OPENING: start for start in range(len(rest))}
        for opening in self._beginning_a_name(starts):
            start, ends = starts[opening], dict[str, int]()
            for end in range(start + 1, len(rest) + 1):
                fingerprint = self._redactor().fingerprint(rest[start:end])
                ends |= {f"{opening}{label}:{fingerprint}]": end for label in PERSONAL_LABELS}
            for found in self._beginning_a_name(ends):
                yield from self._stored_forms(found, rest[ends[found] :])

    def _beginning_a_name(self, texts: Iterable[str]) -> list[str]:
        return self._store.column(
            "SELECT value FROM json_each(?) WHERE value = substr("
            "(SELECT min(name) FROM user_names WHERE name >= value), 1, length(value))",
            (json_list(texts),),
        )

    def name_of(self, id: str) -> str | None:
        return cast(
            str | None, self._store.value("SELECT name FROM user_names WHERE id = ?", (id,))
        )

    def names(self) -> list[str]:
        return self._store.column("SELECT name FROM user_names")

    def exist(self) -> bool:
        return bool(self._store.value("SELECT 1 FROM user_names LIMIT 1"))

    def owner_of(self, seq: int) -> str:
        return owner_of(self._store, seq)

    def entries_of(self, *ids: str) -> list[int]:
        """All that are theirs. A step is found through its run."""
        sql = (
            "SELECT seq FROM entries WHERE facts ->> 'user' = ?1 AND step IS NULL UNION "
            "SELECT step.seq FROM entries AS run JOIN entries AS step ON step.run_id = run.id "
            f"WHERE run.seq IN ({entries_of_user('run', '?1')})"
        )
        return sorted(seq for id in ids for seq in self._store.column(sql, (id,)))


def owner_of(store: Store, seq: int) -> str:
    return str(store.value("SELECT facts ->> 'user' FROM entries WHERE seq = ?", (seq,)) or SHARED)


@dataclass
class Acting:
    """Whose run this thread or task is inside of. There, every handle on the file is theirs."""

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
