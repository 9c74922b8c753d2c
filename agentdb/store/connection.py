"""One connection to the file, shared by threads."""

import importlib.util
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import apsw

from agentdb.errors import InvalidFileError, StoreError, UsageError
from agentdb.store import schema
from agentdb.store.faults import BUSY_SECONDS, explain

Parameters = Sequence[Any] | Mapping[str, Any]

_CHECKPOINT_SECONDS = 2
_CACHE_KB = 24_000  # at most; ids are random, so their indexes are read all over


class Store:
    def __init__(self, path: Path, *, readonly: bool, notice: Callable[[str], None]) -> None:
        self.in_memory = str(path) == ":memory:"
        self.path = path if self.in_memory else path.expanduser().absolute()
        self.readonly = readonly
        self.notice = notice
        self._lock = threading.RLock()
        self._has_vector_functions = False
        had_wal = Path(f"{self.path}-wal").exists()
        try:
            self._connection = self._connect()
        except apsw.Error as error:
            raise explain(error, self.path, self.readonly) from error
        try:
            with self.locked():
                self._prepare(had_wal)
        except BaseException:
            # Closing would fold a log that is not ours into a file that is not ours.
            self._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_wal)
            self._connection.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def locked(self) -> Iterator[apsw.Connection]:
        """The connection, for this thread alone."""
        with self._lock:
            try:
                yield self._connection
            except apsw.Error as error:
                raise explain(error, self.path, self.readonly) from error

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[apsw.Connection]:
        """A short transaction; an inner one joins the outer. Never hold it across a model call."""
        with self.locked() as connection:
            if write:
                self.require_writable()
            if connection.in_transaction:
                yield connection
                return
            try:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    def require_writable(self) -> None:
        if self.readonly:
            raise UsageError(f"{self.path} was opened read-only.")

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        with self.locked() as connection:
            return connection.execute(sql, parameters).fetchall()

    def records(self, sql: str, parameters: Parameters = ()) -> list[dict[str, Any]]:
        with self.locked() as connection:
            cursor = connection.execute(sql, parameters)
            rows = [(cursor.get_description(), row) for row in cursor]
        return [{c[0]: v for c, v in zip(names, row, strict=True)} for names, row in rows]

    def value(self, sql: str, parameters: Parameters = ()) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, parameters)
        return rows[0][0] if rows else None

    def write(self, sql: str, parameters: Parameters = ()) -> None:
        with self.transaction() as connection:
            connection.execute(sql, parameters)

    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction() as connection:
            connection.executemany(sql, rows)

    def cached(self, key: str) -> str | None:
        value: str | None = self.value("SELECT value FROM cache_info WHERE key = ?", (key,))
        return value

    def cache(self, key: str, value: str | None) -> None:
        if value is None:
            self.write("DELETE FROM cache_info WHERE key = ?", (key,))
        else:
            self.write("INSERT OR REPLACE INTO cache_info (key, value) VALUES (?, ?)", (key, value))

    def generation(self) -> tuple[int, int]:
        """Differs from its last value whenever anyone has written since."""
        with self.locked() as connection:
            return connection.pragma("data_version"), connection.total_changes()

    def load_vector_functions(self) -> None:
        with self.locked() as connection:
            if self._has_vector_functions:
                return
            package = importlib.util.find_spec("sqlite_vec")  # importing it would import numpy
            if package is None or package.origin is None:
                raise StoreError("sqlite-vec is not installed. Reinstall agentdb.")
            connection.config(apsw.SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 1)
            try:
                connection.load_extension(str(Path(package.origin).with_name("vec0")))
            finally:
                connection.config(apsw.SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 0)
            self._has_vector_functions = True

    def checkpoint(self) -> None:
        """Move the write-ahead log into the file, so that a plain copy of it is whole."""
        if self.readonly or self.in_memory:
            return
        deadline = time.monotonic() + _CHECKPOINT_SECONDS
        ours = -1
        while time.monotonic() < deadline:
            try:
                busy, frames, moved = self.rows("PRAGMA wal_checkpoint(PASSIVE)")[0]
            except StoreError as error:
                self.notice(f"{error} Until then, a plain copy of it lacks the latest entries.")
                return
            ours = frames if ours < 0 else ours  # later frames are for their writers to move
            if not busy and (moved >= ours or frames < ours):
                return
            time.sleep(0.005)
        self.notice(
            f"Another program is reading {self.path}, so a plain copy of it would lack the latest "
            "entries. Use `agentdb snapshot`, or close that program."
        )

    def scrub(self) -> None:
        """Rewrite the file and empty its log, so that no deleted byte is left in either."""
        with self.locked() as connection:
            connection.execute("VACUUM")
            connection.set_busy_timeout(_CHECKPOINT_SECONDS * 1000)
            try:
                blocked = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").get[0]
            finally:
                connection.set_busy_timeout(BUSY_SECONDS * 1000)
        if blocked:
            raise StoreError(
                f"Not finished: another program holds a read transaction on {self.path}, so the "
                "old pages are still on disk. Close it, and run this command again."
            )

    def _connect(self) -> apsw.Connection:
        path = self.path
        if self.in_memory:
            return apsw.Connection(":memory:")
        if path.is_dir():
            raise InvalidFileError(f"{path} is a folder. Name a file, such as {path}/agent.db.")
        if not self.readonly:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"Cannot create {path.parent}: {error.strerror}.") from error
            return apsw.Connection(str(path))
        if not path.exists():
            raise InvalidFileError(
                f"There is no database at {path}. Start one with `agentdb run` or "
                "`agentdb index`, or name another with --db."
            )
        if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
            # A read-only connection cannot remove the -wal and -shm files that it makes.
            return apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        if not Path(f"{path}-wal").exists():
            return apsw.Connection(f"{path.as_uri()}?immutable=1", flags=flags)
        return apsw.Connection(path.as_uri(), flags=flags)

    def _prepare(self, had_wal: bool) -> None:
        connection = self._connection
        connection.set_busy_timeout(BUSY_SECONDS * 1000)
        connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)  # we have none; run no one's
        connection.config(apsw.SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0)
        version = schema.stored_format(connection, self.path)
        if not (had_wal or self.in_memory) and version:
            self._require_whole_pages()
        if version == schema.FORMAT:
            schema.check(connection, self.path)
        elif self.readonly and not self.in_memory:
            if version == 0:
                raise InvalidFileError(f"{self.path} is empty. Start with `agentdb run`.")
            connection = self._connection = _temporary_copy(connection)
        if not self.readonly:
            self._start_wal(new=version == 0)
        connection.execute("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        if version != schema.FORMAT:
            connection.execute("BEGIN IMMEDIATE")
            # Another process may have done it while this one waited for the lock.
            schema.upgrade(connection, schema.stored_format(connection, self.path))
            schema.check(connection, self.path)
            connection.execute("COMMIT")
            self.checkpoint()
        connection.create_scalar_function("casefold", _casefold, 1, deterministic=True)
        connection.pragma("cache_size", -_CACHE_KB)
        connection.pragma("foreign_keys", True)
        connection.pragma("query_only", self.readonly)

    def _require_whole_pages(self) -> None:
        """SQLite notices missing pages, but reads the rest of a cut one as zeros."""
        if self.path.stat().st_size % self._connection.pragma("page_size"):
            raise apsw.CorruptError("its last page is incomplete")

    def _start_wal(self, *, new: bool) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                if new:
                    self._connection.pragma("auto_vacuum", "incremental")
                self._connection.pragma("journal_mode", "wal")
            except apsw.BusyError:  # SQLite does not wait for this lock by itself
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
            else:
                return


def _casefold(*values: Any) -> str:
    """SQLite's own lower() knows only ASCII."""
    return str(values[0]).casefold()


def _temporary_copy(connection: apsw.Connection) -> apsw.Connection:
    """Reading never changes a file, so an older format is migrated in a private copy."""
    copy = apsw.Connection("")
    copy.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
    with copy.backup("main", connection, "main") as backup:
        backup.step()
    connection.close()
    return copy
