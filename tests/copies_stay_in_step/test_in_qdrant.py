"""Against the official client's local mode. No Qdrant server is run, but for a stand-in."""

import shutil
from contextlib import closing

import pytest
from qdrant_client import QdrantClient
from support import bytes_on_disk, cli, cli_json, configure
from support.server import Raw, dead_url, fail

TO = ("mirror", "--to", "qdrant+file:qdrant")


@pytest.fixture
def db(open_db):
    configure()
    db = open_db(models=True)
    db.add_documents([{"id": "backups", "text": "Backups are kept for a month.", "team": "ops"}])
    db.add_documents([{"id": "long", "text": "The canteen serves soup. " * 200}])
    db.for_user("ada").add_documents([{"id": "diary", "text": "My cat is called Zorblatt."}])
    return db


def payloads():
    with closing(QdrantClient(path="qdrant")) as client:
        return [point.payload for point in client.scroll("agentdb", limit=100)[0]]


def test_chunks_arrive_once_with_their_user_and_metadata_and_can_be_searched(db):
    (first,), (again,) = cli_json(*TO), cli_json(*TO)
    assert (first["entries"], first["rows"]) == (3, len(db.sql("SELECT 1 FROM chunks")))
    assert (again["status"], len(payloads())) == ("unchanged", first["rows"])
    assert {p["source"]: p["user"] for p in payloads()} == {
        "backups": None,
        "long": None,
        "diary": "ada",
    }
    query = db._core.knowledge.models.embedder.embed_query("How long do we retain snapshots?")
    with closing(QdrantClient(path="qdrant")) as client:
        (best,) = client.query_points("agentdb", query.tolist(), limit=1).points
    assert best.payload["metadata"] == {"team": "ops"} and "a month" in best.payload["text"]


def test_erasures_and_changes_carry_over_and_a_stale_copy_brings_nothing_back(db):
    db.snapshot("stale.db")
    cli(*TO)
    db.forget(user="ada")
    db.remove_documents("long")
    db.add_documents([{"id": "backups", "text": "Backups are kept for a year."}])
    for files in ((), ("stale.db",)):
        cli(*TO, *files)
        assert [payload["text"] for payload in payloads()] == ["Backups are kept for a year."]
    assert b"zorblatt" not in bytes_on_disk()


def test_a_rewritten_file_and_another_embedder_are_left_out(db, open_db):
    db.snapshot("early.db")
    db.remember("Something later")
    db.snapshot("file.db")
    cli(*TO, "file.db")
    shutil.copy("early.db", "file.db")
    assert "--accept-rewritten" in cli(*TO, "file.db", code=1).stdout
    cli(*TO, "file.db", "--accept-rewritten")
    other = open_db(path="other.db", models=True, embedder={"pooling": "cls"})
    other.add_documents(["Another text"])
    assert "delete that collection" in cli(*TO, "other.db", code=1).stdout


def test_a_bad_address_is_named(db):
    assert "qdrant+https://" in cli("mirror", "--to", "qdrant://host", code=2).stderr
    assert "safe to try again" in cli("mirror", "--to", f"qdrant+{dead_url()}", code=1).stderr


def test_an_erasure_reaches_a_cloud_whose_collection_lacks_the_index(db, server):
    """Qdrant Cloud refuses a filter on a field that has no index."""
    indexed, deleted = set(), []
    vectors = {"size": 4, "distance": "Cosine"}
    config = {
        "params": {"vectors": vectors},
        "hnsw_config": {"m": 16, "ef_construct": 100, "full_scan_threshold": 1},
        "optimizer_config": {"default_segment_number": 0, "flush_interval_sec": 5},
    }
    info = {"status": "green", "optimizer_status": "ok", "segments_count": 1, "config": config}

    def respond(request):
        action = request.path.partition("?")[0].rpartition("/")[2]
        if action == "index":
            indexed.add(request.body["field_name"])
        if action in ("count", "delete") and "entry_hash" not in indexed:
            return fail(400, "Index required but not found")
        if action == "delete":
            deleted.append(request.text)
        results = {
            "exists": {"exists": True},
            "agentdb": info | {"payload_schema": {}},
            "count": {"count": 1},
        }
        is_a_lookup = (request.method, action) == ("POST", "points")
        result = [] if is_a_lookup else results.get(action, {"status": "completed"})
        return Raw({"result": result, "status": "ok"})

    server.respond = respond
    db.forget(user="ada")
    db.remove_documents("long")
    db.remove_documents("backups")
    cli("mirror", "--to", f"qdrant+{server.origin}")
    assert len(deleted) == 1
