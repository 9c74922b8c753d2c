"""Execute the caller's command under a recording. The file never supplies one."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from agentdb.errors import MismatchError, UsageError
from agentdb.recording.recorder import ProgramEnded, Recorder
from agentdb.runs.stops import Paused, interrupted

_GRACE_SECONDS = 3  # for a program to end by itself, once its calls are refused


def execute(recorder: Recorder, command: Sequence[str], stdout: IO[Any] | None) -> tuple[str, int]:
    """The run's id, and the command's exit code as a shell would give it."""
    if not shutil.which(command[0]):
        raise UsageError(f'"{command[0]}" is no program that can be executed here.')
    with suppress(ProgramEnded, Paused), recorder.opened() as recording:
        run_id, words = recording.run_id, list(command)
        for name, url in recorder.base_urls.items():
            words = [word.replace(f"{{{name}}}", url) for word in words]
        with (
            subprocess.Popen(words, env=os.environ | recording.env, stdout=stdout) as process,
            _passing_on_signals(process) as signalled,
        ):
            code = _wait_for(process, recorder)
        if code < 0:
            code, cause = 128 - code, signal.strsignal(-code)
            raise interrupted(f"The command was ended by a signal ({cause}).")
        if signalled:
            raise interrupted()
        if code:
            raise ProgramEnded(f"The command exited with code {code}.")
    return run_id, code


def _wait_for(process: subprocess.Popen[bytes], recorder: Recorder) -> int:
    """A program that has parted from its record may ask again for ever."""
    while not isinstance(recorder.program.stopped, MismatchError):
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.2)
    for stop in (process.terminate, process.kill):
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_GRACE_SECONDS)
        stop()
    return process.wait()


@contextmanager
def _passing_on_signals(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """The program decides when to stop. We outlive it, to write down how its run ended."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGINT and _is_in_the_foreground():
            return  # the terminal has sent it to both, and an interactive program may go on
        received.append(number)
        process.send_signal(number)

    numbers = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
    before = {
        n: signal.signal(n, pass_on) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    if not hasattr(os, "tcgetpgrp"):  # a console of Windows' sends Ctrl-C to all its processes
        return True
    for stream in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False
