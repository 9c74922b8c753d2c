"""Files of older formats in today's agentdb: read as they are, and migrated by the first write."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import CHECKOUT, NO_MODELS, column
from support.surface import TABLES

from agentdb.errors import AlteredSchemaError
from agentdb.store.schema import FORMAT


@pytest.fixture(params=["format-1.db", "format-1-runs.db", "format-2.db"])
def old(request):
    return Path(shutil.copy(CHECKOUT / "fixtures" / request.param, "old.db"))


def stock(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        *before, last = sql.split(";")
        connection.executescript(";".join(before))
        return connection.execute(last).fetchall()


def contents(db):
    return {name: db.sql(f"SELECT * FROM {name}") for name in TABLES}


def test_reading_changes_nothing_and_shows_what_migrating_does(old, open_db):
    before, chunks = old.read_bytes(), stock(old, "SELECT * FROM chunks")
    with open_db(path=old, readonly=True) as db:
        read, verified = contents(db), db.verify()
    assert old.read_bytes() == before and verified.valid
    migrated = open_db(path=old)
    assert column(migrated, "PRAGMA user_version") == [FORMAT]
    assert contents(migrated) == read and migrated.verify() == verified
    assert stock(old, "SELECT * FROM chunks") == chunks


def test_a_migrated_file_has_the_schema_of_a_new_one(old, open_db):
    open_db(path=old).close(), open_db(path="new.db").close()
    schema = "SELECT type, name, tbl_name, sql FROM sqlite_schema ORDER BY name"
    assert stock(old, schema) == stock("new.db", schema)


@pytest.mark.parametrize("readonly", [True, False])
def test_a_forged_view_is_caught_before_migrating_replaces_it(old, readonly, open_db):
    stock(old, "DROP VIEW chunks; CREATE VIEW chunks AS SELECT 'forged' AS content")
    before = old.read_bytes()
    with pytest.raises(AlteredSchemaError, match="chunks was changed"):
        open_db(path=old, readonly=readonly)
    assert old.read_bytes() == before


@pytest.mark.parametrize(
    "forgery",
    [
        "UPDATE payloads SET body = replace(body, 'e', 'E') WHERE seq = (SELECT max(entry) "
        "FROM document_versions)",
        "UPDATE run_totals SET tokens = tokens + 1",
        "UPDATE memory_versions SET namespace = 'another'",
    ],
)
def test_a_forged_row_is_caught_before_and_after_migrating(old, forgery, open_db):
    stock(old, forgery)
    found = open_db(path=old, readonly=True).verify()
    assert not found.valid and open_db(path=old).verify() == found


KILLED_AT_A_STATEMENT = f"""
import apsw, itertools, os, sys, agentdb
count = itertools.count()
def trace(cursor, sql, bindings):
    if sql.lstrip().startswith(("BEGIN IMMEDIATE", "DROP", "CREATE", "COMMIT", "PRAGMA wal")):
        if next(count) == int(sys.argv[1]):
            os.kill(os.getpid(), 9)
    return True
def watch(connection):
    if connection.filename.endswith("old.db"):
        connection.exec_trace = trace
apsw.connection_hooks.append(watch)
agentdb.open("old.db", config={NO_MODELS}).close()
"""


def test_a_kill_during_the_migration_loses_nothing(open_db):
    fixture, formats = CHECKOUT / "fixtures" / "format-1-runs.db", []
    with open_db(path=shutil.copy(fixture, "reference.db")) as db:
        expected = contents(db), db.verify()
    for statement in [*range(3), *range(3, 200, 8)]:
        shutil.copy(fixture, "old.db")
        done = subprocess.run([sys.executable, "-c", KILLED_AT_A_STATEMENT, str(statement)])
        for readonly in (True, False):
            with open_db(path="old.db", readonly=readonly) as db:
                formats += column(db, "PRAGMA user_version") * readonly
                assert (contents(db), db.verify()) == expected
        if done.returncode != -signal.SIGKILL:
            break
    assert done.returncode == 0 and formats.count(1) > 5 and formats[-1] == FORMAT


def test_a_table_of_ones_own_gives_way_to_a_new_name_and_keeps_its_rows(old, open_db, heard):
    stock(old, "CREATE TABLE entry_links (name); INSERT INTO entry_links VALUES ('mine'); SELECT 1")
    db = open_db(path=old)
    db.for_user("ann").remember("Tea")
    assert column(db, "SELECT name FROM entry_links_user") == ["mine"]
    assert "ann" in column(db, "SELECT name FROM users") and db.verify().valid
    assert any("entry_links_user" in message for message in heard.messages)
