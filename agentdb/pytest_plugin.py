"""The fixture `agentdb_recording`. pytest loads this in every project, so it imports little."""

import hashlib
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from agentdb.recording.recorder import Recorder, Recording

_NEEDS_THE_KEY = (
    "Unless the test sends them all itself, it replays elsewhere only with AGENTDB_REDACTION_KEY "
    "set to the key that lies beside it."
)
_RECORDER: pytest.StashKey["Recorder"] = pytest.StashKey()
_HAS_PASSED = pytest.StashKey[bool]()
_LONGEST_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--agentdb-record",
        action="store_true",
        help="Let tests with agentdb_recording call their providers, and record them anew.",
    )
    # An option of its own, since one with an optional value would take the path that follows it.
    parser.addoption(
        "--agentdb-record=changed",
        dest="agentdb_record_changed",
        action="store_true",
        help="Likewise, but replay each test up to its first call that has changed.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "agentdb(match=, ignore=, allow_ports=): how a recording is replayed"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A mismatch is the test's failure, even if the test has caught what its client raised."""
    if (recorder := item.stash.get(_RECORDER, None)) is None:
        return (yield)
    try:
        yield
    except Exception:
        _fail_if(recorder.program.stopped)
        raise
    _fail_if(recorder.program.stopped)
    item.stash[_HAS_PASSED] = True


@pytest.fixture(autouse=True)
def _agentdb_recording_first(request: pytest.FixtureRequest) -> None:
    """The test's other fixtures may call a model too."""
    if "agentdb_recording" in request.fixturenames:
        request.getfixturevalue("agentdb_recording")


@pytest.fixture
def agentdb_recording(request: pytest.FixtureRequest) -> Iterator["Recording"]:
    """Serves the test its recorded model calls. With --agentdb-record, records them anew."""
    from agentdb.core import Core
    from agentdb.errors import MismatchError
    from agentdb.host.key import KeyFile
    from agentdb.recording.recorder import NO_CALLS, Recorder
    from agentdb.recording.sockets import only_reaching

    file, only_changed = _file_of(request.node), request.config.getoption("agentdb_record_changed")
    is_recording = only_changed or request.config.getoption("agentdb_record")
    if not (is_recording or file.exists()):
        _fail_if(f"There is no recording at {file}. To make it, run pytest with --agentdb-record.")
    marker = request.node.get_closest_marker("agentdb")
    options: Any = dict(marker.kwargs) if marker else {}
    ports = options.pop("allow_ports", ())
    if unknown := options.keys() - {"match", "ignore"}:
        _fail_if(f"The marker agentdb takes match, ignore and allow_ports, and no {min(unknown)}.")
    with Core.open(":memory:" if is_recording else file, readonly=not is_recording) as core:
        core.host.key_file = KeyFile(file, may_create=True) if is_recording else core.host.key_file
        if is_recording:
            recorder = Recorder(core, "record", options, task=request.node.nodeid)
        else:
            recorder = Recorder(core, "replay", options, run="last")
        request.node.stash[_RECORDER] = recorder
        try:
            with recorder.opened() as recording, ExitStack() as stack:
                patch = stack.enter_context(pytest.MonkeyPatch.context())
                for name, value in recording.env.items():
                    patch.setenv(name, value)
                if only_changed and file.exists():
                    earlier = stack.enter_context(Core.open(file, readonly=True))
                    recorder.program.earlier = Recorder(
                        earlier, "replay", options, run="last"
                    ).replayed()
                if not is_recording:
                    stack.enter_context(only_reaching(recorder.program, recording, ports))
                yield recording
                if is_recording and not recorder.program.calls:
                    _fail_if(request.node.stash.get(_HAS_PASSED, False) and NO_CALLS)
        except MismatchError:
            if request.node.stash.get(_HAS_PASSED, False):  # else it has been reported
                raise
        if is_recording and request.node.stash.get(_HAS_PASSED, False):
            from agentdb.custody.sharing import snapshot

            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := file.with_suffix(".new")).unlink(missing_ok=True)
            snapshot(core, draft, None, None)
            draft.replace(file)
            if core.host.key_file.read():
                warnings.warn(f"{file} holds sealed credentials. {_NEEDS_THE_KEY}", stacklevel=1)


def _fail_if(problem: object) -> None:
    if problem:
        raise pytest.fail.Exception(str(problem), pytrace=False) from None


def _file_of(test: pytest.Item) -> Path:
    name = test.nodeid.partition("::")[2].replace("::", ".")
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    if safe != name:  # two tests must not come to share a file
        safe += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return test.path.parent / "recordings" / test.path.stem / f"{safe}.db"
