"""`verify` on steps of 500 bytes, every tenth entry a memory, each measure in a new process."""

import os
from hashlib import sha3_256
from pathlib import Path

import apsw

import agentdb
from agentdb.journal import verify
from agentdb.journal.kinds.knowledge import MemoryEntry, MemoryFacts, Remembered
from agentdb.journal.kinds.steps import ReadingFacts, ValueEntry, ValueInput, ValueStep
from agentdb.journal.rows import PROJECTIONS
from bench.measure import NO_MODELS, in_fresh_process, table, target, timed


def run(_: Path | None) -> None:
    rows = []
    for entries in (100_000, 1_000_000):
        _fill(path := f"{entries}.db", entries)
        whole, peak = min(in_fresh_process(_whole, path) for _ in range(2))
        parts = [
            min(in_fresh_process(_part, path, check)[0] for _ in range(2))
            for check in (verify._check_chain, _check_tables, _read_and_hash)
        ]
        rows.append((entries, whole, peak, *parts))
    table(
        (
            "Entries",
            "Seconds",
            "Peak MB",
            "Chain and payloads, s",
            "Tables, s",
            "Bare read and hash, s",
        ),
        rows,
    )
    small, large = rows
    target("Peak MB", large[2], most=200)
    target("Time, for ten times the entries", large[1] / small[1], most=12)
    target("Chain and payloads, to a bare read and hash", large[3] / large[5], most=4)


def _fill(path: str, entries: int) -> None:
    with agentdb.open(path, config=NO_MODELS) as db:
        for run in range(entries // 1000):
            with db._core.store.transaction():
                for step in range(1000):
                    text = os.urandom(250).hex()
                    db._journal.append(_step(run, step, text) if step % 10 else _memory(text))


def _step(run: int, step: int, text: str) -> ValueEntry:
    body = ValueStep(ValueInput("step"), text)
    return ValueEntry(run_id=f"{run:024x}", step=step, status="ok", facts=ReadingFacts(), body=body)


def _memory(text: str) -> MemoryEntry:
    body = Remembered("default", text[:12], text[:16], text, None, {})
    return MemoryEntry(id=text[:24], name="long_term", facts=MemoryFacts(), body=body)


def _whole(path: str) -> float:
    with agentdb.open(path, readonly=True) as db:
        seconds, result = timed(db.verify)
    assert result.valid
    return seconds


def _part(path: str, check) -> float:
    with agentdb.open(path, readonly=True) as db, db._core.store.locked() as connection:
        return timed(check, connection)[0]


def _check_tables(connection: apsw.Connection) -> None:
    verify._check_tables(connection, list(PROJECTIONS))


def _read_and_hash(connection: apsw.Connection) -> None:
    for *_, body in connection.execute("SELECT * FROM entries LEFT JOIN payloads USING (seq)"):
        sha3_256((body or "").encode()).digest()
