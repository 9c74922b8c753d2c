"""Keep each placeholder's seal in the entry that holds it, and open seals for the public API."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from agentdb.journal.rows import json_list
from agentdb.journal.users import acting_on
from agentdb.redact import Redactor, Seals, Vault
from agentdb.redact.placeholders import placeholders_in
from agentdb.redact.vault import HOW_TO_GET_THE_KEY
from agentdb.store import Store

T = TypeVar("T")

_IN = "IN (SELECT value FROM json_each(?))"
_unopened: ContextVar[Vault | None] = ContextVar("unopened", default=None)


class Vaults:
    """One user's, or else the file's own."""

    def __init__(self, store: Store, redactor: Callable[[], Redactor], user: str | None) -> None:
        self._store = store
        self._redactor = redactor
        self._user = user
        self._has_warned = False

    def new(self, *seals: Seals) -> Vault:
        return Vault(self._redactor, *seals)

    def current(self) -> Vault:
        """That of the run which this code is inside of, or else a new one."""
        vault = self._of_the_run()
        return self.new() if vault is None else vault

    def seals_in(self, seqs: Iterable[int | None], value: object) -> Seals:
        """Those that these entries have for the placeholders in `value`."""
        if not (placeholders := placeholders_in(value)):
            return {}
        sql = (
            "SELECT key, seal.value FROM payloads, json_each(body, '$.seals') AS seal "
            f"WHERE seq {_IN} AND key {_IN} ORDER BY seq DESC"
        )
        return dict(self._store.rows(sql, (json_list(seqs), json_list(placeholders))))

    def opened(self, value: T, seqs: Iterable[int | None]) -> T:
        """What was read from these entries, as a caller of the public API gets it."""
        return self.opened_with(value, self.seals_in(seqs, value))

    def opened_with(self, value: T, seals: Seals, *, fit: bool = False) -> T:
        if not seals:
            return value
        if (collecting := _unopened.get()) is not None:
            collecting.add(seals)
            return value
        if (of_the_run := self._of_the_run()) is not None:  # a tool will act on it
            of_the_run.add(seals)
            return self.new(seals).exactly(value, fit=fit)
        vault = self.new(seals)  # a reader can do without the key
        if not self._has_warned and vault.locked_in(value):
            self._has_warned = True
            self._store.notice(
                f"Some values of {self._store.path.name} are sealed under a key that is not here, "
                f"so they show as placeholders. {HOW_TO_GET_THE_KEY}"
            )
        return vault.restored(value, fit=fit)

    @contextmanager
    def left_sealed(self, vault: Vault | None = None) -> Iterator[Vault]:
        """Meanwhile the public API hands out placeholders, and their seals go to the vault."""
        vault = self.new() if vault is None else vault
        token = _unopened.set(vault)
        try:
            yield vault
        finally:
            _unopened.reset(token)

    def _of_the_run(self) -> Vault | None:
        acting = acting_on(self._store)
        return acting.vault if acting.user == self._user and not acting.has_ended else None
