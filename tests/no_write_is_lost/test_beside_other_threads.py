"""Other threads that are at work while the file is reopened, or the process forks."""

import subprocess
import sys

import pytest
from support import cli_json, configure

pytestmark = [
    pytest.mark.on_disk,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the locks for this"),
]

PRELUDE = """
import faulthandler, os, signal, sqlite3, threading
from contextlib import closing, suppress
import agentdb, apsw

faulthandler.enable()
PATH = ".agentdb/agent.db"

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)  # a child that hangs must not outlive the test
        work()
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == 0, f"the child ended with {code}"
"""

READER = """
def read():
    while not stop.wait(0.002):
        with suppress(sqlite3.Error), closing(sqlite3.connect(PATH)) as other:
            other.execute("SELECT count(*) FROM entries").fetchall()

def fork(n):
    in_a_child(lambda: db.remember("x", key=f"first {n}"))
    db.remember("x", key=f"second {n}")

def reopen(n):
    db.close()
    for key in ("first", "second"):
        with agentdb.open() as again:
            again.remember("x", key=f"{key} {n}")

db, stop = agentdb.open(), threading.Event()
db.search("load what the children need")
(reader := threading.Thread(target=read)).start()
try:
    for n in range(20):
        HOW(n)
finally:
    stop.set()
    reader.join()
"""


def python(script):
    configure()
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def assert_holds(keys):
    assert {row["key"] for row in cli_json("sql", "SELECT key FROM memories")} == keys
    assert cli_json("verify")["valid"]


@pytest.mark.parametrize("how", ["fork", "reopen"])
def test_a_thread_that_reads_with_sqlite3_causes_no_crash_and_no_loss(how):
    python(READER.replace("HOW", how))
    assert_holds({f"{key} {n}" for key in ("first", "second") for n in range(20)})


def test_opening_does_not_cut_the_index_that_a_second_sqlite_has_mapped():
    """The second SQLite reads before each of our statements, so no luck is needed to meet it."""
    python(
        """
with agentdb.open() as db:
    db.remember("x", key="before")
other, reads = sqlite3.connect(PATH, timeout=0), []

def read(*_):
    with suppress(sqlite3.OperationalError):
        reads.append(other.execute("SELECT count(*) FROM entries").fetchall())
    return True

read()
open(PATH + "-shm").close()  # this drops its locks, so that it seems to have gone
apsw.connection_hooks.append(lambda connection: connection.set_exec_trace(read))
with agentdb.open() as db:
    db.remember("x", key="after")
assert len(reads) > 1
assert other.execute("SELECT count(*) FROM memories").fetchall() == [(2,)]
"""
    )
    assert_holds({"before", "after"})


def test_a_child_builds_a_part_that_another_thread_was_building_at_the_fork():
    python(
        """
from agentdb.memory.knowledge import Knowledge

build, building, forked = Knowledge.__init__, threading.Event(), threading.Event()

def build_slowly(*arguments):
    if not building.is_set():
        building.set()
        forked.wait()
    build(*arguments)

Knowledge.__init__ = build_slowly
db = agentdb.open()
(builder := threading.Thread(target=lambda: db.remember("x", key="thread"))).start()
try:
    assert building.wait(60)
    in_a_child(lambda: db.remember("x", key="child"))
finally:
    forked.set()
    builder.join()
"""
    )
    assert_holds({"thread", "child"})
