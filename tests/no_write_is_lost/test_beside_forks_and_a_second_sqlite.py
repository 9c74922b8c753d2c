"""Other code in the same process: a second SQLite, a fork, and hands on the side files."""

import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from support import NO_MODELS, assert_sound, cli, cli_json, column, configure, write
from support.server import call

import agentdb
from agentdb.errors import StoreError, UsageError
from agentdb.journal.kinds.bookkeeping import EndEntry
from agentdb.journal.kinds.entry import Facts

pytestmark = [
    pytest.mark.on_disk,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the locks for this"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


def read_with_sqlite3(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*) FROM memories").fetchone()[0]


def keys():
    return {row["key"] for row in cli_json("sql", "SELECT key FROM memories", process=True)}


def side_files():
    return sorted(path.name for path in Path(".agentdb").glob("agent.db-*"))


def python(script, code=0):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "meddle",
    [read_with_sqlite3, lambda path: shutil.copytree(path.parent, "copy", dirs_exist_ok=True)],
    ids=["sqlite3", "copytree"],
)
def test_opening_the_file_in_another_way_loses_no_write(meddle, open_db):
    configure()
    db = open_db()
    for n in range(3):
        db.remember("ours", key=f"ours {n}")
        meddle(db.path)
        cli("remember", "theirs", "--key", f"theirs {n}", process=True)
    db.close()
    assert keys() == {f"{who} {n}" for who in ("ours", "theirs") for n in range(3)}
    assert cli_json("verify")["valid"] and side_files() == []


def test_a_payment_after_a_second_sqlite_has_closed_survives_a_kill(server):
    configure(server.entry())
    server.script(call("pay"))
    python(
        """
import os, sqlite3, agentdb
@agentdb.tool(protected=True)
def pay() -> str:
    os.kill(os.getpid(), 9)
db = agentdb.open()
db.remember("first")
other = sqlite3.connect(db.path)
other.execute("SELECT * FROM runs").fetchall()
other.close()
db.run("Pay", tools=[pay], grants=["pay"])
""",
        code=-signal.SIGKILL,
    )
    assert cli_json("sql", "SELECT name FROM entries WHERE kind = 'intent'") == [{"name": "pay"}]


@pytest.mark.parametrize("program", ["agentdb", "sqlite3"])
def test_no_writer_gets_in_when_a_second_sqlite_closes_in_mid_transaction(program, open_db):
    configure()
    db = open_db()
    scripts = {
        "agentdb": "import agentdb; db = agentdb.open(); print(flush=True); db.remember('b')",
        "sqlite3": "import sqlite3; c = sqlite3.connect('.agentdb/agent.db', 60); "
        "print(flush=True); c.execute('CREATE TABLE theirs (a)')",
    }
    with db._core.store.transaction():
        db._journal.append(EndEntry(facts=Facts()))
        read_with_sqlite3(db.path)
        other = subprocess.Popen([sys.executable, "-c", scripts[program]], stdout=subprocess.PIPE)
        other.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            other.wait(1)
    other.communicate()
    assert other.returncode == 0 and db.verify().valid
    assert column(db, "SELECT count(*) FROM entries WHERE kind = 'end'") == [1]


def test_a_write_waits_for_an_open_transaction_of_the_second_sqlite(open_db):
    db = open_db()
    with closing(sqlite3.connect(db.path, isolation_level=None)) as other:
        other.executescript("BEGIN IMMEDIATE; CREATE TABLE report (a)")
        writer = threading.Thread(target=db.remember, args=["kept"])
        writer.start()
        writer.join(0.3)
        assert writer.is_alive()
        other.execute("COMMIT")
        writer.join()
    assert column(db, "SELECT content FROM memories") == ["kept"]
    assert column(db, "SELECT count(*) FROM report") == [0]


def test_a_long_read_keeps_its_view_when_a_second_sqlite_closes(open_db):
    configure()
    db = open_db()
    for n in range(30):
        db.remember(f"{n} " + "text " * 500, key=str(n))
    with db._core.store.transaction(write=False) as connection:
        before = connection.execute("SELECT count(*) FROM payloads").get
        read_with_sqlite3(db.path)
        python("import agentdb; db = agentdb.open(); [db.remember(str(n)) for n in range(2)]")
        connection.release_memory()
        assert connection.execute("SELECT count(*) FROM payloads").get == before


def test_a_second_sqlite_that_outlives_the_handle_sees_later_writes(open_db):
    configure()
    db = open_db()
    db.remember("one")
    with closing(sqlite3.connect(db.path)) as other:
        assert other.execute("SELECT count(*) FROM memories").fetchall() == [(1,)]
        db.close()
        cli("remember", "two", process=True)
        cli("remember", "three", process=True)
        assert other.execute("SELECT count(*) FROM memories").fetchall() == [(3,)]
    open_db().close()
    assert side_files() == []


@pytest.mark.parametrize("own_handle", [True, False])
def test_a_forked_child_writes_on_after_its_parent_closes(own_handle, open_db):
    configure()
    db, fork = open_db(), multiprocessing.get_context("fork")
    db.remember("parent", key="parent")
    theirs, ours = fork.Pipe()

    def child():
        handle = agentdb.open(config=NO_MODELS) if own_handle else db
        for n in range(3):
            handle.remember("child", key=f"child {n}")
            theirs.send("written"), theirs.recv()

    (process := fork.Process(target=child)).start()
    for n in range(3):
        assert ours.poll(60) and ours.recv()
        db.close()
        cli("remember", "third", "--key", f"third {n}", process=True)
        ours.send("go on")
    process.join()
    assert keys() == {"parent", *(f"{who} {n}" for who in ("child", "third") for n in range(3))}
    assert process.exitcode == 0 and cli_json("verify")["valid"]


def test_a_handle_searches_on_both_sides_of_a_fork(open_db):
    db, fork = open_db(models=True), multiprocessing.get_context("fork")
    db.add_documents(["Glaciers carve valleys."])
    assert db.search("ice")[0].vector_matches
    (process := fork.Process(target=lambda: db.add_documents(["Lentils simmer."]))).start()
    process.join()
    assert db.search("cooking pulses")[0].content == "Lentils simmer."


def test_a_child_that_a_tool_forks_takes_no_step_and_holds_no_run(server):
    configure()
    write("agents/forker/SKILL.md", "Fork.")
    write(
        "agents/forker/agent.py",
        """
import os, sys, time
from pathlib import Path
import agentdb

@agentdb.tool(idempotent=True)
def split() -> str:
    if not (child := os.fork()):
        sys.exit()
    os.waitpid(child, 0)
    if not Path("orphan").exists():
        if child := os.fork():
            Path("orphan").write_text(str(child))
            os.kill(os.getpid(), 9)
        os.closerange(0, 3)
        time.sleep(60)
    return "split"

def handle_message(message, context):
    return context.call_tool("split")
""",
    )
    cli("run", "forker", "Go", code=-signal.SIGKILL)
    try:
        assert cli_json("resume", "last", process=True)["answer"] == "split"
    finally:
        os.kill(int(Path("orphan").read_text()), signal.SIGKILL)
    assert cli_json("sql", "SELECT status FROM tool_calls") == [{"status": "ok"}]


def test_a_child_that_is_forked_in_mid_transaction_is_refused(open_db):
    db = open_db()

    def child():
        with pytest.raises(UsageError, match="forked in the middle"):
            db.remember("child")

    with db._core.store.transaction():
        db._journal.append(EndEntry(facts=Facts()))
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
    assert process.exitcode == 0 and db.verify().entries == 2


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("rm agent.db-wal", "-wal was removed"),
        ("rm agent.db-shm", "-shm was removed"),
        ("rm agent.db-wal agent.db-shm", "was removed"),
        ("cp agent.db new; mv new agent.db", "agent.db was replaced"),
        (": > agent.db-wal", "-wal was cut short"),
    ],
)
def test_a_store_that_loses_a_file_acknowledges_nothing_more(command, why, open_db):
    db = open_db()
    db.remember("before", key="before")
    subprocess.run(command, shell=True, cwd=".agentdb", check=True)
    for _ in range(2):
        with pytest.raises(StoreError, match=f"Stopped using .*{why}"):
            db.remember("after", key="after")
    db.close()
    assert keys() == {"before"} and cli_json("verify")["valid"]


def test_steps_in_a_log_that_is_removed_in_mid_run_are_saved(open_db, server):
    configure(server.entry())
    refusals = []

    def tidy() -> str:
        for file in Path(".agentdb").glob("agent.db-[ws]*"):
            file.unlink()
        refusals.append(cli("remember", "from another process", code=1, process=True).stderr)
        return "tidied"

    db = open_db(server.entry())
    server.script(call("tidy"), "Done.")
    with pytest.raises(StoreError, match="Stopped using"):
        db.run("Tidy up", tools=[tidy])
    db.close()
    assert "another process has it open" in refusals[0]
    db = open_db(server.entry())
    assert db.resume("last", tools=[tidy], on_unknown="skip").answer == "Done."
    assert_sound(db)


def test_without_open_file_locks_a_file_works_and_a_lost_log_is_noticed(open_db, monkeypatch):
    monkeypatch.setattr("agentdb.store.guard._has_open_file_locks", lambda: False)
    db = open_db()
    db.run("Anything")
    db.forget(matching="Anything")
    assert open_db(readonly=True).verify().valid
    Path(f"{db.path}-wal").unlink()
    with pytest.raises(StoreError, match="-wal was removed"):
        db.remember("after")
