import resource
import shutil

from support import cli, cli_json, write
from support.billing import making

import agentdb


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))


def test_more_files_than_sqlite_can_attach_or_the_system_can_open(open_db):
    db = open_db()
    db.run("Go")
    write("many/deep/notes.txt", "not a database")
    for number in range(130):
        shutil.copy(db.path, f"many/{'deep/' * (number % 2)}{number}.db")
    many = {"preexec_fn": few_descriptors}
    query = "SELECT count(*) AS n, min(file) AS first FROM runs JOIN decisions USING (file)"
    assert cli_json("sql", query, "--db", "many", **many) == [{"n": 130, "first": "0.db"}]
    assert cli_json("status", "--db", "many", **many)[0]["windows"]["all"]["runs"] == 1
    assert cli_json("verify", "--db", "many", **many)["entries"] == 130 * db.verify().entries
    assert "only reads" in cli("sql", "DELETE FROM runs", "--db", "many", code=2).stderr

    write("many/other.db", "not a database, whatever its name says")
    said = cli("verify", "--db", "many", code=1).stdout
    assert "other.db: BROKEN" in said and "130 of 131" in said
    assert "other.db is not a SQLite" in cli("status", "--db", "many", code=2).stderr
    assert "holds no .db" in cli("verify", "--db", write("empty/a", "").parent, code=2).stderr


def test_forget_lists_a_copy_outside_the_folder_that_shares_a_name(open_db):
    db = open_db()
    db.remember("The aardvark is called Bert")
    db.snapshot("backup/agent.db")
    said = cli("forget", "--matching", "aardvark", "--yes", "--db", ".agentdb").stdout
    assert "backup/agent.db" in said.partition("still hold it")[2]


def test_a_run_that_several_files_hold_counts_once(open_db):
    agent = agentdb.Agent("a", "Help.", model=making(("no_such_tool", {})))
    db, other = open_db(path="all/a.db"), open_db(path="all/b.db")
    db.snapshot("all/shared.db", run=db.run("One", agent=agent).id)
    db.snapshot("all/0-stale.db")
    db.run("Two", agent=agent), other.run("Three", agent=agent)
    other.merge("all/a.db")
    (status,) = cli_json("status", "--db", "all")
    assert status == cli_json("status", "--db", "all/b.db")[0]
    assert (status["windows"]["all"]["runs"], status["windows"]["all"]["tool_errors"]) == (3, 3)
