"""A run answers from a large new folder at once, and embeds it only while it waits for a model."""

import time

import pytest
from support import column, write
from support.server import call

from agentdb.search import indexer

FILES = 60
VECTORS = "SELECT count(DISTINCT item) FROM chunks JOIN vectors USING (item)"


@pytest.fixture
def db(open_db, server, monkeypatch):
    monkeypatch.setattr(indexer, "_EMBEDDED_WHOLE", 20)
    for number in range(FILES):
        write(f"notes/{number}.txt", f"Shelf {number} holds lentils and rice.")
    write("notes/car.txt", "The sedan broke down on the motorway.")
    return open_db(server.entry(), models=True)


def test_the_best_matches_get_vectors_and_the_rest_is_announced(db, server, heard):
    server.script(call("search", query="sedan"), "Done.")
    db.run("What happened to the sedan?", sources=["notes"])
    assert "on the motorway" in server.seen[-1].results[0]
    assert f"{FILES + 1} chunks are still to be embedded" in heard and "reindex" not in heard
    assert column(db, VECTORS + " WHERE source = 'notes/car.txt'") == [1]
    db.index("notes")
    assert column(db, VECTORS) == [FILES + 1] and not column(
        db, "SELECT 1 FROM unembedded WHERE NOT space"
    )


def test_closing_does_not_wait_for_the_rest(db, open_db):
    local = open_db({"name": "local"}, models=True)
    local.run("What happened to the sedan?", sources=["notes"])
    local.close()
    assert 0 < column(db, VECTORS)[0] < FILES


def test_a_slow_model_gives_it_time(db, server):
    server.respond = lambda _: time.sleep(1.5) or "Done."
    db.run("Say done.", sources=["notes"])
    assert column(db, VECTORS)[0] > 0


def test_a_small_folder_is_embedded_whole(db, server, heard):
    server.script("Done.")
    db.run("Say done.", sources=["notes/car.txt", "notes/1.txt"])
    assert column(db, VECTORS) == [2] and "still to be" not in heard
