"""`verify` does not cover the caches, so they must be unable to lie, and easy to rebuild."""

from contextlib import closing

import apsw
import pytest
from support import HANDBOOK, column, write
from support.server import call, fail

from agentdb.errors import StoreError


def edit(db, sql, *parameters):
    with closing(apsw.Connection(str(db.path))) as connection:
        connection.execute(sql, parameters)


@pytest.mark.parametrize("ending", ["invalidate", "replace", "remove"])
def test_a_planted_term_or_vector_brings_no_old_document_back(ending, open_db, server):
    db = open_db(server.entry(), models=True)
    db.add_documents([{"id": "price", "text": "The price is nine."}, "Something else."])
    (old,) = column(db, "SELECT item FROM chunks WHERE source = 'price'")
    (vector,) = column(db, "SELECT embedding FROM vectors WHERE item = ?", old)
    if ending == "invalidate":
        db.invalidate("price", by="finance", reason="Out of date")
    elif ending == "replace":
        db.add_documents([{"id": "price", "text": "The price is ten."}])
    else:
        db.remove_documents("price")
    (current,) = column(db, "SELECT min(item) FROM chunks")
    for item in (old, current + 7, 1 << 20, 999 << 20):
        edit(db, "INSERT INTO document_terms (rowid, terms) VALUES (?, 'price nine')", item)
        edit(db, "INSERT INTO vectors SELECT max(id) + 1, ?, ? FROM vectors", item, vector)
    edit(db, "UPDATE vector_blocks SET version = 1")
    assert not any("nine" in hit.content for hit in db.search("price nine"))
    server.script(call("search", query="price nine"), "Done.")
    db.run("What is the price?")
    assert "is nine" not in server.seen[-1].results[0]


def test_a_planted_term_brings_no_old_memory_back(open_db):
    db = open_db(models=True)
    old, new = (db.remember(f"The price is {n}", key="price") for n in ("nine", "ten"))
    for item in ((old.entry << 20) + 1, (new.entry << 20) + 5, 1 << 20):
        edit(db, "INSERT INTO memory_terms (rowid, terms) VALUES (?, 'price nine')", item)
    assert [hit.content for hit in db.recall("price nine")] == ["The price is ten"]


@pytest.mark.parametrize("half_done", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE cache_info SET value = '{' || value",
        "UPDATE cache_info SET value = CAST(x'ff' AS TEXT)",
        "UPDATE cache_info SET value = json_set(value, '$.baseline', 1) WHERE key = 'embedder'",
        "UPDATE vectors SET embedding = x'010203' WHERE id = 2",
        "UPDATE vectors SET embedding = zeroblob(length(embedding)) WHERE id = 2",
        "UPDATE vectors SET embedding = substr(embedding, 9)",
        "UPDATE vector_blocks SET labels = x'01', codes = x'0102'",
        "UPDATE document_terms_data SET block = x'ffffffffff' WHERE id >= 10",
        "UPDATE document_terms_config SET v = 99",
        "DELETE FROM memory_terms_data",
        "INSERT OR REPLACE INTO unembedded SELECT seq, seq % 2 FROM payloads",
    ],
)
def test_reindex_rebuilds_a_damaged_cache(damage, half_done, open_db):
    def found(db):
        hits = [*db.search("undoing a bad version"), *db.recall("when is the freeze?")]
        return [(hit.id, hit.score) for hit in hits]

    with open_db(models=True) as db:
        db.index(HANDBOOK)
        item = db.remember("Deploys freeze on Fridays")
        before = found(db)
    edit(db, damage)
    if half_done:  # then `reindex` keeps the vectors that are there
        edit(db, "REPLACE INTO unembedded VALUES (?, 1)", item.entry)
    db = open_db(models=True)
    try:
        found(db)
    except StoreError as error:
        assert "agentdb reindex" in str(error)
    db.reindex()
    assert found(db) == before and db.verify().valid


def test_a_damaged_note_of_a_circuit_or_of_retention_stops_no_run(open_db, server, heard):
    db = open_db(server.entry(), observability={"retention": {"maxEntries": 0}})
    server.script(*[fail(500)] * 3, "Fine.")
    db.run("One")
    assert len(column(db, "SELECT key FROM cache_info")) >= 3
    edit(db, "UPDATE cache_info SET value = '['")
    assert db.run("Two").answer == "Fine." and "not pruned" not in heard


def test_another_working_folder_ends_no_project_memory_or_document(open_db, project, monkeypatch):
    def current(db):
        sql = "SELECT content FROM memories WHERE tier = 'project' UNION SELECT text FROM documents"
        return set(column(db, sql))

    def work_in(folder):
        monkeypatch.chdir(folder)
        with open_db(path=project / "agent.db") as db:
            db.run("Anything", sources=["docs"])
            return current(db)

    write("AGENTS.md", "Never touch tests")
    write("docs/one.md", "First project")
    other = write("../other/docs/two.md", "Second project").parent.parent.resolve()
    first = {"Never touch tests", "First project"}
    assert work_in(project) == first
    assert work_in(other) == {*first, "Second project"}
    write("AGENTS.md", "Touch anything")
    assert work_in(other) == work_in(project) == {*first, "Second project"}
    (project / "AGENTS.md").unlink(), (project / "docs/one.md").unlink()
    assert work_in(project) == {"Second project"}


def test_a_project_that_has_moved_is_still_kept_up_to_date(open_db, project, monkeypatch):
    write("AGENTS.md", "Never touch tests"), write("STYLE.md", "Be brief")
    with open_db() as db:
        db.run("Anything")
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    write("STYLE.md", "")
    db = open_db()
    db.run("Anything")
    assert [item.key for item in db.memory.project.items()] == ["AGENTS.md"]
