"""Know an erased thing again by its marks: fingerprints under a key that is never in the file."""

from collections import Counter
from collections.abc import Callable, Iterable

import msgspec

from agentdb.journal.kinds.entry import Entry
from agentdb.journal.kinds.knowledge import Remembered, Said, Version, is_from_a_file
from agentdb.journal.rows import json_list
from agentdb.redact import LacksValueError, Redactor
from agentdb.redact.placeholders import placeholders_in
from agentdb.redact.vault import HOW_TO_GET_THE_KEY
from agentdb.store import Store

KEY_PROBE = "the redaction key"  # its fingerprint tells keys apart
_BYTES = 16
_WITH_MARKS = "FROM erasure_marks WHERE mark IN (SELECT value FROM json_each(?))"


def own_keys(store: Store) -> list[str]:
    """The fingerprints of the keys that made placeholders here, and not in a merged file."""
    return store.column(
        "SELECT facts ->> 'fingerprint' FROM entries WHERE kind = 'redaction_key' "
        "AND step IS NULL AND facts ->> 'origin' IS NULL"
    )


def as_stored(store: Store, redactor: Redactor, name: str) -> str:
    """For a look-up that must not miss, as it would under another key than the file's."""
    stored = redactor.text(name)
    keys = own_keys(store) if stored != name and placeholders_in(stored) else ()
    if keys and redactor.fingerprint(KEY_PROBE) not in keys:
        raise LacksValueError(
            f"{stored} cannot be looked up without the file's key. {HOW_TO_GET_THE_KEY}"
        )
    return stored


class Marks:
    def __init__(self, store: Store, redactor: Callable[[], Redactor]) -> None:
        self._store = store
        self._redactor = redactor
        self._has_warned = False

    @property
    def key(self) -> str:
        return self._redactor().fingerprint(KEY_PROBE)

    def of_name(self, kind: str, user: str | None, name: str = "") -> str:
        """Of what a person called the thing: a key, a path, a conversation or a text."""
        return self._of(kind, user, self._redactor().text(name))

    def of_user(self, name: str) -> list[str]:
        """The first holds under any rules of redaction. An older file has only the last."""
        plain = self._fingerprint("user", self._redactor().credentials(name), "")
        return list(dict.fromkeys([plain, self._of("user", name, "")]))

    def of_entry(self, entry: Entry, user: str | None) -> str | None:
        """Each read that renews an item gives a new entry, of the same value and time."""
        if isinstance(body := entry.body, Remembered) and getattr(entry.facts, "ttl", None):
            return self._of("item", user, [body.fingerprint, entry.occurred_at])
        return self.of_source(body, user, getattr(entry.facts, "occurred_at", None))

    def of_source(self, body: object, user: str | None, at: str | None = None) -> str | None:
        """Of a redacted payload that reading the same source again would bring back."""
        match body:
            case Version():
                title = None if body.origin else body.title
                parts = [body.source, body.text.split(), title, body.metadata]
                return self._of("document", user, parts)
            case Remembered() if is_from_a_file(body):
                return self.of_project_file(str(body.key), body.text)
            case Said():
                parts = [body.conversation, body.role, body.speaker, body.content, at]
                return self._of("message", user, parts)
        digest = getattr(body, "digest", None)
        return digest and self.of_task(digest)

    def of_rest(self, body: object) -> str:
        """Of what cutting a text out of a payload leaves. Another file's same cut may come in."""
        if isinstance(body, Version):  # these are made anew from its text
            body = msgspec.structs.replace(body, content_hash="", chunks=[])
        return self._of("rest", None, body)

    def of_project_file(self, name: str, text: str) -> str:
        return self._of("project file", None, [name, text.split()])

    def of_task(self, digest: str) -> str:
        """Of a batch's line."""
        return self._of("task", None, digest)

    def exist(self) -> bool:
        """Ask this first: a file that has none needs no fingerprints to be made."""
        sql = (
            "SELECT facts ->> 'key' FROM entries WHERE kind = 'erasure' AND step IS NULL "
            "ORDER BY seq DESC LIMIT 1"
        )
        if (key := self._store.value(sql)) and key != self.key and not self._has_warned:
            self._has_warned = True
            self._store.notice(
                "Text was erased from this file under another redaction key, so it is not "
                "recognised here if it comes again. Set AGENTDB_REDACTION_KEY to that key."
            )
        return bool(key)

    def counts(self, marks: Iterable[str | None]) -> Counter[str | None]:
        """How many things with each mark were erased."""
        return Counter(self._store.column(f"SELECT mark {_WITH_MARKS}", (json_list(marks),)))

    def erasures(self, marks: Iterable[str]) -> list[int]:
        return self._store.column(f"SELECT DISTINCT entry {_WITH_MARKS}", (json_list(marks),))

    def _of(self, kind: str, user: str | None, parts: object) -> str:
        return self._fingerprint(kind, user and self._redactor().text(user), parts)

    def _fingerprint(self, *parts: object) -> str:
        text = msgspec.json.encode(parts, order="sorted")
        return self._redactor().fingerprint(text.decode(), _BYTES)
