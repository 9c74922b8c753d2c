"""Learn what confinement has refused a program, since Landlock tells nobody.

seccomp shows us each attempt to write or connect, and we let it go on to Landlock:
https://man7.org/linux/man-pages/man2/seccomp_unotify.2.html
"""

import ctypes
import os
import platform
import queue
import select
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentdb.base.compat import fcntl


class _Machine(NamedTuple):
    """The numbers of its system calls."""

    architecture: int
    seccomp: int
    connect: int
    openat: int
    mkdirs: tuple[int, ...]
    with_a_folder: tuple[int, ...]  # others that change one, and take it before the path
    with_a_path: tuple[int, ...] = ()


_MACHINES = {
    "x86_64": _Machine(0xC000003E, 317, 42, 257, (83, 258), (258, 263, 264, 316), (82, 83, 84, 87)),
    "aarch64": _Machine(0xC00000B7, 277, 203, 56, (34,), (34, 35, 38, 276)),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _THIRD_ARGUMENT = 0, 4, 32
_ALLOW, _NOTIFY, _SET_FILTER, _WITH_A_PATIENT_LISTENER = 0x7FFF0000, 0x7FC00000, 1, 8 | 32
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_WORKING_FOLDER, _LONGEST_PATH, _MOST_KEPT = -100, 4096, 50


def system_call(number: int, *arguments: int | bytes) -> int:
    given = (ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments))
    if (result := int(ctypes.CDLL(None, use_errno=True).syscall(*given))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Refusals:
    def __init__(self, writable: Sequence[Path], ports: Sequence[int]) -> None:
        self.found: dict[str, str] = {}  # for each, the flag that would allow it
        self._writable, self._ports = writable, ports
        self._machine = _MACHINES.get(platform.machine())
        # Started here, since a thread that a confined one starts is confined too.
        self._listener: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="agentdb refusals", daemon=True).start()

    def watch_this_thread(self) -> None:
        """Where the system cannot do that, nothing is found."""
        listener = None
        with suppress(OSError):
            if machine := self._machine:
                code = ctypes.create_string_buffer(filter := _filter_for(machine))
                program = struct.pack("HP", len(filter) // 8, ctypes.addressof(code))
                listener = system_call(
                    machine.seccomp, _SET_FILTER, _WITH_A_PATIENT_LISTENER, program
                )
        self._listener.put(listener)

    def _listen(self) -> None:
        if (listener := self._listener.get()) is None:
            return
        (waiting := select.poll()).register(listener, select.POLLIN)
        while waiting.poll()[0][1] & select.POLLIN:  # until the last of its processes has ended
            with suppress(OSError):  # that one was killed meanwhile
                fcntl.ioctl(listener, _RECEIVE, received := bytearray(_NOTIFICATION.size))
                id, process, _, number, _, _, *arguments = _NOTIFICATION.unpack(received)
                with suppress(OSError, ValueError, OverflowError, struct.error):
                    if len(self.found) < _MOST_KEPT:
                        self._look_at(process, number, arguments)
                fcntl.ioctl(listener, _SEND, struct.pack("QqiI", id, 0, 0, _GO_ON))
        os.close(listener)

    def _look_at(self, process: int, number: int, arguments: list[int]) -> None:
        assert self._machine is not None
        machine, folder = self._machine, ctypes.c_int(arguments[0]).value
        if number in machine.with_a_path:
            folder, arguments = _WORKING_FOLDER, [0, *arguments]
        with Path(f"/proc/{process}/mem").open("rb", buffering=0) as memory:
            data = os.pread(memory.fileno(), _LONGEST_PATH, arguments[1])
        if number == machine.connect:
            family, port = struct.unpack_from("H", data)[0], struct.unpack_from("!H", data, 2)[0]
            if family in (socket.AF_INET, socket.AF_INET6) and port and port not in self._ports:
                raw = data[4:8] if family == socket.AF_INET else data[8:24]
                what = f"reaching port {port} of {socket.inet_ntop(family, raw)}"
                self.found[what] = f"--allow-port {port}"
            return
        base = f"/proc/{process}/" + ("cwd" if folder == _WORKING_FOLDER else f"fd/{folder}")
        named = Path(base, os.fsdecode(data.partition(b"\0")[0]))
        is_opened, is_made = number == machine.openat, number in machine.mkdirs
        path = named.resolve() if is_opened else named.parent.resolve() / named.name
        is_idle = path.exists() if is_made else not (is_opened or path.exists())
        if is_idle or "__pycache__" in path.parts or not path.parent.exists():
            return
        if not any(path.is_relative_to(each) for each in (*self._writable, Path("/proc"))):
            allowed = path if is_opened and path.exists() else path.parent
            self.found[f"writing to {path}"] = f"--allow-write {allowed}"


def _filter_for(machine: _Machine) -> bytes:
    """It notifies of those calls, and of `openat` if that is for writing."""
    watched = (machine.connect, *machine.with_a_folder, *machine.with_a_path)
    count = len(watched)
    lines = [  # each jump gives the number of lines to skip if it holds, and if it does not
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 0, count + 4, machine.architecture),
        (_LOAD, 0, 0, _NUMBER),
        *((_IF_EQUAL, count + 3 - n, 0, number) for n, number in enumerate(watched)),
        (_IF_EQUAL, 0, 2, machine.openat),
        (_LOAD, 0, 0, _THIRD_ARGUMENT),
        (_IF_ANY_BIT, 1, 0, os.O_WRONLY | os.O_RDWR),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    return b"".join(struct.pack("HBBI", *line) for line in lines)
