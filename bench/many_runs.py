"""Looking at a file of many runs. They are copies of one real run, with new ids. Median of nine."""

import statistics
import threading
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from msgspec.structs import replace

import agentdb
from agentdb.base.records import new_id
from agentdb.web.server import Viewer
from bench.measure import NO_MODELS, command_seconds, median_ms, table, target

_COMMANDS = (("trace",), ("trace", "last"), ("status",))


def run(_: Path | None) -> None:
    columns = []
    for runs in (1000, 100_000):
        _fill(path := Path(f"{runs}.db").absolute(), runs)
        times = [
            1000 * statistics.median(command_seconds("agentdb", *c, "--db", path) for _ in range(9))
            for c in _COMMANDS
        ]
        columns.append([*times, _first_page_ms(path)])
    names = [
        *(f"`agentdb {' '.join(command)}`" for command in _COMMANDS),
        "The viewer's first page",
    ]
    table(("", "1,000 runs, ms", "100,000 runs, ms"), zip(names, *columns, strict=True))
    for name, small, large in zip(names, *columns, strict=True):
        target(name, large / small, most=3)


def _fill(path: Path, runs: int) -> None:
    with agentdb.open(path, config=NO_MODELS) as db:
        entries = db._journal.of_run(db.run("Go", agent="auditor", memory=False).id)
        with db._core.store.transaction():
            for _ in range(runs - 1):
                run_id = new_id()
                for entry in entries:
                    id = run_id if entry.kind == "run" else entry.id and new_id()
                    db._journal.copy(replace(entry, id=id, run_id=run_id))


def _first_page_ms(path: Path) -> float:
    with Viewer(path, None, 0) as viewer:
        threading.Thread(target=viewer.serve_forever, daemon=True).start()
        urls, opener = (
            (viewer.url, viewer.url.replace("/?", "/api/runs?")),
            build_opener(ProxyHandler({})),
        )
        ms = median_ms(lambda _: [opener.open(url).read() for url in urls], range(9))
        viewer.shutdown()
    return ms
