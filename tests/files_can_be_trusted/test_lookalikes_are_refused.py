"""A schema object, or a log, that SQLite would take for the file's own."""

import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from support import cli, cli_json, column, configure, write

from agentdb.errors import InvalidFileError

pytestmark = pytest.mark.on_disk

FILE = Path(".agentdb/agent.db")
CRASHER = """
import os

def handle_message(message, context):
    context.memory.set("crashed", "A step before the crash")
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("name", ["json_each", "JSON_TREE"])
def test_a_nul_in_its_name_does_not_hide_a_table_that_replaces_a_function(name, open_db):
    configure()
    with open_db() as db:
        db.add_documents([{"id": "policy", "text": "Refunds need approval"}])
    assert cli_json("verify")["valid"]
    with closing(apsw.Connection(str(FILE))) as connection:
        connection.execute(f"CREATE TABLE {name} (key, value, type); PRAGMA writable_schema = ON")
        connection.execute("UPDATE sqlite_schema SET name = ? WHERE name = ?", (f"{name}\0x", name))
    why = f"{name.lower()} hides a function"
    assert why in cli("verify", code=1).stdout
    assert why in cli("sql", "SELECT content FROM chunks", code=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the first opener known")
def test_a_newer_backup_loses_nothing_to_the_log_of_a_crash(open_db):
    configure()
    open_db().close()
    shutil.copy(FILE, "backup.db")
    write("agents/crasher/SKILL.md", "Crash.")
    write("agents/crasher/agent.py", CRASHER)
    cli("run", "crasher", "Go", code=-signal.SIGKILL)
    with open_db(path="backup.db") as backup:
        for key in "abc":
            backup.remember("Newer than the crash", key=key)
    shutil.copy("backup.db", FILE)
    for readonly in (True, False):
        with pytest.raises(InvalidFileError, match=r"delete agent\.db-wal and agent\.db-shm"):
            open_db(readonly=readonly)
    assert FILE.read_bytes() == Path("backup.db").read_bytes()
    Path(f"{FILE}-wal").unlink(), Path(f"{FILE}-shm").unlink()
    db = open_db()
    assert column(db, "SELECT key FROM memories ORDER BY key") == ["a", "b", "c"]
    assert db.verify().valid
