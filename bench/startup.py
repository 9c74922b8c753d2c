"""Whole processes, on a file that holds the indexed httpx pages. Median of 15, taken in turns.

Each run has a new question, and recalls the runs before it.
"""

import shutil
import statistics
from pathlib import Path

from bench.measure import command_seconds, table, target

_TOPICS = "proxies timeouts redirects cookies headers streaming uploads authentication retries "
_TOPICS += "logging encodings certificates connections hooks exceptions transports"
_RUN = ("agentdb", "run", "--source", "docs")
_COMMANDS = {
    "llm --help": ("llm", "--help"),
    "agentdb --help": ("agentdb", "--help"),
    "agentdb sql": ("agentdb", "sql", "SELECT count(*) FROM runs"),
    "agentdb verify": ("agentdb", "verify"),
    "agentdb replay": ("agentdb", "replay", "last"),
}


def run(data: Path) -> None:
    shutil.copytree(data / "httpx-docs" / "docs", "docs")
    command_seconds(*_RUN, "How do I install it?")
    names, rounds = [*_COMMANDS, "agentdb run"], []
    for topic in _TOPICS.split():
        commands = [*_COMMANDS.values(), (*_RUN, f"How does httpx handle {topic}?")]
        rounds.append([command_seconds(*command) for command in commands])
    peer, *ours = medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
    table(("Command", "ms"), [(f"`{c}`", 1000 * s) for c, s in zip(names, medians, strict=True)])
    for name, seconds in zip(names[1:], ours, strict=True):
        target(f"`{name}`, to the peer", seconds / peer, most=0.7 if name.endswith("run") else 0.2)
