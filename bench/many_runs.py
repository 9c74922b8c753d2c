"""Looking at a file of many runs. They are copies of one real run, with new ids. Median of nine."""

import statistics
from pathlib import Path

from msgspec.structs import replace

import agentdb
from agentdb.base.records import new_id
from bench.measure import NO_MODELS, command_seconds, table, target

_COMMANDS = (("trace",), ("trace", "last"), ("status",))


def run(_: Path | None) -> None:
    columns = []
    for runs in (1000, 100_000):
        fill(path := Path(f"{runs}.db").absolute(), runs)
        times = [
            1000 * statistics.median(command_seconds("agentdb", *c, "--db", path) for _ in range(9))
            for c in _COMMANDS
        ]
        columns.append(times)
    names = [f"`agentdb {' '.join(command)}`" for command in _COMMANDS]
    table(("", "1,000 runs, ms", "100,000 runs, ms"), zip(names, *columns, strict=True))
    for name, small, large in zip(names, *columns, strict=True):
        target(name, large / small, most=3)
    _share_and_merge(path)


def _share_and_merge(path: Path) -> None:
    with agentdb.open(path, config=NO_MODELS) as db:
        db.add_documents([f"Backups are kept for {days} days." for days in range(100)])
        run = db.run("How long are backups kept?", agent="researcher", provider="local").id
    seconds = command_seconds("agentdb", "snapshot", "one.db", "--run", run, "--db", path)
    command_seconds("agentdb", "replay", "--db", "one.db")
    with agentdb.open("one.db", readonly=True) as copy:
        assert copy.verify().valid and [row["id"] for row in copy.runs()] == [run]
    print(f"- `snapshot --run` of one of 100,000 takes {seconds:.2f} s")
    target("Its file, KB", Path("one.db").stat().st_size / 1000, most=400)
    for attempt in ("first", "second"):
        seconds = command_seconds("agentdb", "merge", "1000.db", "--db", path)
        print(f"- `merge` of 1,000 runs into 100,000, the {attempt} time, takes {seconds:.2f} s")


def fill(path: Path, runs: int) -> None:
    with agentdb.open(path, config=NO_MODELS) as db:
        copy_runs(db, db.run("Go", agent="auditor", memory=False).id, runs - 1)


def copy_runs(db: agentdb.AgentDB, original: str, times: int) -> None:
    entries = db._journal.of_run(original)
    with db._core.store.transaction():
        for _ in range(times):
            run_id = new_id()
            for entry in entries:
                id = run_id if entry.kind == "run" else entry.id and new_id()
                db._journal.copy(replace(entry, id=id, run_id=run_id, salt=""))
