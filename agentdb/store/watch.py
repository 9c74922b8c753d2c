"""Notice when an open database, its log or its -shm file is removed, replaced or cut short.

Whatever is written to a file that has lost its name would reach no one.
"""

import os
from pathlib import Path

from agentdb.store.faults import LostLogError


class Watch:
    """By asking for each path's inode."""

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
        """It has nothing open."""


class LinuxWatch(Watch):
    """By asking for each open file's name.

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
