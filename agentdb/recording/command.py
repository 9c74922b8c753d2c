"""Execute the caller's command under a recording. The file never supplies one."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from agentdb.errors import MismatchError, UsageError
from agentdb.host.listener import Listener
from agentdb.recording.confinement import Confinement, require_support
from agentdb.recording.recorder import ProgramEnded, Recorder, Recording
from agentdb.recording.refusals import Refusals
from agentdb.recording.scratch import Scratch, caches
from agentdb.recording.surroundings import recorded_surroundings, surroundings_of, with_commit
from agentdb.recording.warden import ending_with_us
from agentdb.runs.record import last_attempt_of, lineage_of
from agentdb.runs.stops import Paused, interrupted
from agentdb.workspace.keeping import Keeper
from agentdb.workspace.listing import TooLargeError

_MOST_REPORTED = 8
_GRACE_SECONDS = 3  # for a program to end by itself, once its calls are refused


class Leeway(NamedTuple):
    """What a replay may do besides."""

    allow_write: Sequence[Path] = ()
    allow_port: Sequence[int] = ()
    unconfined: bool = False


def execute(
    recorder: Recorder, command: Sequence[str], leeway: Leeway, stdout: IO[Any] | None
) -> tuple[str, int]:
    """The run's id, and the command's exit code as a shell would give it."""
    if not (program := shutil.which(command[0])):  # on Windows, it may add .cmd
        raise UsageError(f'"{command[0]}" is no program that can be executed here.')
    core, words = recorder.core, [str(Path(program).absolute()), *command[1:]]
    _replay_if_it_has_ended(recorder)
    is_confined = recorder.mode == "replay" and not leeway.unconfined
    if is_confined:
        require_support()
    elif recorder.mode != "replay" and any(leeway):
        raise UsageError("Only a replay is confined, so only it takes --allow-… or --unconfined.")
    for path in (path for path in leeway.allow_write if not path.exists()):
        raise UsageError(f"There is no {path}. Give --allow-write a file or a folder that exists.")
    with ExitStack() as held, suppress(ProgramEnded, Paused):
        scratch = _scratch_for(recorder, leeway, held)
        root, env, cwd = core.host.root.resolve(), dict(os.environ), None
        if scratch:
            root, cwd = scratch.project, scratch.working_folder
            words = list(map(scratch.moved, words))
            env = {name: scratch.moved(value) for name, value in env.items()}
            env |= scratch.env | {"PWD": str(cwd)}
        place = surroundings_of(root, env)
        with (
            recorder.opened(
                place if recorder.mode == "replay" else with_commit(place)
            ) as recording,
            ExitStack() as running,
        ):
            run_id, env = recording.run_id, env | recording.env
            for name, url in recorder.base_urls.items():
                words = [word.replace(f"{{{name}}}", url) for word in words]
            spawn = partial(_start, words, env=env, cwd=cwd, stdout=stdout)
            if is_confined and scratch:
                confinement = _confinement_of(scratch, recording, leeway)
                running.callback(_report, confinement.refusals, core.host.listener)
                spawn = partial(confinement.start, spawn)
            elif recorder.program.live:
                keeper = Keeper(core.host, core.journal, run_id, recorder.program.vault)
                running.enter_context(keeper.watching_all_along(root))
            with (
                spawn() as process,
                _passing_on_signals(process) as signalled,
                ending_with_us(process.pid),
            ):
                if scratch and recorder.program.live:
                    held.pop_all()  # a fork's files are its result
                    running.callback(core.host.listener.notice, f"The fork's files are in {root}")
                code = _wait_for(process, recorder)
            if code < 0:
                code, cause = 128 - code, signal.strsignal(-code)
                raise interrupted(f"The command was ended by a signal ({cause}).")
            if signalled:
                raise interrupted()
            if code:
                raise ProgramEnded(f"The command exited with code {code}.")
    if recorder.mode == "replay" and (problem := recorder.problem()):  # a signal has cut it short
        raise problem
    return run_id, code or int(not recorder.program.calls and recorder.mode == "record")


def _replay_if_it_has_ended(recorder: Recorder) -> None:
    if recorder.mode == "resume":
        record = last_attempt_of(recorder.core.journal, recorder.run_id)
        if record.status == "completed":
            recorder.core.host.listener.info("That run is complete already, so this replays it.")
            recorder.mode, recorder.run_id = "replay", record.id


def _scratch_for(recorder: Recorder, leeway: Leeway, held: ExitStack) -> Scratch | None:
    """A replay and a fork work in a copy of the project. So does a fork that is resumed."""
    core, is_replay = recorder.core, recorder.mode == "replay"
    line = lineage_of(core.journal, recorder.run_id)
    is_fork = recorder.mode == "fork" or any(r.facts.fork_of and not r.facts.resumes for r in line)
    if not (is_replay or is_fork):
        return None
    then = next(iter(recorded_surroundings(core.journal, recorder.run_id)), None)
    try:
        scratch = Scratch(core, then)
    except TooLargeError as error:
        if leeway.unconfined:
            core.host.listener.notice(f"The program works in the project itself: {error}")
            return None
        raise UsageError(f"The program needs a copy of its folder, but {error}") from None
    held.callback(scratch.remove)
    scratch.copy_project(recorder.run_id, is_unconfined=not is_replay or leeway.unconfined)
    if is_replay and not leeway.unconfined:
        scratch.copy_home()
    return scratch


def _confinement_of(scratch: Scratch, recording: Recording, leeway: Leeway) -> Confinement:
    shared = [*caches(), Path("/dev/shm")]  # the last is for semaphores
    guarded = (Path.cwd(), Path.home())
    shared = [each for each in shared if not any(p.is_relative_to(each) for p in guarded)]
    relay = urlsplit(recording.openai_base_url).port or 0
    return Confinement([scratch.folder, *shared, *leeway.allow_write], [relay, *leeway.allow_port])


def _report(refusals: Refusals, listener: Listener) -> None:
    for what, flag in list(refusals.found.items())[:_MOST_REPORTED]:
        listener.notice(f"Confinement kept the program from {what}. To allow that, add {flag}")
    if refusals.found:
        listener.notice("--unconfined lifts all limits of a replay.")


def _start(words: list[str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(words, **options)
    except OSError as error:
        raise UsageError(f"Cannot execute {words[0]}: {error.strerror}.") from error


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
