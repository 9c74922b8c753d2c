"""Open a file: refuse what is not ours, recover after a crash, and create or migrate the schema."""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import apsw

from agentdb.errors import InvalidFileError, UsageError
from agentdb.store import schema
from agentdb.store.faults import BUSY_SECONDS, LostLogError
from agentdb.store.guard import Guard, Watch, guard_for
from agentdb.store.log import Log

MEMORY = ":memory:"
SCRATCH = ""  # SQLite's name for a file that has no name, and vanishes with its process

_CACHE_KB = 24_000  # at most; ids are random, so their indexes are read all over
_CACHED_STATEMENTS = 512
_PAGE_BYTES = 2048  # a commit writes a page of each index, and a step's text wastes less of one
_READ_ONLY = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
_TAIL = "SELECT max(seq), hash FROM entries"


class OpenFile(NamedTuple):
    """A connection, the guard of its locks and, if it writes to a file, the watch over that."""

    connection: apsw.Connection
    guard: Guard
    watch: Watch | None = None
    page_size: int = 0
    renamed: Sequence[str] = ()  # by a migration: the user's own tables, views and indexes
    format: int = schema.FORMAT
    log: Log | None = None

    def close(self, *, keep_log: bool = False) -> None:
        if self.log:
            self.log.close()
        self.guard.close(self.connection, keep_log=keep_log)
        if self.watch:
            self.watch.close()

    def require_own_files(self, log_bytes: int = 0) -> None:
        if self.watch:
            self.watch.require_own_files(log_bytes)

    def salvage(self) -> None:
        """We can still read a log that was removed, so move it into the file, if that is safe."""
        with suppress(apsw.Error, OSError):
            if self.watch and self.watch.has_only_log():
                self.guard.checkpoint(self.connection, "PASSIVE")


def open_unnamed(name: str, original: apsw.Connection | None = None) -> OpenFile:
    """A database that no one else can open: empty, or a copy of `original`."""
    connection = _configured(_connect(name, apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE))
    if original:
        with connection.backup("main", original, "main") as backup:
            backup.step()
    else:
        connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = incremental")
    with connection:
        schema.upgrade(connection, Path(name))
    _finish(connection, readonly=False)
    return OpenFile(connection, Guard())


def open_file(path: Path, *, readonly: bool) -> OpenFile:
    if path.is_dir():
        raise InvalidFileError(f"{path} is a folder. Name a file, such as {path}/agent.db.")
    if readonly and not path.exists():
        raise InvalidFileError(
            f"There is no database at {path}. Start one with `agentdb run` or "
            "`agentdb index`, or name another with --db."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent.name == ".agentdb" and not path.exists():
            _hide_from_git(path.parent)
    except OSError as error:
        raise UsageError(f"Cannot create {path.parent}: {error.strerror}.") from error
    real = path.resolve()  # SQLite puts the log beside the file that a link leads to
    if os.access(real.parent, os.W_OK) and (os.access(real, os.W_OK) or not real.exists()):
        return _open_writable(path, real, readonly)
    if not readonly:
        raise apsw.ReadOnlyError("it is read-only")  # SQLite would leave read-only side files
    has_log = Path(f"{real}-wal").exists()
    uri = real.as_uri() if has_log else f"{real.as_uri()}?immutable=1"
    connection = _configured(_connect(uri, _READ_ONLY))
    try:
        _prepare_to_read(connection, path, version := _checked_format(connection, path, has_log))
    except BaseException:
        connection.close()
        raise
    return OpenFile(connection, Guard(), format=version)


def _hide_from_git(folder: Path) -> None:
    """Have git ignore the file. Else `git add -A` publishes it, and `git clean -fd` deletes it."""
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
        file.write("/.gitignore\n*.db\n*.db-*\n")


def _open_writable(path: Path, real: Path, readonly: bool) -> OpenFile:
    """For reading too: a read-only connection cannot remove the side files that it makes."""
    index, log = Path(f"{real}-shm"), Path(f"{real}-wal")
    guard, connection, had_log = guard_for(real), None, True
    try:
        is_first = guard.enter()
        if is_first and not real.stat().st_size:  # they belong to a file that was deleted
            index.unlink(missing_ok=True)
            log.unlink(missing_ok=True)
        had_log = log.exists()
        if not is_first and guard.has_log() and not (had_log and index.exists()):
            raise LostLogError(f"another process has it open, but {log} or {index} is gone")
        _make_writable(index, log)
        if is_first and not guard.has_log() and had_log and log.stat().st_size:
            raise _foreign_log(real, log)
        if not (readonly or guard.has_log()):
            _start_log(path, had_log)
        connection = _configured(_connect(str(real), apsw.SQLITE_OPEN_READWRITE))
        if guard.has_log():
            guard.attach(connection)
        if is_first and had_log and _may_be_restored(real, log):
            _require_matching_log(connection, real, log)
        version = _checked_format(connection, path, had_log)
        renamed = []
        if readonly:
            _prepare_to_read(connection, path, version)
        else:
            renamed, version = _prepare_to_write(connection, guard, path, version), schema.FORMAT
        if is_first and had_log:  # after a crash: make a plain copy whole again
            with suppress(apsw.FullError, apsw.IOError):  # it can be read from a full disk
                guard.checkpoint(connection, "PASSIVE")
        watch = None if readonly else guard.watch(real)
        guard.opened()
        page_size, own_log = connection.pragma("page_size"), None
        if not readonly and connection.pragma("journal_mode") == "wal":
            connection.pragma("synchronous", "NORMAL")  # `Durability` syncs the commits
            own_log = Log(connection, guard)
        return OpenFile(connection, guard, watch, page_size, renamed, version, own_log)
    except BaseException:
        guard.close(connection, keep_log=had_log)  # that log may not be ours to apply
        raise


def _connect(name: str, flags: int) -> apsw.Connection:
    # apsw forgets a statement once it has executed so many others. A short run has over 100.
    return apsw.Connection(name, flags=flags, statementcachesize=_CACHED_STATEMENTS)


def _configured(connection: apsw.Connection) -> apsw.Connection:
    connection.set_busy_timeout(BUSY_SECONDS * 1000)
    connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)
    connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)  # we have none; run no one's
    connection.config(apsw.SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0)
    connection.create_scalar_function("casefold", _casefold, 1, deterministic=True)
    return connection


def _casefold(*values: object) -> str:
    """SQLite's own lower() knows only ASCII."""
    return str(values[0]).casefold()


def _checked_format(connection: apsw.Connection, path: Path, had_log: bool) -> int:
    with connection:  # one view of the file, though another process may be migrating it
        version = schema.stored_format(connection, path)
        # SQLite notices missing pages, but reads the rest of a cut one as zeros.
        if version and not had_log and path.stat().st_size % connection.pragma("page_size"):
            raise apsw.CorruptError("its last page is incomplete")
        if version:
            schema.check(connection, path)
    # On macOS, only `fullfsync` gets a commit past the drive's own cache.
    connection.execute("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
    return version


def _prepare_to_read(connection: apsw.Connection, path: Path, version: int) -> None:
    if version == 0:
        raise InvalidFileError(f"{path} is empty. Start with `agentdb run`.")
    if version < schema.FORMAT:
        schema.overlay(connection, version)
    _finish(connection, readonly=True)


def _prepare_to_write(
    connection: apsw.Connection, guard: Guard, path: Path, version: int
) -> list[str]:
    _finish(connection, readonly=False)
    renamed = []
    if version < schema.FORMAT:
        try:
            guard.begin_write(connection)
            renamed = schema.upgrade(connection, path)
            connection.execute("COMMIT")
        finally:
            guard.end_write()
        guard.checkpoint(connection, "PASSIVE")
    return renamed


def _finish(connection: apsw.Connection, *, readonly: bool) -> None:
    connection.pragma("secure_delete", True)
    connection.pragma("cache_size", -_CACHE_KB)
    connection.pragma("foreign_keys", True)
    connection.pragma("query_only", readonly)


def _start_log(path: Path, had_log: bool) -> None:
    """On a connection of its own, since a guard's locks would block the change of mode."""
    with closing(_configured(apsw.Connection(str(path)))) as connection:
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_log)
        is_new = _checked_format(connection, path, had_log) == 0
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                if is_new:
                    connection.pragma("page_size", _PAGE_BYTES)
                connection.pragma("auto_vacuum", "incremental")
                connection.pragma("journal_mode", "wal")
            except apsw.BusyError:  # SQLite does not wait for this lock by itself
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
            else:
                return


def _make_writable(*side_files: Path) -> None:
    """SQLite gives them the database's mode, and they keep it when the database's changes."""
    for file in side_files:
        if not os.access(file, os.W_OK):
            with suppress(OSError):
                file.chmod(file.stat().st_mode | 0o200)


def _may_be_restored(file: Path, log: Path) -> bool:
    """Whether the file has changed since a dead process last wrote to its log."""
    try:
        return bool(log.stat().st_size) and file.stat().st_ctime_ns >= log.stat().st_mtime_ns
    except FileNotFoundError:
        return False


def _require_matching_log(connection: apsw.Connection, file: Path, log: Path) -> None:
    """SQLite would apply a crashed file's log to a backup that was copied over that file."""
    seq, head = None, None
    with (
        suppress(apsw.Error),  # a checkpoint that was cut short leaves it unreadable by itself
        closing(apsw.Connection(f"{file.as_uri()}?immutable=1", flags=_READ_ONLY)) as alone,
    ):
        seq, head = _configured(alone).execute(_TAIL).get
    with suppress(apsw.CorruptError, apsw.SQLError, apsw.NotADBError):
        if schema.stored_format(connection, file) == 0:
            return
        if head and connection.execute(_TAIL).get == (seq, head):
            return
        is_extended = connection.execute(
            "SELECT count(*) = coalesce(max(seq), 0) "
            "AND (SELECT hash FROM entries WHERE seq = ?) IS ? FROM entries",
            (seq, head),
        ).get
        if is_extended and connection.execute("PRAGMA integrity_check(1)").get == "ok":
            return
    raise _foreign_log(file, log)


def _foreign_log(file: Path, log: Path) -> InvalidFileError:
    return InvalidFileError(
        f"{log} does not belong to {file}, and would damage it. If you have restored that file "
        f"from a backup, delete {log.name} and {file.name}-shm."
    )
