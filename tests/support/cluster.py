"""A real Dask scheduler and real worker processes on loopback, each in a folder of its own."""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from support import QUICK_PYTHON, configure
from support.server import await_port, free_port

DASK = Path(sys.executable).with_name("dask")


@pytest.fixture
def cluster(tmp_path):
    """Starts it, with this config in each worker's folder. Returns its flags and processes."""
    from distributed import Client  # slow to import, and few tests need it

    processes, port = [], free_port()
    address = f"tcp://127.0.0.1:{port}"

    def launch(name, *arguments, grants=""):
        env = os.environ | {
            "AGENTDB_GRANTS": grants,
            "DASK_TEMPORARY_DIRECTORY": str(tmp_path / name),
        }
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        (tmp_path / name).mkdir(exist_ok=True)
        with (tmp_path / name / "log").open("w") as log:
            process = subprocess.Popen(
                [*QUICK_PYTHON, DASK, *arguments, *local], cwd=tmp_path / name, env=env, stderr=log
            )
        processes.append(process)

    def start(*providers, grants=""):
        launch("scheduler", "scheduler", "--port", str(port))
        for name in ("a", "b"):
            (tmp_path / name).mkdir()
            with chdir(tmp_path / name):
                configure(*providers)
            launch(name, "worker", address, "--nthreads", "2", "--no-nanny", grants=grants)
        await_port(port)
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        configure()
        return ("--scheduler", address), processes

    yield start
    for process in reversed(processes):
        process.kill()
        process.wait()
