"""Whole processes, on a file that holds the indexed httpx pages. Median of 15, taken in turns."""

import shutil
import statistics
from pathlib import Path

from bench.measure import command_seconds, table, target

_RUN = ("agentdb", "run", "What is the default timeout?", "--source", "docs")
_COMMANDS = {
    "llm --help": ("llm", "--help"),
    "agentdb --help": ("agentdb", "--help"),
    "agentdb sql": ("agentdb", "sql", "SELECT count(*) FROM runs"),
    "agentdb verify": ("agentdb", "verify"),
    "agentdb replay": ("agentdb", "replay", "last"),
    "agentdb run": _RUN,
}


def run(data: Path) -> None:
    shutil.copytree(data / "httpx-docs" / "docs", "docs")
    command_seconds(*_RUN)
    rounds = [[command_seconds(*command) for command in _COMMANDS.values()] for _ in range(16)]
    peer, *ours = medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
    table(
        ("Command", "ms"), [(f"`{c}`", 1000 * s) for c, s in zip(_COMMANDS, medians, strict=True)]
    )
    for name, seconds in zip(list(_COMMANDS)[1:], ours, strict=True):
        target(f"`{name}`, to the peer", seconds / peer, most=1 if name.endswith("run") else 0.2)
