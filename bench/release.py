"""A synced step of 1 KB, against the same step in the first release. They take turns, 15 each."""

import statistics
from pathlib import Path

from bench.measure import table, target
from bench.released import CHECKOUT, RELEASE, output_of, unpack_release
from bench.steps import write_agent

_TIME_A_RUN = """
import sys
from bench.steps import time_agentdb

time_agentdb(f"warm-{sys.argv[1]}", 10)
print(time_agentdb(sys.argv[1], 1000))
"""


def run(_: Path | None) -> None:
    write_agent()
    sources = {"Today": CHECKOUT, f"The release, {RELEASE}": unpack_release()}
    times: dict[str, list[float]] = {name: [] for name in sources}
    for turn in range(15):
        for number, (name, source) in enumerate(sources.items()):
            times[name].append(float(output_of(source, _TIME_A_RUN, f"{turn}-{number}.db")))
    rows = [(name, statistics.median(ms), min(ms)) for name, ms in times.items()]
    table(("", "Median ms a step", "Least"), rows)
    target("A step, to the release's", rows[0][1] / rows[1][1], most=1.2)
