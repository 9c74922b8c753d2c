"""Keep SQLite's locks safe from other code in the same process.

SQLite uses POSIX locks, which belong to the whole process. Python's `sqlite3` is a second copy of
SQLite: it cannot see our locks, and it drops them all when it closes the file. It might then delete
the live write-ahead log, or let two writers in at once.

Linux also has locks that belong to one open file. No other code can drop those, and everyone sees
them. A `LinuxGuard` backs each of SQLite's locks with one. https://sqlite.org/walformat.html
describes the bytes that SQLite locks, and the `-shm` file.
"""

import os
import random
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import ClassVar, NamedTuple

import apsw

from agentdb.base.compat import at_fork, fcntl
from agentdb.store.faults import BUSY_SECONDS, LostLogError


class Watch:
    """Notices when an open database, its log or its -shm file is removed, replaced or cut short.

    Whatever is written to a file that has lost its name would reach no one. This compares inodes.
    """

    def __init__(self, database: Path) -> None:
        self.log = Path(f"{database}-wal")
        self._paths = (database, Path(f"{database}-shm"), self.log)
        self._inodes = [path.stat().st_ino for path in self._paths]

    def require_own_files(self, log_bytes: int = 0) -> None:
        for path, inode in zip(self._paths, self._inodes, strict=True):
            try:
                if path.stat().st_ino != inode:
                    raise LostLogError(f"{path} was replaced")
            except FileNotFoundError:
                raise LostLogError(f"{path} was removed") from None
        if self.log.stat().st_size < log_bytes:
            raise LostLogError(f"{self.log} was cut short")

    def has_only_log(self) -> bool:
        """Whether our log has lost its name, and no one has written to another since."""
        try:
            found = self.log.stat()
        except FileNotFoundError:
            return True
        return found.st_ino != self._inodes[-1] and not found.st_size

    def close(self) -> None:
        """This kind of watch has nothing to close."""


class LinuxWatch(Watch):
    """Compares the names of the open files, in place of their inodes.

    After a `stat`, Linux gives the next write an exact time, which makes each sync a sixth slower.
    """

    def __init__(self, database: Path, file: int, index: int) -> None:
        super().__init__(database)
        self._log = os.open(self.log, os.O_RDONLY)
        self._folder = os.open("/proc/self/fd", os.O_RDONLY)  # saves finding it at each commit
        self._links = [str(descriptor) for descriptor in (file, index, self._log)]
        self._names = self._current_names()

    def require_own_files(self, log_bytes: int = 0) -> None:
        try:
            is_whole = not log_bytes or os.lseek(self._log, 0, os.SEEK_END) >= log_bytes
            if is_whole and self._current_names() == self._names:
                return
        except OSError as error:
            raise LostLogError("other code has closed its files") from error
        super().require_own_files(log_bytes)  # it finds out what has happened
        raise LostLogError(f"{self._paths[0]} was moved")

    def close(self) -> None:
        os.close(self._log)
        os.close(self._folder)

    def _current_names(self) -> list[str]:
        return [os.readlink(link, dir_fd=self._folder) for link in self._links]


class _Bytes(NamedTuple):
    start: int
    length: int = 1


# In the database file.
_IN_USE = _Bytes(0x40000002, 510)  # SQLite's: while anyone shares it, no one deletes the log
_ALL_OF_SQLITES = _Bytes(0x40000000, 512)
_DOOR = _Bytes(0x40000200)  # ours: held while opening or closing
_INSIDE = _Bytes(0x40000201)  # ours: shared by all who have the file open

# In the -shm file.
_CHECKPOINTER = _Bytes(118)  # ours
_WRITER = _Bytes(119)  # ours
_SQLITE_WRITER = _Bytes(120)
_BOTH_WRITERS = _Bytes(119, 2)
_READERS = _Bytes(123, 2)  # SQLite's: while anyone shares them, the log is not moved or reused
_INDEX_IN_USE = _Bytes(128)  # SQLite's: while anyone shares it, no one resets the -shm file

# Of the -shm file's header: a count of commits, the log's length in frames, its salt (which
# changes when the log is reused), and the frames up to which a checkpoint has ended and begun.
_HEADER = struct.Struct("=8xI4xI12x8s56xI28xI")
_FLOCK = struct.Struct("hhqqi4x")
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_CHECKPOINT_FRAMES = 4000  # 8 MB
_CLOSING_SECONDS = 2


class LogState(NamedTuple):
    commits: int = 0
    frames: int = 0
    salt: bytes = b""
    moved: int = 0
    moving: int = 0

    def size(self, page_size: int) -> int:
        """How many bytes the log must have."""
        return self.frames and _LOG_HEADER_BYTES + self.frames * (_FRAME_HEADER_BYTES + page_size)


class Guard:
    """Adds nothing to SQLite's locks: for other systems, and for files that we cannot write."""

    def enter(self) -> bool:
        """Begin opening. Returns whether it is certain that no other agentdb has the file open."""
        return False

    def has_log(self) -> bool:
        """Whether it is certain that the file is in WAL mode."""
        return False

    def attach(self, connection: apsw.Connection) -> None:
        """Call before the connection first reads a file that is in WAL mode."""

    def watch(self, path: Path) -> Watch:
        return Watch(path)

    def opened(self) -> None:
        """Let others open and close the file again."""

    def close(self, connection: apsw.Connection | None, *, keep_log: bool = False) -> None:
        """Unless told to keep it, the last to leave moves the log into the file and deletes it."""
        if connection:
            connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keep_log)
            connection.close()

    def abandon(self) -> None:
        """In a forked child: let go of the parent's files, and leave its locks alone."""

    def log_state(self) -> LogState:
        return LogState()

    def begin_write(self, connection: apsw.Connection) -> LogState:
        """Always follow it with `end_write`. Returns the log's state when the transaction began."""
        connection.execute("BEGIN IMMEDIATE")
        return LogState()

    def committed(self, connection: apsw.Connection) -> None:
        """Keep the log short."""

    def end_write(self) -> None:
        """Let the next writer in."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """No page that a reader might need is overwritten meanwhile."""
        yield

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        """For statements that write, but cannot be part of a transaction."""
        yield

    def checkpoint(self, connection: apsw.Connection, mode: str) -> tuple[int, int, int]:
        """Whether it was blocked, the log's frames, and how many of them are in the file."""
        blocked, frames, moved = connection.execute(f"PRAGMA wal_checkpoint({mode})").get
        return blocked, frames, moved


class LinuxGuard(Guard):
    # Closing our files drops the locks of every other SQLite in this process. While one of them
    # has the database open, one guard stays behind to stand in for them. By the -shm file's path.
    _stand_ins: ClassVar[dict[str, "LinuxGuard"]] = {}
    _own_files: ClassVar[set[int]] = set()

    def __init__(self, path: Path) -> None:
        self._log_path, self._index_path = Path(f"{path}-wal"), f"{path}-shm"
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._own_files.add(self._file)
        self._index = -1

    def enter(self) -> bool:
        _wait_for(self._file, fcntl.F_WRLCK, _DOOR)
        return _lock(self._file, fcntl.F_WRLCK, _INSIDE)

    def has_log(self) -> bool:
        header = os.pread(self._file, 20, 0)
        return header.startswith(b"SQLite format 3\0") and header[18:] == b"\2\2"

    def attach(self, connection: apsw.Connection) -> None:
        _wait_for(self._file, fcntl.F_RDLCK, _IN_USE)
        _lock(self._file, fcntl.F_RDLCK, _INSIDE)
        self._index = os.open(self._index_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        database = os.fstat(self._file)
        with suppress(PermissionError):  # whoever can use the database must be able to use this
            os.fchmod(self._index, database.st_mode & 0o777)
            os.fchown(self._index, database.st_uid, database.st_gid)
        # A crash may have left it stale, so the first user has SQLite rebuild it. SQLite itself
        # would cut it short, which kills a process in which another SQLite has it mapped.
        if _lock(self._index, fcntl.F_WRLCK, _INDEX_IN_USE):
            os.pwrite(self._index, bytes(_HEADER.size), 0)
        _wait_for(self._index, fcntl.F_RDLCK, _INDEX_IN_USE)
        connection.wal_autocheckpoint(0)  # `committed` does it, under our own lock

    def watch(self, path: Path) -> Watch:
        return LinuxWatch(path, self._file, self._index)

    def opened(self) -> None:
        if self._index < 0:  # a file without a log needs no guard
            _lock(self._file, fcntl.F_UNLCK, _INSIDE)
        _lock(self._file, fcntl.F_UNLCK, _DOOR)

    def close(self, connection: apsw.Connection | None, *, keep_log: bool = False) -> None:
        """SQLite cannot see a second SQLite in this process, so we delete the log in its place."""
        is_last = False
        try:
            with suppress(apsw.Error, OSError):  # then the log stays, which is safe
                _wait_for(self._file, fcntl.F_WRLCK, _DOOR, _CLOSING_SECONDS)
                is_last = self._index >= 0 and _lock(self._file, fcntl.F_WRLCK, _INSIDE)
                if connection and is_last and not keep_log:
                    self.checkpoint(connection, "PASSIVE")
            super().close(connection, keep_log=keep_log or self._index >= 0)
        finally:
            with suppress(apsw.Error, OSError):
                self._leave(removing_log=is_last and not keep_log)

    def abandon(self) -> None:
        self._own_files.discard(self._file)
        for descriptor in (self._index, self._file):
            with suppress(OSError):
                os.close(descriptor)
        self._index = self._file = -1

    @classmethod
    def abandon_stand_ins(cls) -> None:
        while cls._stand_ins:
            cls._stand_ins.popitem()[1].abandon()

    def log_state(self) -> LogState:
        try:
            header = os.pread(self._index, _HEADER.size, 0) if self._index >= 0 else b""
        except OSError as error:
            raise LostLogError("other code has closed its files") from error
        return LogState(*_HEADER.unpack(header)) if len(header) == _HEADER.size else LogState()

    def begin_write(self, connection: apsw.Connection) -> LogState:
        while True:
            _wait_for(self._index, fcntl.F_WRLCK, _BOTH_WRITERS)
            before = self.log_state()
            _lock(self._index, fcntl.F_UNLCK, _SQLITE_WRITER)  # SQLite must take that itself
            connection.execute("BEGIN IMMEDIATE")
            # A shared lock keeps writers out too, and beside a shared one we can put our own.
            is_held = _lock(self._index, fcntl.F_RDLCK, _SQLITE_WRITER, fcntl.F_SETLK)
            is_held = is_held and _lock(self._index, fcntl.F_RDLCK, _SQLITE_WRITER)
            if is_held and self.log_state().commits == before.commits:
                return before
            connection.execute("ROLLBACK")  # another program may have slipped in between

    def committed(self, connection: apsw.Connection) -> None:
        if self.log_state().frames >= _CHECKPOINT_FRAMES:
            with suppress(apsw.Error):  # the commit is safe in the log; a later one tries again
                self.checkpoint(connection, "PASSIVE")

    def end_write(self) -> None:
        if self._index >= 0:
            _lock(self._index, fcntl.F_UNLCK, _BOTH_WRITERS)

    @contextmanager
    def reading(self) -> Iterator[None]:
        if self._index < 0:
            yield
        else:
            with _holding(self._index, fcntl.F_RDLCK, _READERS):
                yield

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        with _holding(self._index, fcntl.F_WRLCK, _WRITER):
            yield

    def checkpoint(self, connection: apsw.Connection, mode: str) -> tuple[int, int, int]:
        try:
            if mode != "PASSIVE":
                _wait_for(self._index, fcntl.F_WRLCK, _CHECKPOINTER)
            elif not _lock(self._index, fcntl.F_WRLCK, _CHECKPOINTER):
                return 1, -1, -1  # as SQLite says it
            return super().checkpoint(connection, mode)
        finally:
            _lock(self._index, fcntl.F_UNLCK, _CHECKPOINTER)

    def _leave(self, *, removing_log: bool) -> None:
        if self._index >= 0 and self._has_company():
            _lock(self._file, fcntl.F_UNLCK, _Bytes(_DOOR.start, 2))
            self._replace_stand_in(self)
            return
        try:
            self._replace_stand_in(None)
            if removing_log and _lock(self._file, fcntl.F_WRLCK, _ALL_OF_SQLITES):
                log = self.log_state()
                is_moved = log.frames == log.moved and any(log.salt)
                if is_moved or not (self._log_path.exists() and self._log_path.stat().st_size):
                    self._log_path.unlink(missing_ok=True)
                    Path(self._index_path).unlink()
        finally:
            self._release()

    def _release(self) -> None:
        # Unlocked by hand, since a child that is about to exec may still share our files.
        with suppress(apsw.Error, ValueError):  # it was never opened
            _lock(self._index, fcntl.F_UNLCK, _Bytes(0, 0))  # that is, all of it
        with suppress(apsw.Error, ValueError):
            # This one goes with the file. Else a second SQLite could begin to delete the log under
            # a lock that our closing then drops.
            _lock(self._file, fcntl.F_RDLCK, _IN_USE)
            for others in (_Bytes(0, _IN_USE.start), _Bytes(_DOOR.start, 0)):
                _lock(self._file, fcntl.F_UNLCK, others)
        self.abandon()

    def _replace_stand_in(self, successor: "LinuxGuard | None") -> None:
        if earlier := self._stand_ins.pop(self._index_path, None):
            earlier._release()  # noqa: SLF001 - another of our own class
        if successor:
            self._stand_ins[self._index_path] = successor

    def _has_company(self) -> bool:
        """Whether some SQLite in this process has the database open."""
        ours = os.fstat(self._file)
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with suppress(OSError):
                is_same = os.path.samestat(os.fstat(descriptor), ours)
                if is_same and descriptor not in self._own_files:
                    return True
        return False


def guard_for(path: Path) -> Guard:
    """The best that this system has, for a file that we may write."""
    if _has_open_file_locks():
        return LinuxGuard(path)
    with suppress(FileExistsError):  # SQLite would let everyone read it
        path.touch(0o600, exist_ok=False)
    return Guard()


@cache
def _has_open_file_locks() -> bool:
    """Some sandboxes call themselves Linux, and lack them."""
    if sys.platform != "linux" or fcntl is None:
        return False
    with suppress(OSError), Path("/proc/self/exe").open("rb") as any_file:
        fcntl.fcntl(any_file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 1, 0))
        return True
    return False


def _lock(descriptor: int, kind: int, where: _Bytes, command: int | None = None) -> bool:
    """Take, change or release a lock without waiting. False if another holds it."""
    try:
        fcntl.fcntl(descriptor, command or fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, *where, 0))
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        raise LostLogError(f"its locks no longer work ({error.strerror})") from error
    return True


def _wait_for(descriptor: int, kind: int, where: _Bytes, seconds: float = BUSY_SECONDS) -> None:
    """It polls, because the system's own waiting has no time limit."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not _lock(descriptor, kind, where):
        if time.monotonic() > deadline:
            raise apsw.BusyError("the file is locked")
        time.sleep(pause * (0.5 + _chance.random()))
        pause = min(2 * pause, 0.02)


@contextmanager
def _holding(descriptor: int, kind: int, where: _Bytes) -> Iterator[None]:
    try:
        _wait_for(descriptor, kind, where)
        yield
    finally:
        _lock(descriptor, fcntl.F_UNLCK, where)


_chance = random.SystemRandom()  # it leaves the program's own seeded generator alone
at_fork(after_in_child=LinuxGuard.abandon_stand_ins)
