"""A file system for SQLite that notes every write and sync, to tell what a power cut leaves."""

from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import apsw


class Write(NamedTuple):
    file: str
    offset: int
    data: bytes | None  # None cuts the file off there


class Sync(NamedTuple):
    file: str
    began: int  # it covers the events before this one


class Disk(apsw.VFS):
    """A test may add events of its own to `events`."""

    def __init__(self):
        self.events = []
        super().__init__("disk", "", makedefault=True)

    def xOpen(self, name, flags):
        return _File(self.events, name, flags)


class _File(apsw.VFSFile):
    def __init__(self, events, name, flags):
        is_kept = flags[0] & (apsw.SQLITE_OPEN_MAIN_DB | apsw.SQLITE_OPEN_WAL) and name
        self._events = events if is_kept else []
        self._name = is_kept and Path(name if isinstance(name, str) else name.filename()).name
        super().__init__("unix", name, flags)

    def xWrite(self, data, offset):
        super().xWrite(data, offset)
        self._events.append(Write(self._name, offset, bytes(data)))

    def xTruncate(self, size):
        super().xTruncate(size)
        self._events.append(Write(self._name, size, None))

    def xSync(self, flags):
        self._events.append(Sync(self._name, len(self._events)))


@contextmanager
def noting_writes():
    disk = Disk()
    try:
        yield disk.events
    finally:
        disk.unregister()


def after_each_cut(events, at_first, chance):
    """For a cut after each event: the files, which have some of their unsynced writes, or none."""
    synced, unsynced = {name: bytearray(data) for name, data in at_first.items()}, []
    for number, event in enumerate(events):
        if isinstance(event, Write):
            unsynced.append((number, event))
        elif isinstance(event, Sync):
            covered = [(n, w) for n, w in unsynced if w.file == event.file and n < event.began]
            unsynced = [pair for pair in unsynced if pair not in covered]
            _apply(covered, synced)
        share = chance.choice([0, 0.5, 0.98]) if isinstance(event, Write) else 0
        files = {name: bytearray(data) for name, data in synced.items()}
        _apply([pair for pair in unsynced if chance.random() < share], files)
        yield events[: number + 1], files


def _apply(writes, files):
    for _, (name, offset, data) in writes:
        content = files.setdefault(name, bytearray())
        content.extend(bytes(max(offset - len(content), 0)))
        content[offset : None if data is None else offset + len(data)] = data or b""
