"""The file's connections, which threads share: one that writes, and spare ones that read."""

import importlib.util
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import apsw
import msgspec

from agentdb.errors import StoreError, UsageError
from agentdb.store import schema
from agentdb.store.connector import Connector
from agentdb.store.durability import Durability, empty_log
from agentdb.store.faults import LostLogError
from agentdb.store.opening import MEMORY, SCRATCH, OpenFile, open_unnamed

Parameters = Sequence[Any] | Mapping[str, Any]
T = TypeVar("T")

_QUEUE_SECONDS, _MOST_SPARES = 0.02, 4  # a reader that has waited so long gets another connection
_SCRUB_SECONDS = 5
_STALL_MS = 100  # how long emptying the log may keep writers waiting for a reader
_PAGES_AT_ONCE, _MERGED_AT_ONCE = 2000, 500
TURN_SECONDS = 0.03  # between the transactions of a long job. A waiting writer tries this often


class Store:
    def __init__(
        self,
        path: Path,
        *,
        readonly: bool,
        notice: Callable[[str], None],
        opened: OpenFile | None = None,
    ) -> None:
        """`opened` is a database without a name that is open already."""
        self.in_memory = str(path) == MEMORY
        self.path = path if self.in_memory else path.expanduser().absolute()
        self.identity: object = object() if self.in_memory else self.path.resolve()
        self.readonly = readonly
        self.notice = notice
        self.after_commit: Callable[[], None] | None = None  # with the connection free again
        if self.in_memory:
            opened = opened or open_unnamed(MEMORY)
        self._connector = Connector(self.path, readonly, opened)
        self._durability = Durability(self.path, self._connector, notice)
        self.call, self.sync = self._durability.call, self._durability.sync
        self._spares: list[Connector] = []  # for reading, while another thread has the first
        self._functions: dict[str, Callable[[apsw.Connection], object]] = {}
        with self._connector as opened:  # a file that cannot be used fails now
            for name in opened.renamed:
                notice(f"agentdb now uses the name {name}, so your own is renamed {name}_user.")

    def close(self) -> None:
        for spare in self._spares:
            spare.close()
        self._durability.before_closing()
        self._connector.close()

    @contextmanager
    def locked(self, *, aside: bool = False) -> Iterator[apsw.Connection]:
        """A connection, for this thread alone, to read with.

        aside: it may take long, so it must not keep writers waiting.
        """
        connector = self._take_reader(aside=aside)
        try:
            with connector as opened:
                self._prepare(connector, opened.connection)
                with nullcontext() if connector.transaction else opened.guard.reading():
                    yield opened.connection
        finally:
            connector.lock.release()

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[apsw.Connection]:
        """A short transaction. Never hold it across a model call.

        An inner one commits with the outer one. If it fails, only its own writes are undone.
        """
        if not write:
            yield from self._read()
            return
        self.require_writable()
        if self._spares and any(spare.is_held_here for spare in self._spares):
            raise UsageError(f"Cannot write to {self.path} in the middle of reading it.")
        with self._connector as opened:
            if self._connector.transaction:
                yield from self._savepoint(opened.connection)
                return
            yield from self._write(opened)
        self._durability.settle()
        if self.after_commit:
            self.after_commit()

    def write_whole(self, write: Callable[[apsw.Connection], T]) -> T:
        """`transaction`, but cheaper inside another: if it fails halfway, all of that is undone."""
        connector = self._connector
        if not (connector.is_held_here and connector.transaction == "write"):
            with self.transaction() as connection:
                return write(connection)
        with connector as (connection, *_):
            self._require_open_write(connection)
            before = connection.total_changes()
            try:
                return write(connection)
            except BaseException:
                if connection.in_transaction and connection.total_changes() != before:
                    connection.execute("ROLLBACK")
                raise

    def add_functions(self, name: str, add: Callable[[apsw.Connection], object]) -> None:
        """Each connection gets them before it next reads."""
        self._functions = self._functions | {name: add}

    def require_writable(self) -> None:
        if self.readonly:
            raise UsageError(f"{self.path} was opened read-only.")

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return self._fetch(lambda connection: connection.execute(sql, parameters).fetchall())

    def records(self, sql: str, parameters: Parameters = ()) -> list[dict[str, Any]]:
        def fetch(connection: apsw.Connection) -> list[tuple[Any, Any]]:
            cursor = connection.execute(sql, parameters)
            return [(cursor.get_description(), row) for row in cursor]

        rows = self._fetch(fetch)
        return [{c[0]: v for c, v in zip(names, row, strict=True)} for names, row in rows]

    def column(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """The first column of each row."""
        return [row[0] for row in self.rows(sql, parameters)]

    def value(self, sql: str, parameters: Parameters = ()) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, parameters)
        return rows[0][0] if rows else None

    def write(self, sql: str, parameters: Parameters = ()) -> None:
        with self.transaction() as connection:
            connection.execute(sql, parameters).fetchall()

    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction() as connection:
            connection.executemany(sql, rows)

    def cached(self, key: str) -> str | None:
        value = self.value("SELECT CAST(value AS BLOB) FROM cache_info WHERE key = ?", (key,))
        return None if value is None else str(value.decode(errors="replace"))

    def was_of_an_older_format(self) -> bool:
        is_still = self.value("SELECT user_version FROM pragma_user_version") < schema.FORMAT
        return bool(is_still or self.cached(schema.UPGRADED))

    def cached_as(self, key: str, type: type[T]) -> T | None:
        """A damaged row counts as missing, since a cache can always be filled again."""
        try:
            return msgspec.json.decode(self.cached(key) or "", type=type)
        except (msgspec.DecodeError, RecursionError):
            return None

    def cache(self, key: str, value: object) -> None:
        """Text is stored as it is, other data as JSON, and None removes the row."""
        if value is None:
            self.write("DELETE FROM cache_info WHERE key = ?", (key,))
        else:
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            self.write("INSERT OR REPLACE INTO cache_info (key, value) VALUES (?, ?)", (key, text))

    def generation(self) -> object:
        """Differs from its last value whenever anyone has written since."""
        connector = self._take_reader()
        try:
            with connector as (connection, *_):
                changes = connection.execute("PRAGMA data_version").get, connection.total_changes()
                return id(connector), connector.connections, *changes
        finally:
            connector.lock.release()

    def load_vector_functions(self) -> None:
        if "vectors" not in self._functions:
            self.add_functions("vectors", _load_sqlite_vec)

    def reset_keyword_index(self, table: str) -> None:
        """Empty an FTS5 table, however damaged it is."""
        with self.transaction() as connection:
            with schema.behind_keyword_tables(connection):  # FTS5 reads these two before all else
                connection.execute(
                    f"DELETE FROM {table}_config;"
                    f"INSERT INTO {table}_config VALUES ('version', 4), ('secure-delete', 1);"
                    f"REPLACE INTO {table}_data VALUES (1, x''), (10, zeroblob(7))"
                )
            connection.execute(f"INSERT INTO {table} ({table}) VALUES ('delete-all')")

    @contextmanager
    def scratch(self, *, copied: bool) -> Iterator["Store"]:
        """A copy or an empty file, with no name on the disk, so that a kill leaves none of it."""
        with self.locked() as connection:
            opened = open_unnamed(SCRATCH, connection if copied else None)
        with closing(
            Store(Path(MEMORY), readonly=False, notice=self.notice, opened=opened)
        ) as copy:
            yield copy

    def release_free_pages(self) -> None:
        for _ in range(0, self.value("PRAGMA freelist_count"), _PAGES_AT_ONCE):
            self.write(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")

    def scrub(self) -> None:
        """Leave no deleted byte in the file or its log. Deleting has zeroed them in new pages."""
        for table in schema.KEYWORD_TABLES:
            self._drop_terms_left_behind(table)
        if self.cached(schema.NEEDS_REWRITING):
            with self._connector as opened, opened.guard.sole_writer():
                opened.require_own_files()
                opened.connection.execute("VACUUM")
            self.cache(schema.NEEDS_REWRITING, None)
        self.release_free_pages()  # another program may have freed some without zeroing them
        deadline = time.monotonic() + _SCRUB_SECONDS
        while not self._empty_log():
            if time.monotonic() > deadline:
                raise StoreError(
                    f"Not finished: another program holds a read transaction on {self.path}, so "
                    "the old pages are still on disk. Close it, and run this command again."
                )
            time.sleep(_STALL_MS / 1000)

    @contextmanager
    def leaving_terms_behind(self, table: str) -> Iterator[None]:
        """Deleting from that keyword index is quick meanwhile. The next `scrub` makes up for it."""
        option = f"INSERT INTO {table} ({table}, rank) VALUES ('secure-delete', ?)"
        with self.transaction():
            self.write(option, (0,))
            yield
            self.write(option, (1,))
            self.cache(schema.TERMS_LEFT + table, os.urandom(8).hex())

    def _drop_terms_left_behind(self, table: str) -> None:
        """Merge the index's segments into one, in steps between which others can write."""
        note, pages = self.cached(schema.TERMS_LEFT + table), -_MERGED_AT_ONCE
        while note:
            with self.transaction() as connection:
                before = connection.total_changes()
                connection.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('merge', {pages})")
                if connection.total_changes() - before < 2:  # so FTS5 says that it is done
                    sql = "DELETE FROM cache_info WHERE key = ? AND value = ?"
                    connection.execute(sql, (schema.TERMS_LEFT + table, note))
                    return
            pages = _MERGED_AT_ONCE  # a negative number begins the merge, and others go on with it
            time.sleep(TURN_SECONDS)

    def _empty_log(self) -> bool:
        with self._connector as opened:
            opened.require_own_files()
            opened.guard.checkpoint(opened.connection, "PASSIVE")  # most of it, while others write
            return empty_log(opened, _STALL_MS)

    def _take_reader(self, *, aside: bool = False) -> Connector:
        """One whose lock this thread now holds, and must release."""
        first = self._connector
        for spare in self._spares:
            if spare.is_held_here:
                spare.lock.acquire()
                return spare
        if self.in_memory or first.is_held_here or first.refusal:
            first.lock.acquire()
            return first
        if (self.readonly or not aside) and first.lock.acquire(timeout=_QUEUE_SECONDS):
            return first
        for spare in self._spares:
            if spare.lock.acquire(blocking=False):
                return spare
        if len(self._spares) >= _MOST_SPARES:
            (spare := random.choice(self._spares)).lock.acquire()
            return spare
        (spare := Connector(self.path, True, None)).lock.acquire()
        self._spares = [*self._spares, spare]
        return spare

    def _prepare(self, connector: Connector, connection: apsw.Connection) -> None:
        if connector.prepared is not (functions := self._functions):
            for name, add in functions.items():
                if connector.prepared.get(name) is not add:
                    add(connection)
            connector.prepared = functions

    def _fetch(self, read: Callable[[apsw.Connection], T]) -> T:
        """One statement needs no lock of ours, unless a checkpoint comes while it runs."""
        connector = self._take_reader()
        try:
            with connector as (connection, guard, *_):
                self._prepare(connector, connection)
                if connector.transaction:
                    return read(connection)
                before = guard.log_state()
                with suppress(apsw.CorruptError):
                    result = read(connection)
                    after = guard.log_state()
                    if (after.salt, after.moving) == (before.salt, before.moving):
                        return result
                with guard.reading():
                    return read(connection)
        finally:
            connector.lock.release()

    def _read(self) -> Iterator[apsw.Connection]:
        connector = self._take_reader()
        try:
            with connector as opened:
                if connector.transaction:
                    yield opened.connection
                    return
                with opened.guard.reading():
                    try:
                        connector.transaction = "read"
                        opened.connection.execute("BEGIN")
                        self._require_same_format(opened)
                        yield opened.connection
                    finally:
                        _end_transaction(connector, opened)
        finally:
            connector.lock.release()

    def _write(self, opened: OpenFile) -> Iterator[apsw.Connection]:
        connection, guard = opened.connection, opened.guard
        try:
            self._connector.transaction = "write"
            log = guard.begin_write(connection)
            opened.require_own_files(log.size(opened.page_size))
            self._require_same_format(opened)
            yield connection
            self._require_open_write(connection)
            if guard.log_state().commits != log.commits:
                raise LostLogError("another writer got past its lock")
            connection.execute("COMMIT")
            self._durability.committed(opened)
            opened.require_own_files()
            guard.committed(connection)
        finally:
            try:
                _end_transaction(self._connector, opened)
            finally:
                guard.end_write()

    def _savepoint(self, connection: apsw.Connection) -> Iterator[apsw.Connection]:
        self._require_open_write(connection)
        connection.execute("SAVEPOINT inner")
        try:
            yield connection
        except BaseException:
            if connection.in_transaction:
                connection.execute("ROLLBACK TO inner; RELEASE inner")
            raise
        self._require_open_write(connection)
        connection.execute("RELEASE inner")

    def _require_same_format(self, opened: OpenFile) -> None:
        if opened.connection.execute("PRAGMA user_version").get != opened.format:
            raise StoreError(f"{self.path} was upgraded to a newer format. Open it again.")

    def _require_open_write(self, connection: apsw.Connection) -> None:
        if self._connector.transaction == "read":
            raise UsageError(f"Cannot write to {self.path} in the middle of reading it.")
        if not connection.in_transaction:  # as on a full disk, with the error caught further in
            raise StoreError(f"SQLite undid a write to {self.path}. Check its disk, and try again.")


def _end_transaction(connector: Connector, opened: OpenFile) -> None:
    connector.transaction = None
    # A forked child must leave its parent's transaction alone.
    if opened is connector.opened and opened.connection.in_transaction:
        opened.connection.execute("ROLLBACK")


def _load_sqlite_vec(connection: apsw.Connection) -> None:
    package = importlib.util.find_spec("sqlite_vec")  # importing it would import numpy
    if package is None or package.origin is None:
        raise StoreError("sqlite-vec is not installed. Reinstall agentdb.")
    connection.config(apsw.SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 1)
    try:
        connection.load_extension(str(Path(package.origin).with_name("vec0")))
    finally:
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 0)
