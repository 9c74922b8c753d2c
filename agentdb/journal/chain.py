"""The one write path: redact, hash, append."""

import os
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from hashlib import sha3_256
from typing import Any

import apsw
import msgspec

from agentdb.base.records import Json, new_id, plain
from agentdb.base.times import format_time
from agentdb.errors import ConfigError, NotFoundError, UsageError
from agentdb.redact import Matcher, Redactor, each_string
from agentdb.store import Store

# Hashed as SQLite's json_array() writes them, so that plain SQL can check the chain.
HASHED_COLUMNS = (
    "seq, kind, id, run_id, step, ends, recorded_at, status, name, facts, digest, prev_hash"
)
# The kinds of entry that each table is a projection of; schema.sql defines how.
PROJECTIONS = {
    "document_versions": ("document",),
    "memory_versions": ("memory", "message", "decision"),
    "node_versions": ("graph",),
    "edge_versions": ("graph",),
    "run_totals": ("outcome",),
}

_KEYS = "kind = 'redaction_key' AND step IS NULL"
_KEY_PROBE = "the redaction key"  # its fingerprint tells keys apart

_encode = msgspec.json.Encoder(enc_hook=plain).encode


class DamagedEntryError(UsageError):
    def __init__(self, seq: int) -> None:
        super().__init__(f"Entry {seq} is damaged. Run `agentdb verify`.")


class Entry(msgspec.Struct, frozen=True):
    seq: int
    kind: str
    id: str | None
    run_id: str | None
    step: int | None
    ends: int | None
    recorded_at: str
    status: str | None
    name: str | None
    facts: Json
    body: Any  # as stored, and so redacted; None without a payload


class Journal:
    def __init__(
        self,
        store: Store,
        redactor: Callable[[], Redactor],
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.store = store
        self.clock = clock
        self._redactor = redactor

    def append(
        self,
        kind: str,
        body: Any = None,
        *,
        id: str | None = None,
        run_id: str | None = None,
        step: int | None = None,
        ends: int | None = None,
        status: str | None = None,
        name: str | None = None,
        facts: Json | None = None,
    ) -> Entry:
        """Commit one entry, or add it to the caller's transaction. Free text goes in `body`."""
        redactor = self._redactor()
        text = None
        if body is not None:
            text = _encode(redactor.value(msgspec.to_builtins(body, enc_hook=plain)))
        name = name and redactor.credentials(name)
        facts = each_string(msgspec.to_builtins(facts or {}), redactor.credentials)
        with self.store.transaction() as connection:
            if text and b"[REDACTED:" in text:
                self._note_key(redactor.fingerprint(_KEY_PROBE))
            time = format_time(self.clock())
            return _write(
                connection, (kind, id, run_id, step, ends), time, status, name, facts, text
            )

    def copy(self, entry: Entry) -> Entry:
        """Append an entry of another file. It was redacted there, and must not change again."""
        columns = (entry.kind, entry.id, entry.run_id, entry.step, entry.ends)
        text = None if entry.body is None else _encode(entry.body)
        with self.store.transaction() as connection:
            return _write(
                connection, columns, entry.recorded_at, entry.status, entry.name, entry.facts, text
            )

    def begin(self) -> None:
        """Give the file its id now, and not with its first entry."""
        with self.store.transaction() as connection:
            _tail(connection, format_time(self.clock()))

    def file_id(self) -> str | None:
        id: str | None = self.store.value("SELECT id FROM entries WHERE seq = 1")
        return id

    def head(self) -> str | None:
        head: str | None = self.store.value("SELECT hash FROM entries ORDER BY seq DESC LIMIT 1")
        return head

    def select(self, where: str, *parameters: Any) -> list[Entry]:
        """Entries with their payloads, oldest first. `where` is SQL of ours, never a user's."""
        rows = self.store.rows(
            "SELECT seq, kind, id, run_id, step, ends, recorded_at, status, name, facts, "
            f"CAST(body AS BLOB) FROM entries LEFT JOIN payloads USING (seq) WHERE {where} "
            "ORDER BY +seq",
            parameters,
        )
        return [_entry(*row) for row in rows]

    def fetch(self, seqs: Iterable[int]) -> list[Entry]:
        return self.select("seq IN (SELECT value FROM json_each(?))", json_list(seqs))

    def revised(self, entry: Entry) -> Entry:
        """The entry or, if part of its text was erased, the revision that took its place."""
        if entry.body is None and entry.id:
            where = "ends = ? AND facts ->> 'revises' = ? AND body IS NOT NULL"
            return next(iter(self.select(where, entry.seq, entry.id)), entry)
        return entry

    def end(self, seq: int, status: str) -> None:
        """From here on the entry is no longer current. Its text stays, for history."""
        if not self.store.value("SELECT 1 FROM entries WHERE ends = ?", (seq,)):
            self.append("end", ends=seq, status=status)

    def resolve(self, prefix: str, *kinds: str) -> str:
        """The id of the one entry of these kinds whose id starts with `prefix`."""
        rows = self.store.rows(
            "SELECT id FROM entries WHERE id >= ?1 AND id < ?1 || 'g' "
            "AND +kind IN (SELECT value FROM json_each(?2)) LIMIT 3",
            (prefix.lower(), json_list(kinds)),
        )
        kind = " or ".join(kinds)
        ids: list[str] = [id for (id,) in rows if prefix]
        if not ids:
            sql = "SELECT name FROM shards WHERE run_id >= ?1 AND run_id < ?1 || 'g'"
            if prefix and "run" in kinds and (shard := self.store.value(sql, (prefix.lower(),))):
                raise NotFoundError(f"Run {prefix} is in the shard {shard}. Name that with --db.")
            raise NotFoundError(f'There is no {kind} "{prefix}" in {self.store.path}.')
        if len(ids) > 1:
            raise UsageError(
                f'"{prefix}" starts several {kind} ids ({", ".join(ids)}). Add digits.'
            )
        return ids[0]

    def resolve_run(self, name: str) -> str:
        """`last` is the latest run that no other run began, and that is not withheld."""
        if name != "last":
            return self.resolve(name, "run")
        id: str | None = self.store.value(
            "SELECT id FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'run' "
            "AND step IS NULL AND facts ->> 'parent_run' IS NULL AND (salt IS NOT NULL OR seq > "
            "(SELECT coalesce(max(seq), 0) FROM entries WHERE kind = 'removal' AND step IS NULL "
            "AND status = 'withheld')) ORDER BY seq DESC LIMIT 1"
        )
        if id is None:
            raise NotFoundError(f"There is no run in {self.store.path} yet.")
        return id

    def matcher(self) -> Matcher:
        """For comparing this file's text with text that has not been redacted."""

        def keyed() -> tuple[Redactor | None, bool]:
            try:
                redactor = self._redactor()
            except ConfigError:  # a replay needs no config
                return None, False
            keys = {e.facts["fingerprint"] for e in self.select(_KEYS)}
            return redactor, keys == {redactor.fingerprint(_KEY_PROBE)}

        return Matcher(keyed)

    def _note_key(self, fingerprint: str) -> None:
        known = self.store.value(
            "SELECT facts ->> 'fingerprint' FROM entries WHERE kind = 'redaction_key' "
            "AND step IS NULL ORDER BY seq DESC LIMIT 1"
        )
        if known != fingerprint:
            self.append("redaction_key", facts={"fingerprint": fingerprint})
        if known not in (None, fingerprint):
            self.store.notice(
                "This file's earlier placeholders were made with another redaction key, so a "
                "search for a redacted value misses them. Set AGENTDB_REDACTION_KEY to that key."
            )


def json_list(values: Iterable[Any]) -> str:
    """Any number of values as one SQL parameter, for json_each()."""
    return _encode(list(values)).decode()


def _write(
    connection: apsw.Connection,
    columns: tuple[Any, ...],
    time: str,
    status: str | None,
    name: str | None,
    facts: Json | None,
    text: bytes | None,
) -> Entry:
    tail = _tail(connection, time)
    seq, salt = tail[0] + 1, os.urandom(16).hex()
    digest = text and sha3_256(salt.encode() + text).hexdigest()
    row = (seq, *columns, max(time, tail[1]), status, name, _encode(facts).decode())
    _insert(connection, (*row, digest, tail[2]))
    if text:
        connection.execute("INSERT INTO payloads VALUES (?, ?, ?)", (seq, salt, text.decode()))
    for table, kinds in PROJECTIONS.items():
        if columns[0] in kinds:
            sql = f"INSERT INTO {table} SELECT * FROM derive_{table} WHERE entry = ?"
            connection.execute(sql, (seq,))
    return _entry(*row, text)


def _tail(connection: apsw.Connection, time: str) -> tuple[int, str, str]:
    """The last entry's number, time and hash. An empty file gets its first entry here."""
    sql = "SELECT seq, recorded_at, hash FROM entries ORDER BY seq DESC LIMIT 1"
    if (tail := connection.execute(sql).get) is None:
        first = (1, "file", new_id(), None, None, None, time, None, None, "{}", None, None)
        return 1, time, _insert(connection, first)
    return tail[0], tail[1], tail[2]


def _insert(connection: apsw.Connection, row: tuple[Any, ...]) -> str:
    digest = sha3_256(_encode(row)).hexdigest()
    connection.execute("INSERT INTO entries VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)", (*row, digest))
    return digest


def _entry(*row: Any) -> Entry:
    *columns, facts, body = row
    try:
        columns += [msgspec.json.decode(facts), body and msgspec.json.decode(body)]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedEntryError(row[0]) from error
    columns[2] = columns[2] or columns[-2].get("revises")  # a revision goes by its original's id
    return Entry(*columns)
