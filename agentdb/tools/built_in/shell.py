"""The `shell` tool. It is no sandbox: a command can do whatever the user can."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

from agentdb.base.cancel import Cancel
from agentdb.base.records import new_id
from agentdb.tools.caller import CallingRun, built_in
from agentdb.tools.definition import ToolError

# A list of what passes, since a credential can have any name.
_PASSED = (
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "LANG",
    "LC_ALL",
    "TZ",
    "TMPDIR",
    "VIRTUAL_ENV",
    *("SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "USERPROFILE"),  # on Windows
)
_MARK = "AGENTDB_SHELL_CALL"
_SPARE_BYTES = 65_536  # kept beyond the limit, so that a key on the border is seen whole


@built_in(protected=True, in_workspace=True)
def shell(caller: CallingRun, command: str) -> str:
    """Run a shell command in the workspace. Returns its output and any exit code but 0."""
    host = caller.host
    settings, mark = host.config.shell, new_id()
    env = {name: os.environ[name] for name in _PASSED if name in os.environ}
    env |= {name: host.env[name] for name in settings.pass_env if name in host.env}
    with (
        caller.changes.watching_project(),
        subprocess.Popen(
            command,
            shell=True,
            cwd=host.root,
            env=env | {_MARK: mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        collected = _Output(process, host.config.limits.tool_result_bytes + _SPARE_BYTES)
        try:
            finished = _wait_for(process, settings.timeout_seconds, caller.cancel)
        finally:
            _end_descendants(process.pid, mark)
        output = collected.text()
    if not finished and caller.cancel.is_set():
        raise ToolError(f"The command was ended, since the run was stopped. Its output:\n{output}")
    if not finished:
        raise ToolError(
            f"The command was ended at its time limit of {settings.timeout_seconds:g} seconds "
            f"(shell.timeoutSeconds). Its output:\n{output}"
        )
    return f"Exit code {process.returncode}.\n{output}" if process.returncode else output


class _Output:
    """Read on a thread, since Windows cannot wait for a pipe with a time limit."""

    def __init__(self, process: "subprocess.Popen[bytes]", limit: int) -> None:
        assert process.stdout is not None
        self._data, self._limit = bytearray(), limit
        pipe = os.dup(process.stdout.fileno())
        self._reader = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._reader.start()

    def text(self) -> str:
        self._reader.join(1)  # a child that we could not end may hold the pipe open
        text = self._data.decode(errors="replace")
        if len(self._data) >= self._limit:  # its last word may be half of a key
            text = text[: max(text.rfind(" "), text.rfind("\n"), len(text) - _SPARE_BYTES)]
        return text

    def _read(self, pipe: int) -> None:
        try:
            while chunk := os.read(pipe, 65_536):
                self._data += chunk[: max(self._limit - len(self._data), 0)]
        finally:
            os.close(pipe)


def _wait_for(process: "subprocess.Popen[bytes]", seconds: float, cancel: Cancel) -> bool:
    """Whether it exited by itself."""
    deadline = time.monotonic() + seconds
    while process.poll() is None:
        if time.monotonic() > deadline or cancel.is_set():
            return False
        time.sleep(0.002)
    return True


def _end_descendants(group: int, mark: str) -> None:
    if not hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(group)], capture_output=True)
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    # A daemon leaves the group but keeps its environment. Only Linux lets us look there.
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in environment.read_bytes():
                os.kill(int(environment.parent.name), signal.SIGKILL)
