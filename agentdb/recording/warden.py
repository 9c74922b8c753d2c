"""End a program whose recorder is killed, so that it cannot go on beside a resume.

No code of the recorder's runs then, so this file is run as a process of its own. It waits on a pipe
that only the recorder holds, and imports nothing of the package, so as to cost next to nothing.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def ending_with_us(pid: int) -> Iterator[None]:
    if os.name != "posix":
        yield
        return
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of Ctrl-C
    ) as warden:
        try:
            yield
        finally:
            warden.kill()


def _end_with_descendants(pid: int) -> None:
    """All are stopped first, so that none starts another, or loses its parent before it is seen."""
    found: set[int] = set()
    new = {pid}
    try:
        while new:
            _send(signal.SIGSTOP, new)
            found |= new
            new = {child for child, parent in _parents() if parent in found} - found
    finally:
        _send(signal.SIGKILL, found)


def _send(number: int, pids: set[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _parents() -> Iterator[tuple[int, int]]:
    """Each process, with its parent. Without Linux's /proc, only the program itself is ended."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            yield (
                int(folder.name),
                int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]),
            )


if __name__ == "__main__":
    sys.stdin.read()
    _end_with_descendants(int(sys.argv[1]))
