"""Where the tests run, and in which order, so that the suite is quick."""

import gc
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import coverage
import pytest

_MEMORY, _ROOM = "/dev/shm", 4 * 2**30
_MOST_WORKERS = 5


def pytest_configure():
    gc.set_threshold(50_000)  # as the command does
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin in every process
    if _memory_has_room():  # there, a commit waits for no disk
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _MEMORY)


def _memory_has_room():
    if not os.access(_MEMORY, os.W_OK):
        return False
    found = os.statvfs(_MEMORY)
    return found.f_bavail * found.f_frsize >= _ROOM and not found.f_flag & os.ST_NOEXEC


@pytest.fixture
def tmp_path(tmp_path, request):
    if request.node.get_closest_marker("on_disk"):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder).resolve()
    else:
        yield tmp_path


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since tests also wait."""
    return min((os.cpu_count() or 1) + 1, _MOST_WORKERS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests of one file that share a fixture go to one worker, so that it is set up once."""
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs
        wide = {name for name, (*_, last) in definitions.items() if last.scope != "function"}
        if wide - {"tmp_path_factory"}:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with ExitStack() as restart:
        # A worker has two, one inside the other.
        while item.get_closest_marker("untraced") and (tracer := coverage.Coverage.current()):
            tracer.stop()
            restart.callback(tracer.start)
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the tests have imported
