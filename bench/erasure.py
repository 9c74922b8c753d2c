"""Erase one item from a file of 100,000 entries, while another process writes every 10 ms."""

import multiprocessing
import shutil
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from pathlib import Path
from random import Random

import apsw

import agentdb
from bench.measure import NO_MODELS, table, target, timed

NAME = "Zorblattings"
ROUND = 1000  # about this many entries are added at a time


def run(_: Path | None, entries: int = 100_000) -> None:
    fact_id, entries = _fill("full.db", entries)
    vacuum = _vacuum_seconds(shutil.copy("full.db", "vacuum.db"))
    ways: dict[str, Callable[[agentdb.AgentDB], object]] = {
        "By id": lambda db: db.forget(fact_id),
        "By text": lambda db: db.forget(matching=NAME),
    }
    rows = []
    for way, erase in ways.items():
        seconds, waits, failures = _erase_beside_a_writer(shutil.copy("full.db", "copy.db"), erase)
        rows.append((way, seconds, seconds / vacuum, len(waits), max(waits), len(failures)))
        for failure in sorted(set(failures)):
            print(f"{way}, a write failed: {failure}")
    megabytes = Path("full.db").stat().st_size / 1e6
    print(f"\n{entries:,} entries in {megabytes:.0f} MB. A bare VACUUM takes {vacuum:.3g} s.")
    table(("Erase", "Seconds", "To a VACUUM", "Writes", "Longest wait, s", "Failed writes"), rows)
    target("Failed writes", sum(row[-1] for row in rows), most=0)


def _fill(path: str, entries: int) -> tuple[str, int]:
    """Returns the id of the one fact that holds NAME, and how many entries the file has."""
    chance = Random(1)
    words = ["".join(chance.choices("aeioubdgklmnprst", k=6)) for _ in range(20_000)]

    def text(length: int) -> str:
        return " ".join(chance.choices(words, k=length)) + "."

    with agentdb.open(path, config=NO_MODELS) as db:

        def size() -> int:
            return db.sql("SELECT max(seq) AS size FROM entries")[0]["size"]

        db.add_documents([text(150)])
        # It comes early, so that all later entries might have copied it.
        fact = db.remember(f"{NAME} signs the cheques")
        assert NAME in db.run("Who signs the cheques?", provider="local").answer
        while size() < entries:
            db.add_documents([text(150) for _ in range(ROUND // 4)])
            db.add_messages(text(2), [{"content": text(30)} for _ in range(ROUND // 2)])
            for _ in range(ROUND // 10):
                db.remember(text(15))
            for _ in range(ROUND // 80):  # a run makes about twelve entries
                db.run(text(3), agent="researcher", provider="local")
        return fact.id, size()


def _vacuum_seconds(path: str) -> float:
    with closing(apsw.Connection(path)) as connection:
        statements = "PRAGMA synchronous = FULL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"
        return timed(lambda: connection.execute(statements).fetchall())[0]


def _erase_beside_a_writer(
    path: str, erase: Callable[[agentdb.AgentDB], object]
) -> tuple[float, list[float], list[str]]:
    """How long it took, how long each write took, and the errors of those that failed."""
    context = multiprocessing.get_context("spawn")
    writing, stop, report = context.Event(), context.Event(), context.Queue()
    writer = context.Process(target=_write, args=(path, writing, stop, report), daemon=True)
    writer.start()
    with agentdb.open(path, config=NO_MODELS) as db:
        try:
            assert writing.wait(60), "the writer did not start"
            seconds, _ = timed(erase, db)
        finally:
            stop.set()
        waits, failures = report.get(timeout=600)
        writer.join()
        assert db.verify().valid
    assert NAME.lower().encode() not in Path(path).read_bytes().lower()
    return seconds, waits, failures


def _write(path: str, writing: Event, stop: Event, report: Queue) -> None:
    waits, failures = [], []
    with agentdb.open(path, config=NO_MODELS) as db:
        db.remember("The first write loads code, so it is not timed")
        writing.set()
        for number in count():
            started = time.perf_counter()
            try:
                db.remember(f"Note {number} from the writer")
            except agentdb.AgentDBError as error:
                failures.append(str(error))
            waits.append(time.perf_counter() - started)
            if stop.wait(0.01):
                break
    report.put((waits, failures))
