"""A real Postgres, on a port of its own. Only the test of vectors needs pgvector."""

import os
import shutil
import tempfile
from pathlib import Path

import psycopg
import pytest
from support import HANDBOOK, cli, cli_json, column
from support.programs import need, run_or_skip
from support.server import call, free_port

from agentdb.integrations.postgres import VIEWS


@pytest.fixture(scope="module")
def postgres():
    need("initdb", "pg_ctl")
    port, user = free_port(), "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(what, *command):
            run_or_skip([*command, "-D", f"{folder}/data"], what, user=user, cwd=folder)

        settings = ["--username=audit", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        run("make a cluster", "initdb", *settings, "--no-sync")
        options = f"-F -h 127.0.0.1 -p {port} -k {folder}"
        run("start Postgres", "pg_ctl", "start", "-w", "-l", f"{folder}/log", "-o", options)
        yield f"postgresql://audit@127.0.0.1:{port}"
        run("stop Postgres", "pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def pgvector(postgres):
    with psycopg.connect(f"{postgres}/postgres") as connection:
        try:
            connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
        except psycopg.Error as error:
            pytest.skip(f"Postgres cannot load pgvector: {error.diag.message_primary}")


class Mirror:
    def __init__(self, url):
        self.url = url

    def __call__(self, *arguments, **options):
        return cli_json("mirror", "--to", self.url, *arguments, **options)

    def rows(self, query):
        with psycopg.connect(self.url, options="-c search_path=agentdb,public") as connection:
            return connection.execute(query).fetchall()

    def tables(self):
        rows = self.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'agentdb'")
        return {name for (name,) in rows}

    def everything(self, columns="xmin::text, t::text"):
        tables = self.tables()
        assert tables >= {*VIEWS, "entries", "files"}
        return {name: sorted(self.rows(f"SELECT {columns} FROM {name} AS t")) for name in tables}

    def assert_same_as(self, db):
        for view in VIEWS:
            there = [entry for (entry,) in self.rows(f"SELECT entry FROM {view} ORDER BY 1")]
            assert there == column(db, f"SELECT entry FROM {view} ORDER BY 1"), view
        for query in (
            "id, status, answer, quality FROM runs",
            "id, decision FROM decisions",
            "id, content FROM memories",
        ):
            assert sorted(self.rows(f"SELECT {query}")) == sorted(
                db._core.query(f"SELECT {query}").rows
            )


@pytest.fixture
def mirror(postgres):
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as connection:
        connection.execute("DROP DATABASE IF EXISTS fleet")
        connection.execute("CREATE DATABASE fleet")
    return Mirror(f"{postgres}/fleet")


def test_twice_changes_nothing_and_later_changes_follow(mirror, history, server, open_db):
    db, runs = history
    assert mirror()[0]["status"] == "updated"
    before = mirror.everything()
    assert mirror()[0]["status"] == "unchanged" and mirror.everything() == before
    mirror.assert_same_as(db)

    server.script("Done.")
    db.resume(runs["paused"].id)
    db.feedback(runs["cited"].id, 0.9)
    db.remember("Deploys never freeze", key="freeze")
    db.invalidate("docs/oncall.md", by="ops", reason="Old")
    db.graph.remove_edge("api", "calls", "db")
    assert 0 < mirror()[0]["entries"] < 30
    mirror.assert_same_as(db)
    untouched = set(before["runs"]) & set(mirror.everything()["runs"])
    assert len(untouched) == 5

    open_db(observability={"retention": {"maxEntries": 0}}).prune()
    mirror()
    assert mirror.rows("SELECT count(*), count(result) FROM tool_calls") == [(4, 0)]


def test_an_erased_fact_is_gone_there_too_and_no_stale_copy_brings_it_back(mirror, open_db, server):
    db = open_db(server.entry(), models=True)
    db.index(HANDBOOK)
    db.remember(
        "Zorblat keeps the keys", key="keys", source="a\0b", metadata={"odd": "a\0b \\u0000"}
    )
    server.script(call("recall", query="keys\0"), "Zorblat does.")
    run = db.run("Who keeps the keys?")
    db.snapshot("stale.db")
    mirror()
    assert "Zorblat" in str(mirror.everything())

    db.forget(matching="zorblat")
    db.invalidate(str(HANDBOOK / "backups.md"), by="ops", reason="Old")
    mirror()
    assert "zorblat" not in str(mirror.everything()).lower()
    mirror.assert_same_as(db)

    assert mirror("stale.db")[0]["status"] == "unchanged"
    stale = open_db(path="stale.db", models=True)
    stale.feedback(run.id, 0.5)
    stale.remember("Nobody keeps the keys", key="keys")
    assert mirror("stale.db")[0]["diverged_at"]
    assert "zorblat" not in str(mirror.everything()).lower()
    assert [result["status"] for result in mirror(db.path, "stale.db")] == ["unchanged"] * 2


def test_vectors_are_searchable_and_go_with_their_text(pgvector, mirror, open_db):
    db, count = open_db(models=True), "SELECT count(*) FROM vectors"
    db.index(HANDBOOK)
    db.remember("Zorblat keeps the keys", key="keys")
    mirror()
    fact = "(SELECT embedding FROM vectors JOIN memories USING (entry_hash) WHERE key = 'keys')"
    assert mirror.rows(f"{count} WHERE embedding <=> {fact} < 0.001") == [(1,)]
    before = mirror.rows(count)

    db.forget(matching="zorblat")
    db.invalidate(str(HANDBOOK / "backups.md"), by="ops", reason="Old")
    mirror()
    assert before > mirror.rows(count) == db._core.query(count).rows


def test_without_pgvector_all_but_the_vectors_is_mirrored(mirror, open_db):
    # This role may not switch an extension on, so the test holds where pgvector is installed too.
    with psycopg.connect(mirror.url) as connection:
        connection.execute("CREATE ROLE guest LOGIN")
        connection.execute("CREATE SCHEMA agentdb AUTHORIZATION guest")
    db = open_db(models=True)
    db.index(HANDBOOK)
    said = cli("mirror", "--to", mirror.url.replace("audit@", "guest@")).stderr
    assert "no pgvector" in said and "vectors" not in mirror.tables()
    mirror.assert_same_as(db)


def test_copies_are_told_apart_and_a_rewritten_or_broken_file_is_refused(mirror, open_db):
    db = open_db(path="files/a.db")
    db.remember("Shared")
    shared = db.snapshot("files/b.db").entries
    db.snapshot("old.db")
    for name in "ab":
        copy = open_db(path=f"files/{name}.db")
        copy.remember(f"Only in {name}")
        copy.close()
    db.close()
    mirror("files")
    assert mirror.rows("SELECT diverged_at FROM files") == [(shared + 1,)] * 2
    assert len(mirror.rows("SELECT content FROM memories")) == 3

    Path("old.db").replace("files/a.db")
    assert [result["status"] for result in mirror("files", code=1)] == ["rewritten", "unchanged"]
    mirror("files", "--accept-rewritten")
    open_db(path="files/b.db")._core.store.write(
        "UPDATE payloads SET body = replace(body, 'Only', 'Also')"
    )
    assert [result["status"] for result in mirror("files", code=1)] == ["unchanged", "broken"]


def test_a_snapshot_of_one_run_takes_nothing_away_in_either_order(mirror, history):
    db, runs = history
    db.snapshot("one.db", run=runs["cited"].id)
    for file in ("one.db", db.path, "one.db"):
        mirror(file)
    assert mirror.rows("SELECT count(task), count(origin) FROM runs") == [(8, 1)]


@pytest.mark.parametrize("order", ["shared, erased, shared", "erased, shared"])
def test_a_shared_run_does_not_keep_what_its_own_file_has_erased(order, mirror, db, server):
    server.script(call("remember", text="Zorblat is ill"), "Zorblat is noted")
    run = db.run("Who is ill?", grants=["remember"])
    db.snapshot("shared.db", run=run.id)
    db.forget(matching="Zorblat")
    for file in order.split(", "):
        mirror("shared.db" if file == "shared" else db.path)
    tables = {view: mirror.rows(f"SELECT * FROM {view}") for view in VIEWS}
    assert "Zorblat" not in repr(tables) and "[erased] is noted" in repr(tables["runs"])


def test_a_server_that_is_down_is_named_without_its_password(history):
    said = cli(
        "mirror", "--to", f"postgresql://u:hunter2secret@127.0.0.1:{free_port()}/x", code=1
    ).stderr
    assert "Cannot connect" in said and "hunter2" not in said


def test_rows_name_their_user_and_an_erased_user_goes_from_the_mirror(mirror, db):
    for name in ("quillon", "bob"):
        db.for_user(name).remember(f"{name} drinks tea")
    mirror(db.path)
    assert mirror.rows('SELECT "user" FROM memories ORDER BY 1') == [("bob",), ("quillon",)]
    db.forget(user="quillon")
    mirror(db.path)
    assert "quillon" not in str(mirror.everything()) and "bob drinks" in str(mirror.everything())
