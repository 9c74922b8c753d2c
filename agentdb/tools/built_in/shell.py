"""The `shell` tool. It is no sandbox: a command can do whatever the user can."""

import contextlib
import os
import select
import signal
import subprocess
import time
from pathlib import Path

from agentdb.base.cancel import Cancel
from agentdb.base.records import new_id
from agentdb.tools.caller import Caller, built_in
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
)
_MARK = "AGENTDB_SHELL_CALL"
_SPARE_BYTES = 65_536  # kept beyond the limit, so that a key on the border is seen whole


@built_in(protected=True)
def shell(caller: Caller, command: str) -> str:
    """Run a shell command in the workspace. Returns its output and any exit code but 0."""
    host = caller.host
    settings, mark = host.config.shell, new_id()
    env = {name: os.environ[name] for name in _PASSED if name in os.environ}
    env |= {name: host.env[name] for name in settings.pass_env if name in host.env}
    with subprocess.Popen(
        command,
        shell=True,
        cwd=host.root,
        env=env | {_MARK: mark},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            limit = host.config.limits.tool_result_bytes + _SPARE_BYTES
            output, finished = _collect(process, settings.timeout_seconds, limit, caller.cancel)
        finally:
            _end_descendants(process.pid, mark)
    if not finished and caller.cancel.is_set():
        raise ToolError(f"The command was ended, since the run was stopped. Its output:\n{output}")
    if not finished:
        raise ToolError(
            f"The command was ended at its time limit of {settings.timeout_seconds:g} seconds "
            f"(shell.timeoutSeconds). Its output:\n{output}"
        )
    return f"Exit code {process.returncode}.\n{output}" if process.returncode else output


def _collect(
    process: "subprocess.Popen[bytes]", seconds: float, limit: int, cancel: Cancel
) -> tuple[str, bool]:
    """Reads until the command exits, not until the pipe closes: a child may hold that open."""
    assert process.stdout is not None
    deadline, output, watched = time.monotonic() + seconds, bytearray(), [process.stdout.fileno()]
    exited = False
    while time.monotonic() < deadline and not cancel.is_set():
        exited = process.poll() is not None
        if select.select(watched, [], [], 0 if exited else 0.005)[0]:
            chunk = os.read(watched[0], 65_536)
            output += chunk[: max(limit - len(output), 0)]
            watched = watched if chunk else []
        elif exited:
            break
    text = output.decode(errors="replace")
    if len(output) >= limit:  # its last word may be half of a key, which no pattern would match
        text = text[: max(text.rfind(" "), text.rfind("\n"), len(text) - _SPARE_BYTES)]
    return text, exited


def _end_descendants(group: int, mark: str) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    # A daemon leaves the group but keeps its environment. Only Linux lets us look there.
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in environment.read_bytes():
                os.kill(int(environment.parent.name), signal.SIGKILL)
