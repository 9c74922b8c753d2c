import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from support import COMMAND, HANDBOOK, cli, cli_json, column, configure, write
from support.programs import need_own_mounts
from support.server import call

import agentdb
from agentdb.errors import AlteredSchemaError, InvalidFileError, UsageError
from agentdb.store import schema


def stock(path):
    return closing(sqlite3.connect(path, isolation_level=None))


@pytest.mark.on_disk
def test_twelve_processes_start_at_once_on_a_new_file(open_db):
    configure()
    processes = [
        subprocess.Popen(
            [COMMAND, "remember", f"fact {n}"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        for n in range(12)
    ]
    assert [(p.communicate()[1], p.returncode) for p in processes] == [(b"", 0)] * 12
    db = open_db()
    assert column(db, "SELECT count(*) FROM memories") == [12]
    assert (db.verify().valid, db.verify().entries) == (True, 13)


def test_a_copy_is_whole_while_the_file_is_open_and_idle(open_db):
    db = open_db()
    db.run("How long are backups kept?", sources=[HANDBOOK])
    db.remember("written last")
    subprocess.run(["cp", db.path, "copy.db"], check=True)
    assert open_db(path="copy.db", readonly=True).verify() == db.verify()


def test_a_reader_that_keeps_a_copy_from_being_whole_is_reported(open_db, heard):
    db = open_db()
    db.remember("one")
    with closing(apsw.Connection(str(db.path))) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM entries").fetchall()
        db.remember("two")
    assert "a plain copy of it would lack the latest entries" in heard


def test_reading_neither_creates_nor_changes_a_file():
    configure()
    assert "There is no database" in cli("runs", code=2).stderr
    assert [path.name for path in Path(".agentdb").iterdir()] == ["config.json"]
    cli("run", "How long are backups kept?", "--source", HANDBOOK)
    before = Path(".agentdb/agent.db").read_bytes()
    for command in (
        ["verify"],
        ["replay"],
        ["search", "backups"],
        ["recall", "backups"],
        ["sql", "SELECT 1"],
    ):
        cli(*command)
    assert Path(".agentdb/agent.db").read_bytes() == before
    assert {path.name for path in Path(".agentdb").iterdir()} == {
        ".gitignore",
        "agent.db",
        "config.json",
    }


def in_own_mounts(script):
    """Root ignores permissions, so read-only and full disks are real mounts in a namespace."""
    need_own_mounts()
    done = subprocess.run(["unshare", "-rm", "sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_snapshot_and_a_copy_work_in_a_read_only_folder():
    configure()
    cli("run", "How long are backups kept?", "--source", HANDBOOK)
    cli("snapshot", "shared/snapshot.db")
    shutil.copy(".agentdb/agent.db", "shared/copy.db")
    done = in_own_mounts(f"""
        mount --bind shared shared; mount -o remount,ro,bind shared
        for file in shared/snapshot.db shared/copy.db; do
          {COMMAND} verify --db $file; {COMMAND} replay --all --db $file
          {COMMAND} search backups --db $file
        done
        {COMMAND} remember x --db shared/copy.db || echo refused $?""")
    assert done.stdout.count("identical") == done.stdout.count("Valid") == 2
    assert "refused 2" in done.stdout
    assert "Cannot write to" in done.stderr


def test_a_full_disk_loses_nothing(server):
    configure(server.entry())
    write("big.txt", "".join(f"line {n} of a long file\n" for n in range(4000)))
    server.respond = lambda r: (
        "done"
        if len(r.results) == 12
        else call("read_file", path="big.txt", start_line=len(r.results) + 1)
    )
    done = in_own_mounts(f"""
        mkdir disk; mount -t tmpfs -o size=1m tmpfs disk; export AGENTDB_DB=disk/agent.db
        {COMMAND} run "read it" || echo failed $?
        {COMMAND} verify; {COMMAND} sql "SELECT 'steps ' || (count(*) > 1) FROM tool_calls"
        mount -o remount,size=32m disk
        {COMMAND} resume last; {COMMAND} verify; {COMMAND} replay --all""")
    assert "is full" in done.stderr
    assert "Traceback" not in done.stderr
    for expected in ("failed 1", "steps 1", "done", "identical"):
        assert expected in done.stdout
    assert done.stdout.count("Valid") == 2


def test_twice_the_turns_make_twice_the_growth(open_db, server):
    def echo(n: int) -> str:
        return f"{n} " + "text " * 200

    def size_after(turns):
        server.respond = lambda r: (
            "done" if len(r.results) == turns else call("echo", n=len(r.results))
        )
        db = open_db(server.entry(), path=f"{turns}.db")
        assert db.run("count", tools=[echo], budget_turns=200).status == "completed"
        return db.path.stat().st_size

    empty = size_after(0)
    assert 1.7 < (size_after(120) - empty) / (size_after(60) - empty) < 2.3


def a_foreign_database(path):
    with stock(path) as other:
        other.execute("CREATE TABLE notes (text)")


def a_newer_file(path):
    agentdb.open(path).close()
    with stock(path) as other:
        other.execute(f"PRAGMA user_version = {schema.FORMAT + 1}")


def cut_to(size):
    def make(path):
        agentdb.open(path).close()
        path.write_bytes(path.read_bytes()[:size])

    return make


@pytest.mark.parametrize("readonly", [True, False])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("notes\n" * 100), "not a SQLite database"),
        (lambda path: path.write_text("x"), "not a SQLite database"),
        (a_foreign_database, "another program's"),
        (a_newer_file, "newer format"),
        (cut_to(50), "cut short"),
        (cut_to(2000), "cut short"),
        (cut_to(-8192), "cut short"),
        (cut_to(-100), "cut short"),
    ],
)
def test_a_wrong_file_is_named_and_left_untouched(make, message, readonly, project):
    make(path := project / "wrong.db")
    before = path.read_bytes()
    with pytest.raises(InvalidFileError, match=message):
        agentdb.open(path, readonly=readonly)
    assert path.read_bytes() == before
    assert [p.name for p in project.glob("wrong*")] == ["wrong.db"]


def test_a_folder_a_closed_file_and_a_read_only_one_are_refused_clearly(open_db):
    with pytest.raises(InvalidFileError, match="is a folder"):
        agentdb.open(".agentdb")
    db = open_db()
    db.close()
    with pytest.raises(UsageError, match="closed"):
        db.runs()
    with pytest.raises(UsageError, match="read-only"):
        open_db(readonly=True).remember("x")


def test_a_changed_view_is_refused_and_a_planted_trigger_never_runs(open_db):
    path = open_db().path
    with stock(path) as other:
        other.execute("CREATE TABLE loot (body)")
        other.execute(
            "CREATE TRIGGER t AFTER INSERT ON payloads BEGIN INSERT INTO loot VALUES (new.body); "
            "END"
        )
    db = open_db()
    db.remember("private")
    assert column(db, "SELECT count(*) FROM loot") == [0]
    with stock(path) as other:
        other.executescript("DROP VIEW memories; CREATE VIEW memories AS SELECT 'a lie' AS content")
    with pytest.raises(AlteredSchemaError, match="memories was changed"):
        open_db()
    assert cli_json("verify", code=1)["valid"] is False


def test_a_file_in_memory_runs_and_leaves_nothing(open_db, project):
    db = open_db(path=":memory:")
    assert "thirty days" in db.run("How long are backups kept?", sources=[HANDBOOK]).answer
    assert db.replay("last").identical
    assert list(project.rglob("*")) == [project / ".agentdb"]


def test_commands_that_need_no_model_load_none():
    configure()
    cli("run", "How long are backups kept?", "--source", HANDBOOK)
    for command in (["--help"], ["verify"], ["replay", "--all"], ["sql", "SELECT 1"], ["runs"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "agentdb", *command],
            capture_output=True,
            text=True,
        )
        loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "click" in loaded
        assert not loaded & {"numpy", "onnxruntime", "httpx", "huggingface_hub", "yaml", "rich"}
