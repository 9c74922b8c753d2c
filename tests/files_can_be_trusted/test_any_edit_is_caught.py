import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import apsw
import pytest
from langgraph.graph import START, MessagesState, StateGraph
from support import HANDBOOK, cli, cli_json, column, configure, write
from support.media import png
from support.programs import need_ssh_keygen

import agentdb
from agentdb.errors import StoreError, UsageError
from agentdb.langgraph import Saver
from agentdb.testing import ScriptedModel

CACHES = ("vectors", "vector_blocks", "vector_signs", "unembedded", "memory_use", "cache_info")


def test_one_changed_word_in_the_bytes_names_its_entry():
    configure()
    run = cli_json("run", "How long are backups kept?", "--source", HANDBOOK)
    (outcome,) = cli_json("sql", "SELECT seq FROM entries WHERE kind = 'outcome'")
    data = Path(".agentdb/agent.db").read_bytes()
    at = data.index(b"thirty", data.index(b'{"answer":'))
    write("copy.db", data[:at] + b"ninety" + data[at + 6 :])
    said = cli("verify", "--db", "copy.db", code=1).stdout
    assert f"entry {outcome['seq']} (outcome of run {run['run_id']}) was changed" in said
    assert cli_json("verify", "--db", "copy.db", code=1)["broken_at"] == outcome["seq"]


def single_edit(connection, chance):
    tables = connection.execute(
        "SELECT name FROM pragma_table_list WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    )
    table = chance.choice(sorted(name for (name,) in tables if name not in CACHES))
    columns = connection.execute("SELECT name, type FROM pragma_table_info(?)", (table,)).fetchall()
    key, rows = columns[0][0], connection.execute(f"SELECT * FROM {table}").fetchall()
    row, other = chance.sample(rows, 2)
    insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})"
    match chance.choice(["update", "update", "delete", "insert", "reorder"]):
        case "update":
            at = chance.randrange(len(row))
            value, is_text = row[at], columns[at][1] == "TEXT"
            value = len(value) if isinstance(value, bytes) else value
            cut = chance.randrange(len(value) + 1) if is_text and value else 0
            changed = (
                f"{(value or '')[:cut]}0{(value or '')[cut:]}" if is_text else (value or 0) + 1
            )
            new = chance.choice([changed, changed, other[at], None])
            connection.execute(
                f"UPDATE {table} SET {columns[at][0]} = ? WHERE {key} = ?", (new, row[0])
            )
        case "delete":
            connection.execute(f"DELETE FROM {table} WHERE {key} = ?", (row[0],))
        case "insert":
            following = [r[0] + (1 if isinstance(r[0], int) else "1") for r in (row, rows[-1])]
            connection.execute(insert, (chance.choice([0, *following]), *row[1:]))
        case "reorder":
            connection.execute(f"DELETE FROM {table} WHERE {key} IN (?, ?)", (row[0], other[0]))
            connection.executemany(insert, [(row[0], *other[1:]), (other[0], *row[1:])])
    return table if connection.execute(f"SELECT * FROM {table}").fetchall() != rows else None


@pytest.mark.untraced
def test_each_of_a_thousand_single_edits_is_caught(history):
    class Undo(Exception):
        pass

    db, _ = history
    nodes = StateGraph(MessagesState).add_node("node", lambda _: {}).add_edge(START, "node")
    graph = nodes.compile(Saver(db))
    pay = agentdb.tool(lambda: "Paid", name="pay", protected=True)
    clerk = agentdb.Agent("clerk", "Pay", tools=[pay], model=ScriptedModel(lambda _: ("pay", {})))
    for shade in range(2):
        db.run("Go", agent=clerk, on_denied="pause")
        image = agentdb.Attachment(png(shade), "image/png")
        db.for_user(f"user {shade}").add_messages("c", [{"content": "See", "attachments": [image]}])
        graph.invoke({"messages": ["Hello"]}, {"configurable": {"thread_id": f"thread {shade}"}})
    db.forget(matching="Tuesday")
    db.snapshot("copy.db")
    chance, caught = random.Random(7), []
    # SQLite itself refuses some of the edits.
    refused = (apsw.ConstraintError, apsw.MismatchError, apsw.SQLError)
    with agentdb.open("copy.db") as copy:
        head = copy.verify().head
        with copy._core.store.locked() as connection:
            connection.pragma("foreign_keys", False)
        while len(caught) < 1000:
            with suppress(Undo), copy._core.store.transaction() as connection:
                with suppress(*refused):
                    if table := single_edit(connection, chance):
                        assert not copy.verify(head=head).valid, (table, len(caught))
                        caught.append(table)
                raise Undo
        assert copy.verify(head=head).valid and len(set(caught)) >= 6


def test_only_a_head_kept_elsewhere_shows_a_cut_tail(open_db):
    db = open_db()
    db.remember("One")
    shutil.copy(db.path, "earlier.db")
    db.remember("Two")
    head = db.verify().head
    assert cli_json("verify", "--db", "earlier.db")["valid"]
    assert "cut or rewritten" in cli("verify", "--db", "earlier.db", "--head", head, code=1).stdout
    db.remember("Three")
    assert db.verify(head=head.upper(), strict=True).valid
    with pytest.raises(UsageError, match="64 hex digits"):
        db.verify(head=head[:8])


def test_removals_since_the_head_are_listed_and_fail_a_strict_check(open_db):
    db = open_db()
    first, second = db.remember("One"), db.remember("Two")
    payload = db.sql("SELECT * FROM payloads WHERE seq = ?", [second.entry])[0]
    db.forget(first.id)
    head = db.verify().head
    assert db.verify(head=head, strict=True).valid and not db.verify(strict=True).valid
    db.forget(second.id)
    assert cli("verify", "--head", head).stdout.count("erased 1 payload\n") == 1
    cli("verify", "--head", head, "--strict", code=1)
    db._core.store.write("INSERT INTO payloads VALUES (:seq, :salt, :body)", payload)
    assert "is back" in db.verify().reason


def test_a_signed_snapshot_proves_who_vouched_for_its_head(open_db):
    need_ssh_keygen()
    for name in ("mine", "other"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name], check=True)
    db = open_db()
    db.remember("One")
    cli("snapshot", "signed.db", "--sign", "mine")
    team = write("team", f"# keys\r\nauditor {Path('mine.pub').read_text()}")

    def check(signer, code):
        return cli("verify", "--db", "signed.db", "--signer", signer, code=code)

    assert "Signed by key SHA256:" in check("mine.pub", 0).stdout
    assert "Signed by auditor" in check(team, 0).stdout
    assert "no signature by a key in other.pub" in check("other.pub", 1).stdout
    assert "must hold a public key" in check("mine", 2).stderr
    assert not db.verify(signer="mine.pub").valid
    open_db(path="signed.db").remember("Slipped in")
    assert "was added after" in check("mine.pub", 1).stdout
    assert "cannot sign" in cli("snapshot", "no.db", "--sign", "absent", code=2).stderr
    db._core.store.write("UPDATE payloads SET body = replace(body, 'One', 'Two')")
    with pytest.raises(StoreError, match="does not verify"):
        db.snapshot("no.db", sign="mine")
    assert not list(Path().glob("*no.db*"))


WRITER = """
import sys, agentdb
with agentdb.open(config={"embedder": {"provider": "none"}}) as db:
    for n in range(500):
        db.remember(f"{sys.argv[1]} {n}")
"""


@pytest.mark.untraced
def test_sixteen_writers_beside_readers_and_snapshots_leave_one_chain(open_db):
    db, snapshots = open_db(), []
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, str(n)], stderr=subprocess.PIPE)
        for n in range(16)
    ]
    while any(writer.poll() is None for writer in writers):
        snapshots.append(cli_json("snapshot", "snapshot.db"))
        Path("snapshot.db").unlink()
        db.recall("7")
    for writer in writers:
        assert b"locked" not in writer.communicate()[1] and writer.returncode == 0
    assert column(db, "SELECT count(*) FROM memories") == [8000] and db.verify().valid
    assert snapshots and all(
        db.verify(head=s["head"]).valid for s in snapshots[:: len(snapshots) // 3 + 1]
    )
