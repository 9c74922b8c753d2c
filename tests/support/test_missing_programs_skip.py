"""The tests that need a program, on machines where it is broken or of the wrong version."""

import os
import subprocess
import sys

import pytest

from support import CHECKOUT, write

BROKEN = "echo 'a library is missing' >&2; exit 127"
PROGRAMS = {
    "initdb": BROKEN,
    "pg_ctl": BROKEN,
    "ollama": BROKEN,
    "chromium": BROKEN,
    "litestream": "echo v0.3.13",
}
TESTS = [
    "tests/copies_stay_in_step/test_in_litestream.py",
    "tests/copies_stay_in_step/test_in_postgres.py",
    "tests/runs_can_be_inspected/test_the_viewer_shows_a_run.py::test_a_waterfall_says_what_trace_does",
    "tests/any_provider_works/test_with_a_real_model.py::test_it_serves_as_the_judge",
]
REASONS = [
    "litestream is v0.3.13, not 0.5",
    "initdb cannot make a cluster",
    "chromium cannot open a page",
    "ollama cannot start: a library is missing",
]


@pytest.mark.parametrize(("no_skips", "code"), [("", 0), ("1", 1)])
def test_they_skip_with_the_reason_and_in_ci_they_fail(no_skips, code, tmp_path):
    for name, script in PROGRAMS.items():
        write(tmp_path / "bin" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    env = os.environ | {"PATH": str(tmp_path / "bin"), "AGENTDB_TEST_NO_SKIPS": no_skips}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *TESTS]
    done = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stdout
    assert ("SKIPPED" in done.stdout) != bool(no_skips)
    for reason in REASONS:
        assert reason in done.stdout
