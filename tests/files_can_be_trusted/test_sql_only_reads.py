import csv
import io
from pathlib import Path

import pytest
from support import HANDBOOK, cli, cli_json, column, configure

from agentdb.errors import UsageError


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM entries",
        "UPDATE runs SET answer = 'x'",
        "WITH x AS (SELECT 1) INSERT INTO cache_info SELECT 9, 'k', 'v'",
        "CREATE TEMP TABLE t (x)",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "PRAGMA query_only = 0",
        "PRAGMA wal_checkpoint",
        "BEGIN",
        "SELECT 1; DELETE FROM entries",
        "SELECT 1; SELECT 2",
        "SELECT load_extension('x')",
        "SELECT * FROM nowhere",
        "SELEC 1",
        "",
    ],
)
def test_sql_does_nothing_but_read(open_db, statement):
    db = open_db()
    db.remember("a fact")
    before = db.verify()
    db.sql("SELECT vec_version()")
    with pytest.raises(UsageError):
        db.sql(statement)
    assert db.verify() == before
    assert not Path("other.db").exists()
    db.remember("it can still be written to")


def test_sql_reads_in_every_ordinary_way(open_db):
    db = open_db()
    assert db.sql("SELECT 1 AS a, 2 AS a; -- done") == [{"a": 1, "a_2": 2}]
    assert column(db, "SELECT value FROM json_each(?)", "[1, 2]") == [1, 2]
    assert column(
        db,
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 2) SELECT * FROM n",
    ) == [1, 2]
    assert "cost_usd" in column(db, "SELECT name FROM pragma_table_info('runs')")
    assert column(db, "SELECT length(sha3('x', 512))") == [64]


def test_output_keeps_text_from_being_commands(open_db):
    text = '=HYPERLINK("x"), \x1b[2J\x9b \u202e and\na second line'
    open_db().remember(text)
    query = "SELECT content, -1 AS n, x'00ff' AS blob, NULL AS none FROM memories"
    assert cli_json("sql", query) == [{"content": text, "n": -1, "blob": "00ff", "none": None}]
    for format in ("table", "csv", "json"):
        assert not set(cli("sql", query, "--format", format).stdout) & set("\x1b\x9b\u202e")
    header, row = csv.reader(io.StringIO(cli("sql", "-", "--csv", stdin=query).stdout))
    assert header == ["content", "n", "blob", "none"]
    assert (row[0][:11], row[1:]) == ("'=HYPERLINK", ["-1", "00ff", ""])


def test_a_snapshot_is_whole_and_never_overwrites():
    configure()
    cli("run", "How long are backups kept?", "--source", HANDBOOK)
    assert cli_json("snapshot", "out/copy.db") == cli_json("verify")
    assert "never overwrites" in cli("snapshot", "out/copy.db", code=2).stderr
    assert [path.name for path in Path("out").iterdir()] == ["copy.db"]
    cli("remember", "a snapshot can be worked on", "--db", "out/copy.db")
