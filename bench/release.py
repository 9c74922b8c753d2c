"""A synced step of 1 KB, against the same step in the first release. They take turns, 15 each."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from bench.measure import table, target
from bench.steps import write_agent

_RELEASE = "8d36ed8"
_CHECKOUT = Path(__file__).parent.parent
_TIME_A_RUN = """
import sys
from bench.steps import time_agentdb

time_agentdb(f"warm-{sys.argv[1]}", 10)
print(time_agentdb(sys.argv[1], 1000))
"""


def run(_: Path | None) -> None:
    write_agent()
    archive = subprocess.check_output(
        ["git", "archive", "--prefix=release/", _RELEASE, "agentdb", "schema.sql"], cwd=_CHECKOUT
    )
    subprocess.run(["tar", "-x"], input=archive, check=True)
    sources = {"Today": _CHECKOUT, f"The release, {_RELEASE}": Path("release").resolve()}
    times: dict[str, list[float]] = {name: [] for name in sources}
    for turn in range(15):
        for number, (name, source) in enumerate(sources.items()):
            times[name].append(_ms_a_step(source, f"{turn}-{number}.db"))
    rows = [(name, statistics.median(ms), min(ms)) for name, ms in times.items()]
    table(("", "Median ms a step", "Least"), rows)
    target("A step, to the release's", rows[0][1] / rows[1][1], most=1.2)


def _ms_a_step(source: Path, file: str) -> float:
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(_CHECKOUT)])}
    return float(subprocess.check_output([sys.executable, "-c", _TIME_A_RUN, file], env=env))
