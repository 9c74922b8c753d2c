"""Have the kernel keep a program from writing outside some folders and reaching other ports.

This is Linux's Landlock: https://docs.kernel.org/userspace-api/landlock.html
"""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from agentdb.base.coroutines import on_a_thread
from agentdb.errors import UsageError
from agentdb.recording.refusals import Refusals, system_call

T = TypeVar("T")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_RULE, _PORT_RULE, _NO_NEW_PRIVILEGES = 1, 1, 2, 38
_WRITE_FILE, _TRUNCATE, _CHANGE_FOLDER = 1 << 1, 1 << 14, 0b11_1111_1111 << 4
_REACH_SOCKET, _CONNECT_TCP, _SEND_UDP, _KEEP_TO_ITSELF = 1 << 16, 1 << 1, 1 << 3, 0b11
# The versions of Landlock that brought these.
_WITH_PORTS, _WITH_SCOPES, _WITH_SOCKETS, _WITH_UDP = 4, 6, 9, 10
_DEVICES = ("null", "zero", "full", "tty", "ptmx", "pts", "stdout", "stderr")


def require_support() -> None:
    if _version() < _WITH_PORTS:
        raise UsageError(
            "This system cannot confine the program, which takes Linux 6.7 or later with Landlock. "
            "To let it write anywhere and reach the network, add --unconfined."
        )


class Confinement:
    def __init__(self, writable: Iterable[Path], ports: Sequence[int]) -> None:
        devices = (Path("/dev", name) for name in _DEVICES)
        self._writable = [
            real for path in (*writable, *devices) if (real := path.resolve()).exists()
        ]
        self._ports = ports
        self.refusals = Refusals(self._writable, ports)

    def start(self, spawn: Callable[[], T]) -> T:
        """The limits are a thread's, and pass to the processes that it starts."""

        def confined() -> T:
            ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
            self._restrict_this_thread()
            self.refusals.watch_this_thread()
            return spawn()

        started: T = on_a_thread(confined)
        return started

    def _restrict_this_thread(self) -> None:
        version = _version()
        of_files = _WRITE_FILE | _TRUNCATE | (_REACH_SOCKET if version >= _WITH_SOCKETS else 0)
        of_ports = _CONNECT_TCP | (_SEND_UDP if version >= _WITH_UDP else 0)
        scopes = _KEEP_TO_ITSELF if version >= _WITH_SCOPES else 0
        handled = struct.pack("QQQ", of_files | _CHANGE_FOLDER, of_ports, scopes)
        ruleset = system_call(_CREATE_RULESET, handled, len(handled), 0)
        try:
            for path in self._writable:
                descriptor = os.open(path, os.O_PATH)
                is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
                rule = struct.pack(
                    "=Qi", of_files | (_CHANGE_FOLDER if is_folder else 0), descriptor
                )
                with suppress(OSError):  # some special files take no rule
                    system_call(_ADD_RULE, ruleset, _PATH_RULE, rule, 0)
                os.close(descriptor)
            for port in self._ports:
                system_call(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("QQ", of_ports, port), 0)
            system_call(_RESTRICT_SELF, ruleset, 0)
        finally:
            os.close(ruleset)


def _version() -> int:
    with suppress(OSError):
        return system_call(_CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    return 0
