"""Erase users from files of 100 MB and 1 GB, while another user's process writes every 10 ms."""

import multiprocessing
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, count
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from pathlib import Path
from random import Random

import agentdb
from bench.measure import NO_MODELS, table, target, timed

SIZES = (100, 1000)  # in MB
ERASED = 9  # users of each file
VISITS = 10  # by each of them, spread over the whole file
MESSAGES = (10_000, 40_000)  # of one heavy user

_chance = Random(1)
_WORDS = ["".join(_chance.choices("aeioubdgklmnprst", k=6)) for _ in range(20_000)]
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def run(_: Path | None) -> None:
    rows, medians, longest = [], [], 0.0
    for megabytes in SIZES:
        names = _fill("full.db", megabytes)
        copy = shutil.copy("full.db", "copy.db")
        size = Path(copy).stat().st_size / 1e6
        with agentdb.open(copy, config=NO_MODELS) as db:
            fact = db.for_user("user 0").memory.long_term.items()[0]
            ways = {
                "A user": [partial(db.forget, user=name) for name in names],
                "A user's memory, by id": [partial(db.forget, fact.id)],
                "A word, wherever it stands": [partial(db.forget, matching="user1word")],
            }
            for way, erasures in ways.items():
                seconds, entries, wait = _beside_a_writer(copy, erasures)
                rows.append((way, size, entries, 1000 * seconds, 1000 * wait))
                medians += [seconds] * (way == "A user")
                longest = max(longest, wait)
            assert db.verify().valid
        _require_gone(copy, [f"{name}word".replace(" ", "") for name in names])
    for messages in MESSAGES:
        seconds, entries, wait = _erase_a_heavy_user(messages)
        rows.append(("A heavy user, beside a snapshot", "", entries, 1000 * seconds, 1000 * wait))
        longest = max(longest, wait)
    table(("Erase", "File, MB", "Entries", "ms", "The writer's longest wait, ms"), rows)
    target("A user, 1 GB to 100 MB", medians[1] / medians[0], most=2)
    target("Four times the messages", rows[-1][3] / rows[-2][3], most=6)
    target("The longest wait, s", longest, most=1)


def _text(words: int) -> str:
    return " ".join(_chance.choices(_WORDS, cum_weights=_ZIPF, k=words)) + "."


def _visit(db: agentdb.AgentDB, name: str) -> None:
    user, mark = db.for_user(name), f"{name}word".replace(" ", "")
    user.add_documents([f"{mark} {_text(600)}"])
    user.add_messages("imported", [{"content": _text(30)} for _ in range(10)])
    user.remember(f"{mark} {_text(15)}")
    user.run(f"{_text(8)} {mark}", agent="researcher", provider="local", conversation="chat")


def _fill(path: str, megabytes: int) -> list[str]:
    """Grow the file to that size. Returns the users to erase, who have the same amount in each."""
    names = [f"erased {megabytes} {number}" for number in range(ERASED)]
    with agentdb.open(path, config=NO_MODELS) as db:
        store = db._core.store

        def size() -> float:
            return store.value("PRAGMA page_count") * store.value("PRAGMA page_size") / 1e6

        start, visits = size(), count(len(db.sql("SELECT 1 FROM runs")))
        for stretch in range(1, VISITS + 1):
            for name in names:
                _visit(db, name)
            while size() < start + (megabytes - start) * stretch / VISITS:
                with store.transaction():
                    for _ in range(20):
                        visit = next(visits)
                        _visit(db, f"user {visit // 1000 * 100 + visit % 100}")
    return names


def _erase_a_heavy_user(messages: int) -> tuple[float, int, float]:
    with agentdb.open(path := f"heavy-{messages}.db", config=NO_MODELS) as db:
        db.for_user("heavy").add_messages("c", [{"content": _text(30)} for _ in range(messages)])
        db.snapshot(f"snapshot-{messages}.db")
        return _beside_a_writer(path, [partial(db.forget, user="heavy")])


def _require_gone(path: str, words: Sequence[str]) -> None:
    data = Path(path).read_bytes()
    assert b"user2word" in data and not [word for word in words if word.encode() in data]


def _beside_a_writer(
    path: str, erasures: Sequence[Callable[[], agentdb.Erasure]]
) -> tuple[float, int, float]:
    """The median of their seconds and of their entries, and the writer's longest wait."""
    context = multiprocessing.get_context("spawn")
    writing, stop, report = context.Event(), context.Event(), context.Queue()
    writer = context.Process(target=_write, args=(path, writing, stop, report), daemon=True)
    writer.start()
    try:
        assert writing.wait(60), "the writer did not start"
        seconds, results = zip(*map(timed, erasures), strict=True)
    finally:
        stop.set()
    longest = report.get(timeout=600)
    writer.join()
    return statistics.median(seconds), statistics.median_low(r.erased for r in results), longest


def _write(path: str, writing: Event, stop: Event, report: Queue) -> None:
    waits = []
    with agentdb.open(path, config=NO_MODELS) as db:
        user = db.for_user("writer")
        user.remember("The first write loads code, so it is not timed")
        writing.set()
        while not stop.wait(0.01):
            waits.append(timed(user.remember, f"Note {time.time_ns()} from the writer")[0])
    report.put(max(waits, default=0))
