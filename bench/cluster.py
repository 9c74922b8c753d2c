"""`batch` with `local` and no models, here and on two Dask worker processes on the same machine."""

import json
import subprocess
import sys
import time
from pathlib import Path

from bench.measure import NO_MODELS, command_seconds, table

_FEW, _MANY = 20, 420
_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def run(_: Path | None) -> None:
    for folder in (".", "a", "b"):
        Path(folder, ".agentdb").mkdir(parents=True)
        Path(folder, ".agentdb", "config.json").write_text(json.dumps(NO_MODELS))
    contact = Path("scheduler.json").absolute()
    dask, shared = Path(sys.executable).with_name("dask"), ("--scheduler-file", contact, *_LOOPBACK)
    here = _measure("here", "--jobs", "2")
    quiet = {"stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([dask, "scheduler", "--port", "0", *shared], **quiet)]
    processes += [
        subprocess.Popen(
            [dask, "worker", "--nthreads", "1", "--no-nanny", *shared], cwd=folder, **quiet
        )
        for folder in "ab"
    ]
    try:
        time.sleep(8)
        flags = ("--scheduler", json.loads(contact.read_text())["address"])
        _measure("warm", *flags)
        there = _measure("there", *flags)
    finally:
        for process in processes:
            process.kill()
    table(
        ("", "ms a task", "ms to start and end"),
        [("Two threads", *here), ("Two Dask workers", *there)],
    )
    print(f"- Overhead of a task on the cluster: {there[0] - here[0]:.1f} ms")


def _measure(name: str, *flags: str) -> tuple[float, float]:
    seconds = []
    for count in (_FEW, _MANY):
        tasks = Path(f"{name}-{count}.jsonl")
        tasks.write_text("".join(f'{{"task": "Task {n}"}}\n' for n in range(count)))
        db = f"{name}-{count}/agent.db"
        seconds.append(
            command_seconds("agentdb", "batch", tasks, "--db", db, "--no-memory", *flags)
        )
    each = (seconds[1] - seconds[0]) / (_MANY - _FEW)
    return 1000 * each, 1000 * (seconds[0] - _FEW * each)
