"""The one way to write entries, and the named ways to find them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol, TypeVar, cast, overload

from apsw import Connection
from msgspec.structs import replace

from agentdb.base.records import new_id
from agentdb.base.times import format_time
from agentdb.errors import ConfigError, NotFoundError, UsageError
from agentdb.journal import rows
from agentdb.journal.attachments import AttachmentBytes
from agentdb.journal.kinds.bookkeeping import (
    HISTORY,
    EndEntry,
    ErasureEntry,
    KeyFacts,
    RedactionKeyEntry,
    Removal,
    RemovalEntry,
    RemovalFacts,
    User,
    UserEntry,
)
from agentdb.journal.kinds.entry import DamagedEntryError, Entry, kind_of
from agentdb.journal.kinds.knowledge import is_authored
from agentdb.journal.kinds.runs import AuthorshipEntry, AuthorshipFacts, RunEntry
from agentdb.journal.marks import KEY_PROBE, Marks, as_stored
from agentdb.journal.rows import json_list, ranges_of
from agentdb.journal.users import FOR_ALL, NOBODY, SHARED, Users, entries_of_user
from agentdb.journal.vaults import Vaults
from agentdb.redact import Matcher, Redactor, Vault
from agentdb.redact.placeholders import placeholders_in
from agentdb.redact.vault import HOW_TO_GET_THE_KEY
from agentdb.store import Store

E = TypeVar("E", bound=Entry)
T = TypeVar("T")
R = TypeVar("R", bound="_FromAnEntry")

_IN = "IN (SELECT value FROM json_each(?))"


class _UsersCode(NamedTuple):
    """A tool or a step that is executing, and may call the public API."""

    file: object
    run_id: str | None  # None before the run is in the file
    reads: set[int]


_executing: ContextVar[_UsersCode | None] = ContextVar("executing", default=None)


class _FromAnEntry(Protocol):
    @property
    def entry(self) -> int | None: ...


class Journal:
    """One user's, or else the file's own.

    What a user's journal appends is theirs, and it resolves no id of another user's. Look-ups by
    an entry's number or whole id are not restricted, so those must come from its own look-ups.
    """

    def __init__(
        self,
        store: Store,
        redactor: Callable[[], Redactor],
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
        user: str | None = None,
    ) -> None:
        self.user = user
        self.users = Users(store, redactor)
        self.marks = Marks(store, redactor)
        self.vaults = Vaults(store, redactor, user)
        self.store = store
        self.clock = clock
        self.attachments = AttachmentBytes(store)
        self._redactor = redactor

    def for_user(self, name: str | None) -> "Journal":
        return Journal(self.store, self._redactor, self.clock, name)

    @property
    def user_id(self) -> str:
        return SHARED if self.user is None else self.users.id_of(self.user)

    @property
    def user_ids(self) -> list[str]:
        """An older file may have enrolled a name under each set of redaction rules."""
        return [SHARED] if self.user is None else self.users.ids_of(self.user)

    def enrol(self) -> str:
        """`user_id`, for a user who is about to write."""
        if (id := self.user_id) == NOBODY:
            with self.store.transaction():
                if (id := self.user_id) == NOBODY:
                    id = new_id()
                    self.append(UserEntry(id=id, user=id, body=User(str(self.user))))
        return id

    def user_name(self, id: str) -> str | None:
        """As the caller gave it, where the key is at hand."""
        name = self.users.name_of(id)
        if name and "[REDACTED:" in name and (entry := self.with_id(id, UserEntry)):
            return self.vaults.new(entry.seals).restored(name)
        return name

    def can_see(self, entry: Entry) -> bool:
        return self.user is None or entry.user in (SHARED, self.user_id)

    def require_own(self, entry: Entry) -> None:
        """For changing it. A user can read what is shared, and no more."""
        if self.user is not None and entry.user not in self.user_ids:
            raise NotFoundError(f"The {entry.kind} {entry.id} is shared, so no user can change it.")

    def append(self, entry: E, vault: Vault | None = None) -> E:
        """Redact the entry, seal its values and commit it, or add it to the caller's transaction.

        vault: also redact the repeats of its values. It gains the entry's seals.
        """
        given, entry = entry, replace(self.redacted(entry), origin=None, salt="")
        payload, key = rows.payload_of(entry), None
        if payload and (vault or b"[REDACTED:" in payload):
            entry = self._sealed(given, entry, vault)
            payload = rows.payload_of(entry)
            key = self.marks.key if self._uses_our_key(entry) else None

        def write(connection: Connection) -> E:
            if key:
                self._note_key(key)
            owned = replace(entry, user=owner) if (owner := self._owner_for(entry)) else entry
            written = cast(E, rows.write(connection, owned, format_time(self.clock()), payload))
            if (code := self._users_code()) and code.run_id and is_authored(written):
                self.append(AuthorshipEntry(run_id=code.run_id, facts=AuthorshipFacts(written.seq)))
            return written

        return self.store.write_whole(write)

    def redacted(self, entry: E) -> E:
        """By today's rules, which may be stricter than those that it was written by."""
        redactor = self._redactor()
        return replace(
            entry,
            name=entry.name and redactor.credentials(entry.name),
            facts=redactor.record(entry.facts),
            body=redactor.record(entry.body),
        )

    def copy(self, entry: E, digest: str | None = None) -> E:
        """Append an entry of another file. It was redacted there, and must not change again.

        digest: of its payload, if that was removed. Then call `note_removal` before committing.
        """
        with self.store.transaction() as connection:
            time = format_time(self.clock())
            return cast(E, rows.write(connection, entry, time, rows.payload_of(entry), digest))

    def begin(self) -> None:
        """Give the file its id now, and not with its first entry."""
        with self.store.transaction() as connection:
            rows.tail(connection, format_time(self.clock()))

    def end(self, seq: int, status: str) -> None:
        """From here on the entry is no longer current. Its text stays, for history."""
        how = self.how_ended(seq)
        if not how or (how == HISTORY and status == "invalidated"):  # history can become current
            self.append(EndEntry(ends=seq, status=status))

    def remove_payloads(self, seqs: Iterable[int], why: Removal) -> int:
        """The chain stays valid, and says that it happened. The caller sees to the caches."""
        with self.store.transaction():
            digests = self.attachments.used_by(seqs := list(seqs))
            sql = f"DELETE FROM payloads WHERE seq {_IN} RETURNING seq"
            removed = self.store.column(sql, (json_list(seqs),))
            self.attachments.remove_unused(digests)
            self.note_removal(removed, why)
        return len(removed)

    def note_removal(self, seqs: Sequence[int], why: str, *, copied: bool = False) -> None:
        if seqs:
            facts = RemovalFacts(len(seqs), ranges_of(seqs), copied)
            self.append(RemovalEntry(status=why, facts=facts))

    def file_id(self) -> str | None:
        return cast(str | None, self.store.value("SELECT id FROM entries WHERE seq = 1"))

    def head(self) -> str | None:
        return self.hash_at(self.length())

    def length(self) -> int:
        return int(self.store.value("SELECT max(seq) FROM entries") or 0)

    def hash_at(self, seq: int) -> str | None:
        return cast(str | None, self.store.value("SELECT hash FROM entries WHERE seq = ?", (seq,)))

    def first_at(self, time: str) -> int:
        """The first entry from that time on. Times never decrease along the chain."""

        def time_of(seq: int) -> str:
            sql = "SELECT recorded_at FROM entries WHERE seq >= ? ORDER BY seq LIMIT 1"
            return str(self.store.value(sql, (seq,)))

        return bisect_left(range(self.length() + 1), time, 1, key=time_of)

    def has_hash(self, hash: str) -> bool:
        return bool(self.store.value("SELECT 1 FROM entries WHERE hash = ?", (hash,)))

    @overload
    def fetch(self, seqs: Iterable[int]) -> list[Entry]: ...
    @overload
    def fetch(self, seqs: Iterable[int], kind: type[E]) -> list[E]: ...
    def fetch(self, seqs: Iterable[int], kind: type[Entry] = Entry) -> Sequence[Entry]:
        """Like every list of entries here, it is in the chain's order."""
        return [e for e in self._select(f"seq {_IN}", json_list(seqs)) if isinstance(e, kind)]

    def get(self, seq: int, kind: type[E]) -> E:
        for entry in self._select("seq = ?", seq):
            if isinstance(entry, kind):
                return entry
        raise DamagedEntryError(seq)

    def with_ids(self, ids: Iterable[str | None]) -> list[Entry]:
        return self._select(f"id {_IN}", json_list(ids))

    def with_id(self, id: str | None, kind: type[E]) -> E | None:
        return next((e for e in self._select("id = ?", id) if isinstance(e, kind)), None)

    def of_kind(self, kind: type[E]) -> list[E]:
        """For kinds that are no steps."""
        return cast(list[E], self._select("kind = ? AND step IS NULL", kind_of(kind)))

    def run_ids(self) -> list[str]:
        if self.user is not None:
            sql = f"SELECT id FROM entries WHERE seq IN ({entries_of_user('run')})"
            return self.store.column(sql, {"user": self.user_id})
        return self.store.column("SELECT id FROM entries WHERE kind = 'run' AND step IS NULL")

    def names(self) -> list[str]:
        """Of the agents, tools, models and users."""
        users = self.users.names() if self.user is None else [self.user]
        return users + self.store.column(
            "SELECT name FROM entries WHERE kind IN ('run', 'tool', 'intent', 'model', 'baseline') "
            "AND name IS NOT NULL UNION SELECT model FROM model_attempts"
        )

    def of_run(self, run_id: str, *kinds: type[Entry]) -> list[Entry]:
        """The run's own entries: all of them, or those of these kinds."""
        if not kinds:
            return self._select("run_id = ?", run_id)
        return self._select(f"run_id = ? AND +kind {_IN}", run_id, json_list(map(kind_of, kinds)))

    def last_of_run(self, run_id: str | None, kind: type[E]) -> E | None:
        """For kinds that are no steps."""
        found = self._select("run_id = ? AND step IS NULL AND +kind = ?", run_id, kind_of(kind))
        return cast(E, found[-1]) if found else None

    def of_run_since(self, run_id: str, seq: int) -> list[Entry]:
        return self._select("run_id = ? AND +seq > ?", run_id, seq)

    def has_ended(self, run_id: str, way: str | None = None) -> bool:
        """By an `outcome` or a `cancel`, or in only one of these ways."""
        sql = "SELECT 1 FROM entries WHERE run_id = ? AND step IS NULL AND +kind IN (?, ?)"
        return bool(self.store.value(sql, (run_id, way or "outcome", way or "cancel")))

    def last_seq_of_run(self, run_id: str) -> int:
        return int(self.store.value("SELECT max(+seq) FROM entries WHERE run_id = ?", (run_id,)))

    def steps_before(self, run_id: str, step: int) -> list[Entry]:
        """In the order of their numbers, since tools that ran at once may have ended in any."""
        found = self._select("run_id = ? AND step < ?", run_id, step)
        return sorted(found, key=lambda entry: entry.step or 0)

    def endings_of(self, seqs: Iterable[int]) -> list[Entry]:
        """The entries that end these: by replacing, deleting or retracting them."""
        return self._select(f"ends {_IN}", json_list(seqs))

    def how_ended(self, seq: int | None) -> str | None:
        """Such as deleted, invalidated or superseded. None while the entry is current."""
        sql = (
            "SELECT iif(kind IN ('end', 'tombstone'), status, 'superseded') FROM entries "
            "WHERE ends = ? ORDER BY seq DESC"
        )
        return cast(str | None, self.store.value(sql, (seq,)))

    def revised(self, entry: E) -> E:
        """The entry or, if part of its text was erased, the revision that took its place."""
        if entry.body is None and entry.id:
            where = "ends = ? AND facts ->> 'revises' = ? AND body IS NOT NULL"
            return cast(E, next(iter(self._select(where, entry.seq, entry.id)), entry))
        return entry

    def with_revisions(self, entry: Entry) -> list[Entry]:
        """The original, and then each entry that has taken its place."""
        where = "seq = ?1 OR (ends = ?1 AND facts ->> 'revises' IS NOT NULL)"
        return self._select(where, entry.position)

    def links_to(self, seqs: Iterable[int]) -> dict[int, list[Entry]]:
        """For each of these, the entries that were shown it, rest on it or wrote it."""
        sql = f"SELECT target, entry FROM entry_links WHERE target {_IN}"
        pairs = self.store.rows(sql, (json_list(seqs),))
        entries = {entry.seq: entry for entry in self.fetch({seq for _, seq in pairs})}
        found: dict[int, list[Entry]] = {}
        for target, seq in pairs:
            found.setdefault(target, []).append(entries[seq])
        return found

    def was_erased_since(self, seq: int, among: Iterable[int]) -> bool:
        sql = (
            "SELECT 1 FROM removals, json_each(?) WHERE entry > ? AND how = 'erased' "
            "AND value BETWEEN first_entry AND last_entry"
        )
        return bool(self.store.value(sql, (json_list(among), seq)))

    def last_removal(self) -> int | None:
        sql = "SELECT max(seq) FROM entries WHERE kind = 'removal' AND step IS NULL"
        return cast(int | None, self.store.value(sql))

    def undisturbed(self, read: Callable[[], T]) -> T:
        """Call `read`, which need not be one transaction, again if a removal makes it fail."""
        while True:
            before = self.last_removal()
            try:
                return read()
            except (UsageError, LookupError):
                if self.last_removal() == before:
                    raise

    @contextmanager
    def on_behalf_of(self, run_id: str | None) -> Iterator[set[int]]:
        """What the public API writes meanwhile, through any handle of this file, is that run's.

        Yields the entries that it hands out.
        """
        reads: set[int] = set()
        token = _executing.set(_UsersCode(self.store.identity, run_id, reads))
        try:
            yield reads
        finally:
            _executing.reset(token)

    @property
    def calling_run(self) -> str | None:
        """The run whose tool or step is calling the public API, if one is."""
        return code.run_id if (code := self._users_code()) else None

    def note_reads(self, seqs: Iterable[int | None]) -> None:
        if code := self._users_code():
            code.reads.update(filter(None, seqs))

    def handed_out(self, results: list[R]) -> list[R]:
        """Results that name their entry, as the public API returns them."""
        return self.hand_out(results, [result.entry for result in results])

    def hand_out(self, value: T, seqs: Sequence[int | None]) -> T:
        """What was read from these entries, as the public API returns it."""
        self.note_reads(seqs)
        return self.vaults.opened(value, seqs)

    def ids_starting_with(self, prefix: str, *kinds: type[Entry]) -> list[str]:
        """Up to three, of these kinds if any is named."""
        return self.store.column(
            "SELECT id FROM entries WHERE id >= ?1 AND id < ?1 || 'g' AND ?1 != '' "
            "AND (?2 = '[]' OR +kind IN (SELECT value FROM json_each(?2))) "
            "AND (?3 IS NULL OR facts ->> 'user' IN (SELECT value FROM json_each(?4)) "
            f"OR (facts ->> 'user' IS NULL AND {FOR_ALL})) LIMIT 3",
            (prefix.lower(), json_list(map(kind_of, kinds)), self.user, json_list(self.user_ids)),
        )

    def resolve(self, prefix: str, *kinds: type[Entry]) -> str:
        """The id of the one entry of these kinds whose id starts with `prefix`."""
        ids, kind = self.ids_starting_with(prefix, *kinds), " or ".join(map(kind_of, kinds))
        if not ids:
            sql = "SELECT name FROM shards WHERE run_id >= ?1 AND run_id < ?1 || 'g'"
            may_be_in_a_shard = prefix and RunEntry in kinds and self.user is None
            if may_be_in_a_shard and (shard := self.store.value(sql, (prefix.lower(),))):
                raise NotFoundError(
                    f"Run {prefix} is in {shard}. Bring it in with `agentdb merge`."
                )
            raise NotFoundError(f'There is no {kind} "{prefix}" {self._where()}.')
        if len(ids) > 1:
            raise UsageError(
                f'"{prefix}" starts several {kind} ids ({", ".join(ids)}). Add digits.'
            )
        return ids[0]

    def resolve_run(self, name: str) -> str:
        """`last` is the latest run that no other run brought about, and that is not withheld."""
        if name != "last":
            return self.resolve(name, RunEntry)
        own = "AND facts ->> 'user' = :user"
        id: str | None = self.store.value(
            "SELECT id FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'run' "
            f"{'' if self.user is None else own} AND facts ->> 'distils' IS NOT 'unasked' "
            "AND step IS NULL AND NOT EXISTS (SELECT 1 FROM entries AS parent "
            "WHERE parent.id = entries.facts ->> 'parent_run') AND (salt IS NOT NULL OR seq > "
            "(SELECT coalesce(max(seq), 0) FROM entries WHERE kind = 'removal' AND step IS NULL "
            "AND status = 'withheld')) ORDER BY seq DESC LIMIT 1",
            {"user": self.user_id},
        )
        if id is None:
            raise NotFoundError(f"There is no run {self._where()} yet.")
        return id

    def _where(self) -> str:
        """A service may pass a refusal on to its user, who has no business with the path."""
        return f"in {self.store.path}" if self.user is None else "for this user"

    def as_stored(self, name: str) -> str:
        return as_stored(self.store, self._redactor(), name)

    def matcher(self) -> Matcher:
        """For comparing this file's text with text that has not been redacted."""

        def keyed() -> tuple[Redactor | None, bool]:
            try:
                redactor = self._redactor()
            except ConfigError:  # a replay needs no config
                return None, False
            keys = {entry.facts.fingerprint for entry in self.of_kind(RedactionKeyEntry)}
            return redactor, keys == {redactor.fingerprint(KEY_PROBE)}

        return Matcher(keyed)

    def _sealed(self, given: Entry, redacted: E, vault: Vault | None) -> E:
        """A placeholder that it was given has its seal in the run, or in an entry that it read."""
        if vault is None:
            vault = self.vaults.new(given.seals, self.vaults.current().seals_for(redacted.body))
            body = vault.sealing().record(given.body)
        else:
            body = vault.record(given.body)
        if read := (*given.reads, *getattr(given.facts, "hints", ())):
            known = vault.seals_for(body)
            lacking = [name for name in placeholders_in(body) if name not in known]
            vault.add(self.vaults.seals_in(read, lacking))
        return replace(redacted, body=body, seals=vault.seals_for(body))

    def _uses_our_key(self, entry: Entry) -> bool:
        """Whether this host's key made a placeholder of it. One without a seal may be a quote."""
        if entry.seals:
            return len(self.vaults.new(entry.seals).locked_in(list(entry.seals))) < len(entry.seals)
        return bool(placeholders_in(entry.body)) and not self.of_kind(RedactionKeyEntry)

    def _owner_for(self, entry: Entry) -> str:
        if entry.user or isinstance(entry, RemovalEntry | ErasureEntry | RedactionKeyEntry):
            return entry.user
        if entry.ends is None:
            return self.enrol()
        if (owner := self.users.owner_of(entry.ends)) != self.user_id and self.user is not None:
            raise NotFoundError(f"Entry {entry.ends} is not this user's.")
        return owner

    def _users_code(self) -> _UsersCode | None:
        code = _executing.get()
        return code if code and code.file == self.store.identity else None

    def _select(self, where: str, *parameters: Any) -> list[Entry]:
        found = self.store.rows(
            f"SELECT {rows.READ_COLUMNS}, salt, CAST(body AS BLOB) "
            f"FROM entries LEFT JOIN payloads USING (seq) WHERE {where}",
            parameters,
        )
        return list(map(rows.read, sorted(found)))  # by `seq`. SQLite would set up a sorter

    def _note_key(self, fingerprint: str) -> None:
        known = [entry.facts.fingerprint for entry in self.of_kind(RedactionKeyEntry)][-1:]
        if known != [fingerprint]:
            if (redactor := self._redactor()).key() != redactor.spare_key():
                self.append(RedactionKeyEntry(facts=KeyFacts(fingerprint)))
            if known:
                self.store.notice(
                    "This file's earlier placeholders were made with another redaction key, so a "
                    "search misses them, and their values stay sealed. " + HOW_TO_GET_THE_KEY
                )
