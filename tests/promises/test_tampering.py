"""Whatever `verify` accepts, each public view returns what it did before."""

import random
import re
import shutil
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing
from hashlib import sha3_256

import pytest
from support import cli, column
from support.surface import TABLES

import agentdb

SPACES = ("\xa0", "\u2003", "\u3000", "\x1f", "\x85", "\u2028")


def stock(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def public_rows(path):
    with stock(path) as connection:
        connection.text_factory = bytes
        return {name: Counter(connection.execute(f"SELECT * FROM {name}")) for name in TABLES}


def is_accepted(path, head):
    try:
        with agentdb.open(path, readonly=True) as db:
            return db.verify(head=head, strict=True).valid
    except agentdb.AgentDBError:
        return False


def rewrite(connection, name, sql):
    connection.execute("PRAGMA writable_schema = ON")
    connection.execute("UPDATE sqlite_schema SET sql = ? WHERE name = ?", (sql, name))


def some_object(connection, chance, type):
    rows = connection.execute(
        "SELECT name, sql FROM sqlite_schema WHERE type = ? AND sql NOT NULL ORDER BY 1", (type,)
    )
    return chance.choice(rows.fetchall())


def read_from_a_look_alike(connection, chance):
    table, space = chance.choice(["entries", "payloads"]), chance.choice(SPACES[:3])
    views = connection.execute(
        "SELECT name, sql FROM sqlite_schema WHERE type = 'view' AND name NOT LIKE 'derive%' "
        f"AND sql LIKE '% {table} %' ORDER BY 1"
    )
    name, sql = chance.choice(views.fetchall())
    connection.execute(f"CREATE TABLE {table}{space} AS SELECT * FROM {table} WHERE seq % 2")
    rewrite(connection, name, sql.replace(f" {table} ", f" {table}{space} "))


def change_a_space(connection, chance):
    name, sql = some_object(connection, chance, chance.choice(["view", "table", "index"]))
    at = chance.choice([match.start() for match in re.finditer(r"\s", sql)] or [0])
    new = chance.choice([*SPACES, "  ", " --\n", " --\0\n", " /* ", "\r"])
    rewrite(connection, name, sql[:at] + new + sql[at + 1 :])


def end_a_view_early(connection, chance):
    name, sql = some_object(connection, chance, "view")
    rewrite(connection, name, " --\0\nWHERE ".join(sql.rsplit(" WHERE ", 1)))


def change_a_string(connection, chance):
    name, sql = some_object(connection, chance, "view")
    rewrite(connection, name, re.sub(r"'(\w+)'", r"'\1--\n'", sql, count=1))


def declare_a_view_twice(connection, chance):
    name, sql = some_object(connection, chance, "view")
    rewrite(connection, name, f"CREATE VIEW {name} AS SELECT 'forged'")
    again = (name, name, sql.replace("VIEW", chance.choice(["VIEW", "VIEW IF NOT EXISTS"]), 1))
    connection.execute("INSERT INTO sqlite_schema VALUES ('view', ?, ?, 0, ?)", again)


def hide_a_function(connection, chance):
    name = chance.choice(["json_each", "JSON_EACH", "pragma_table_list", "pragma_user_version"])
    connection.execute(f"CREATE TABLE {name} (key, value, user_version)")


def add_a_lying_index(connection, chance):
    """It is filled from an edited table, and stays when the table is put right."""
    table, field = chance.choice([("payloads", "body"), ("entries", "name")])
    right = connection.execute(f"SELECT {field}, seq FROM {table}").fetchall()
    connection.execute(f"UPDATE {table} SET {field} = replace({field}, 'a', 'o')")
    connection.execute(f"CREATE INDEX extra ON {table} (seq, {field})")
    (index,) = connection.execute("SELECT * FROM sqlite_schema WHERE name = 'extra'")
    connection.executescript(
        "PRAGMA writable_schema = ON; DELETE FROM sqlite_schema WHERE name = 'extra';"
        "PRAGMA writable_schema = RESET"
    )
    connection.executemany(f"UPDATE {table} SET {field} = ? WHERE seq = ?", right)
    connection.execute("PRAGMA writable_schema = ON")
    connection.execute("INSERT INTO sqlite_schema VALUES (?, ?, ?, ?, ?)", index)
    connection.execute("PRAGMA writable_schema = RESET")
    assert connection.execute("PRAGMA integrity_check").fetchone() != ("ok",)
    return "lies"


def swap_two_trees(connection, chance):
    type = chance.choice(["table", "index"])
    (one, _), (other, _) = (some_object(connection, chance, type) for _ in range(2))
    connection.execute("PRAGMA writable_schema = ON")
    connection.execute(
        "UPDATE sqlite_schema SET rootpage = (SELECT rootpage FROM sqlite_schema WHERE name = ?) "
        "WHERE name = ?",
        (other, one),
    )


def drop_something(connection, chance):
    type = chance.choice(["view", "index"])
    connection.execute(f"DROP {type} {some_object(connection, chance, type)[0]}")


def add_something_harmless(connection, chance):
    harmless = [
        "CREATE TABLE report AS SELECT * FROM runs",
        "CREATE INDEX mine ON entries (name, recorded_at)",
        "CREATE VIEW mine AS SELECT 1",
        "ANALYZE",
        "VACUUM",
    ]
    connection.execute(chance.choice(harmless))
    return "harmless"


EDITS = [
    *(read_from_a_look_alike, change_a_space, end_a_view_early, change_a_string, hide_a_function),
    *(declare_a_view_twice, add_a_lying_index, swap_two_trees, drop_something),
    add_something_harmless,
]


def test_no_change_to_the_schema_both_verifies_and_alters_a_view(history):
    head = history[0].snapshot("sound.db").head
    before, chance, refused = public_rows("sound.db"), random.Random(3), set()
    for edit in EDITS * 15:
        shutil.copy("sound.db", "edited.db")
        with stock("edited.db") as connection:
            verdict = edit(connection, chance)
        if is_accepted("edited.db", head):
            assert verdict != "lies" and public_rows("edited.db") == before, edit.__name__
        else:
            assert verdict != "harmless"
            refused.add(edit)
    assert len(refused) == len(EDITS) - 1


def test_a_view_that_is_forged_while_the_file_is_open_fails_verify(open_db):
    db = open_db()
    db.remember("True")
    forgery = "DROP VIEW memories; CREATE VIEW memories AS SELECT 'False' AS content"
    with stock(db.path) as connection:
        connection.executescript(forgery)
    assert "memories was changed" in db.verify().reason


@pytest.mark.parametrize(
    "edit", ["DELETE FROM open_runs", "REPLACE INTO open_runs SELECT entry FROM runs"]
)
def test_hiding_an_open_run_or_reopening_an_ended_one_fails_verify(edit, db, server):
    server.script("Done.", "- Look it up")
    assert db.run("Go").status == "completed"
    assert db.run("Go on", mode="plan").status == "paused"
    assert db.verify().valid
    with stock(db.path) as connection:
        connection.execute(edit)
    assert "open_runs disagrees" in db.verify().reason


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="OpenSSH is not installed")
@pytest.mark.parametrize("replaces_signature", [True, False])
def test_a_signature_entry_cannot_carry_an_unsigned_change(replaces_signature, open_db):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"], check=True)
    db = open_db()
    item = db.remember("Refunds need approval")
    db.snapshot("signed.db", sign="key")
    with stock("signed.db") as connection:
        if not replaces_signature:
            connection.execute(
                "INSERT INTO entries (seq, kind, recorded_at, facts, prev_hash, hash) SELECT "
                "seq + 1, kind, recorded_at, facts, hash, '' FROM entries WHERE kind = 'signature'"
            )
        last = "WHERE seq = (SELECT max(seq) FROM entries)"
        connection.execute(f"UPDATE entries SET ends = ? {last}", (item.entry,))
        (fields,) = connection.execute(
            "SELECT json_array(seq, kind, id, run_id, step, ends, recorded_at, status, name, "
            f"facts, digest, prev_hash) FROM entries {last}"
        ).fetchone()
        digest = sha3_256(fields.encode()).hexdigest()
        connection.execute(f"UPDATE entries SET hash = ? {last}", (digest,))
    assert column(open_db(path="signed.db", readonly=True), "SELECT * FROM memories") == []
    cli("verify", "signed.db")
    assert "was added after" in cli("verify", "signed.db", "--signer", "key.pub", code=1).stdout
