"""The main file stays close behind its log, and readers and writers keep nobody waiting."""

import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support import column

from agentdb.testing import ScriptedModel

pytestmark = pytest.mark.on_disk
READER = """
import sqlite3, sys
reader = sqlite3.connect(sys.argv[1], isolation_level=None)
print(reader.execute("BEGIN").execute("SELECT count(*) FROM entries").fetchall(), flush=True)
sys.stdin.read()
"""


def in_a_copy(db, query):
    """Another process copies it, since closing the file here would drop its locks."""
    subprocess.run(["cp", db.path, "copy.db"], check=True)
    with closing(sqlite3.connect("file:copy.db?immutable=1", uri=True)) as copy:
        return copy.execute(query).fetchone()[0]


def soon(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_after_any_call(db):
    for call in (
        lambda: db.remember("A fact"),
        lambda: db.graph.add_node("a"),
        lambda: db.graph.add_edge("a", "knows", "b"),
        lambda: db.graph.remove_edge("a", "knows", "b"),
        lambda: db.decisions.record("Which?", "This"),
        lambda: db.run("Go", model=ScriptedModel(["Done"])),
        lambda: db.add_documents(["A text"]),
    ):
        call()
        last = "SELECT max(seq) FROM entries"
        assert [in_a_copy(db, last)] == column(db, last)


def test_while_a_model_call_is_under_way(db):
    def reply(_):
        soon(lambda: in_a_copy(db, "SELECT count(*) FROM runs"))
        return "Done"

    assert db.run("Go", model=ScriptedModel(reply)).answer == "Done"


def test_a_reader_delays_no_write_and_leaves_no_large_log(db, heard, monkeypatch):
    db.remember("First")
    log = Path(f"{db.path}-wal")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", READER, db.path], **pipes) as reader:
        reader.stdout.readline()
        db.remember("This one finds the reader")
        monkeypatch.setattr("agentdb.store.durability._PATIENCE_SECONDS", 3600)
        for number in range(90):
            db.remember(f"Fact {number} " + "x " * 20_000)
        assert log.stat().st_size > 1_000_000
    soon(lambda: log.stat().st_size == 0)
    assert in_a_copy(db, "SELECT count(*) FROM memories") == 92
    assert sum("Another program is reading" in message for message in heard.messages) == 1


def test_reads_go_on_during_a_long_write(db):
    db.remember("Tea is at four", key="tea")
    is_writing, has_read = threading.Event(), threading.Event()

    def write():
        with db._core.store.transaction():
            db.remember("Tea is at five", key="tea")
            is_writing.set()
            assert has_read.wait(20)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        assert is_writing.wait(10)
        assert [hit.content for hit in db.recall("tea")] == ["Tea is at four"]
        assert column(db, "SELECT length(sha3(content)) FROM memories") == [32]
        assert db.verify().valid and db.runs() == []
        has_read.set()
        writing.result()
    assert db.memory.long_term.get("tea") == "Tea is at five"
