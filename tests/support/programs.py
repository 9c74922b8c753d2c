"""Programs that the tests can do without: a test that lacks one skips, and says why.

With AGENTDB_TEST_NO_SKIPS set, as in CI, such a skip is a failure.
"""

import os
import re
import shutil
import subprocess
import tempfile

import pytest

_NO_SKIPS = bool(os.environ.get("AGENTDB_TEST_NO_SKIPS"))


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def run_or_skip(command, what, **options):
    """Run a command that only prepares a test, and return all that it printed."""
    need(command[0])
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=300, **options
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        pytest.skip(f"{command[0]} cannot {what}: {error}")
    said = done.stdout + done.stderr
    if done.returncode:
        pytest.skip(f"{command[0]} cannot {what}: {' '.join(said.split())[-300:]}")
    return said


def version_in(text):
    """The first version number in `text`, as (major, minor); (0, 0) if it has none."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def need_sqlite3():
    if version_in(run_or_skip(["sqlite3", "-version"], "tell its version")) < (3, 40):
        pytest.skip("sqlite3 is older than 3.40")


def need_ssh_keygen():
    # It has no flag for its version, but answers an unknown one with a list of what it can do.
    need("ssh-keygen")
    usage = subprocess.run(["ssh-keygen", "-?"], capture_output=True, text=True).stderr
    if "-Y find-principals" not in usage:
        pytest.skip("ssh-keygen is older than OpenSSH 8.2")


def need_own_mounts():
    """Some systems let a user make the namespace, and then mount nothing in it."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", folder]
        run_or_skip(command, "mount in a namespace")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if _NO_SKIPS and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        # A test that waits for a variable, such as the one that names the data, lacks no program.
        if not reason.startswith("Skipped: AGENTDB_"):
            report.outcome = "failed"
            report.longrepr = f"{reason}, but AGENTDB_TEST_NO_SKIPS is set"
    return report
