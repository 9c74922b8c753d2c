"""CPU time for an awkward input and for four times as much of it. Linear work gives 4."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import agentdb
from agentdb.base.passages import Span
from agentdb.host.settings import read_json_or_yaml
from agentdb.journal.kinds.steps import Reading
from agentdb.runs.findings import build_finding
from bench.measure import NO_MODELS, table, target, timed

_PARAGRAPH = "Backups are kept for thirty days, and a restore is tried on each Monday."
_files = count()


def run(_: Path | None) -> None:
    rows = []
    for name, (measure, size) in _CASES.items():
        small, large = (min(measure(n) for _ in range(3)) for n in (size, 4 * size))
        rows.append((name, size, small, large, large / small))
    table(("Input", "n", "Seconds for n", "Seconds for 4n", "Ratio"), rows)
    target("The worst ratio", max(row[-1] for row in rows), most=6)
    target("Seconds until `batch` refuses 200 MB that are not JSON", _refusal(), most=2)


def _cpu(work: Callable[..., object], *arguments: object) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def _new_file() -> agentdb.AgentDB:
    return agentdb.open(f"{next(_files)}.db", config=NO_MODELS)


def _numbered(pattern: str, n: int) -> str:
    return "".join(pattern.format(number) for number in range(1, n + 1))


def _one_line(n: int) -> float:
    return _cpu(build_finding, "Task", "It is kept so. " * n, [])


def _many_sources(n: int) -> float:
    readings = [Reading(Span(f"docs/{number}.md", 1, 9), number) for number in range(1, n + 1)]
    return _cpu(build_finding, "Task", _numbered("It is kept so [{}.md:3].\n", n), readings)


def _index(name: str, text: str) -> float:
    Path(name).write_text(text)
    with _new_file() as db:
        return _cpu(db.index, name)


def _chunks(n: int) -> float:
    with _new_file() as db:
        db.add_documents([f"{_PARAGRAPH}\n\n" * n])
        return _cpu(db.sql, "SELECT sum(length(content)) FROM chunks")


def _history(n: int) -> float:
    path = Path("chat.jsonl")
    lines = (json.dumps({"role": "user", "content": f"Note {number}"}) for number in range(n))
    path.write_text("\n".join(lines))
    with _new_file() as db:
        return _cpu(db.import_messages, path)


def _yaml(n: int) -> float:
    path = Path("settings.yaml")
    path.write_text(_numbered("key{}: value\n", n))
    return _cpu(read_json_or_yaml, path)


def _refusal() -> float:
    Path("tasks.jsonl").write_text(f"{_PARAGRAPH}\n" * (200_000_000 // len(_PARAGRAPH)))
    command = [Path(sys.executable).with_name("agentdb"), "batch", "tasks.jsonl"]
    seconds, done = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    assert "is not JSON lines" in done.stderr, done.stderr
    return seconds


_CASES: dict[str, tuple[Callable[[int], float], int]] = {
    "An answer of n sentences on one line": (_one_line, 10_000),
    "An answer that cites n sources": (_many_sources, 2000),
    "SQL over the `chunks` of a document of n paragraphs": (_chunks, 20_000),
    "Markdown with n links": (lambda n: _index("a.md", _numbered("[a]({}.md)\n", n)), 4000),
    "Markdown with n quotes in a row": (lambda n: _index("a.md", "> # a\nb\n" * n), 1000),
    "HTML with n unclosed tags": (lambda n: _index("a.html", "<a " * n), 100_000),
    "HTML with n unclosed comments": (lambda n: _index("a.html", "<!-- a>" * n), 100_000),
    "HTML with n unclosed elements": (lambda n: _index("a.html", "<svg></b>" * n), 20_000),
    "HTML with n paragraphs in an unclosed title": (
        lambda n: _index("a.html", "<title>" + f"<p>{_PARAGRAPH}\n" * n),
        4000,
    ),
    "A history of n messages": (_history, 500),
    "YAML with n keys": (_yaml, 4000),
}
