"""Crashes, copies, restores, permissions, and failures inside a transaction."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import COMMAND, HANDBOOK, NO_MODELS, cli, cli_json, column, configure, write

from agentdb.errors import InvalidFileError, StoreError

pytestmark = pytest.mark.on_disk

FILE = Path(".agentdb/agent.db")
CRASHER = """
import os

def handle_message(message, context):
    for n in range(40):
        context.step("text", lambda: "text " * 400)
    os.kill(os.getpid(), 9)
"""


def crash():
    configure()
    write("agents/crasher/SKILL.md", "Crash.")
    write("agents/crasher/agent.py", CRASHER)
    cli("run", "crasher", "Go", code=-signal.SIGKILL)


def steps(path):
    return cli_json("sql", "--db", path, "SELECT count(*) AS n FROM entries WHERE kind = 'value'")


@pytest.mark.parametrize("readonly", [True, False])
def test_opening_a_crashed_file_makes_a_plain_copy_whole(readonly, open_db):
    crash()
    shutil.copy(FILE, "early.db")
    assert steps("early.db") == [{"n": 0}]
    open_db(readonly=readonly)
    subprocess.run(["cp", FILE, "late.db"], check=True)
    assert steps("late.db") == [{"n": 40}] and cli_json("verify", "--db", "late.db")["valid"]


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the first opener known")
@pytest.mark.parametrize("how", ["cp", "snapshot"])
def test_a_backup_that_is_copied_over_a_crashed_file_is_not_damaged(how, open_db):
    with open_db() as db:
        db.index(HANDBOOK)
        head = db.snapshot("backup.db").head
    if how == "cp":
        shutil.copy(FILE, "backup.db")
    with open_db() as db:
        for n in range(60):
            db.remember(f"Later fact {n}. " * 40)
    crash()
    shutil.copy("backup.db", FILE)
    for readonly in (True, False):
        with pytest.raises(InvalidFileError, match=r"delete agent\.db-wal and agent\.db-shm"):
            open_db(readonly=readonly)
    assert FILE.read_bytes() == Path("backup.db").read_bytes()
    Path(f"{FILE}-wal").unlink(), Path(f"{FILE}-shm").unlink()
    assert cli_json("verify")["head"] == head


def test_a_crashed_file_that_is_copied_with_its_log_is_whole():
    crash()
    shutil.copy(f"{FILE}-wal", "copy.db-wal")
    shutil.copy(FILE, "copy.db")
    assert steps("copy.db") == [{"n": 40}]


def test_a_failure_inside_a_nested_transaction_undoes_only_its_own_writes(open_db):
    db = open_db()
    with db._core.store.transaction():
        db.remember("before")
        with suppress(ZeroDivisionError), db._core.store.transaction():
            db.remember("half of something")
            _ = 1 / 0
        db.remember("after")
    assert column(db, "SELECT content FROM memories") == ["before", "after"]
    assert db.verify().valid and db.recall("half") == []


def test_a_transaction_that_sqlite_undid_is_not_acknowledged_in_part(open_db):
    db = open_db()
    with pytest.raises(StoreError, match="undid"), db._core.store.transaction() as connection:
        db.remember("first half")
        connection.execute("ROLLBACK")  # as SQLite does by itself on a full disk
        db.remember("second half")
    assert column(db, "SELECT content FROM memories") == []


def test_checkpoints_ask_for_a_full_flush(open_db):
    with open_db()._core.store.locked() as connection:
        assert connection.pragma("fullfsync") == 1


@pytest.mark.parametrize("mode", [0o600, 0o640])
@pytest.mark.parametrize("run", [None, "last"])
def test_a_snapshot_has_the_permissions_of_its_file(mode, run, open_db):
    db = open_db()
    db.run("Anything")
    db.path.chmod(mode)
    db.snapshot("copy.db", **{"run": run} if run else {})
    assert stat.S_IMODE(Path("copy.db").stat().st_mode) == mode


def test_a_killed_snapshot_of_one_run_leaves_nothing_that_it_would_withhold(open_db, tmp_path):
    with open_db() as db:
        db.add_documents([f"zanzibar {n} " * 3000 for n in range(30)])
        db.run("Anything", memory=False, agent="auditor", budget_turns=1)
    (scratch := tmp_path / "scratch").mkdir()
    script = f"""
import apsw, os, agentdb
def die_before_the_edit_commits(connection):
    connection.set_update_hook(lambda *change: "payloads" in change and os.kill(os.getpid(), 9))
apsw.connection_hooks.append(die_before_the_edit_commits)
agentdb.open(config={NO_MODELS}, readonly=True).snapshot("out/one.db", run="last")
"""
    env = os.environ | {"TMPDIR": str(scratch), "SQLITE_TMPDIR": str(scratch)}
    assert subprocess.run([sys.executable, "-c", script], env=env).returncode == -signal.SIGKILL
    assert [*scratch.rglob("*"), *Path("out").iterdir()] == []


def as_an_ordinary_user(*arguments):
    """Root may write anything, unless it gives that power up."""
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("setpriv is not installed")
    powerless = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    done = subprocess.run([*powerless, COMMAND, *arguments], capture_output=True, text=True)
    if "setpriv" in done.stderr:
        pytest.skip(done.stderr)
    return done


def test_a_refused_write_leaves_no_side_file():
    configure()
    cli("remember", "one")
    FILE.chmod(0o444)
    assert "Cannot write to" in as_an_ordinary_user("remember", "two").stderr
    assert as_an_ordinary_user("verify").returncode == 0
    assert [path.name for path in FILE.parent.glob("agent.db*")] == ["agent.db"]


def test_read_only_side_files_do_not_block_a_later_write():
    configure()
    cli("remember", "one")
    for suffix in ("-wal", "-shm"):
        Path(f"{FILE}{suffix}").touch(0o444)
    assert as_an_ordinary_user("remember", "two").returncode == 0


def test_open_files_share_their_models_and_closing_frees_the_rest():
    script = f"""
import gc, resource, agentdb
gc.disable()
for round in range(12):
    with agentdb.open() as db:
        db.run("How long are backups kept?", sources=[{str(HANDBOOK)!r}])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    subprocess.run([COMMAND, "check"], capture_output=True)  # preparing a model takes memory too
    peaks = list(map(int, subprocess.check_output([sys.executable, "-c", script]).split()))
    assert peaks[-1] < 1.25 * peaks[1]
