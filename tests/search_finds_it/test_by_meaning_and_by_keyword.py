import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import HANDBOOK, cli, cli_json, column, configure
from support.server import Raw

from agentdb.errors import UsageError
from agentdb.search.items import item_of
from agentdb.search.vectors import VectorIndex

PARAPHRASE = "undoing a bad version that went live"


@pytest.fixture
def handbook(open_db):
    db = open_db(models=True)
    db.index(HANDBOOK)
    return db


def test_meaning_finds_what_keywords_cannot_and_scores_compare(handbook):
    hit = handbook.search(PARAPHRASE)[0]
    assert hit.heading == "Deploys > Rolling back" and hit.logit < 0 < hit.score
    exact, off_topic = (
        handbook.search(q)[0].score for q in ("how long are backups kept", "lentil soup")
    )
    assert 1 > exact > 0.8 > 0.1 > off_topic
    assert handbook.search("lentil soup", min_score=0.1) == []
    assert handbook.search(PARAPHRASE, rerank=False)[0].logit is None


def test_odd_queries_are_text(handbook):
    for query in ("don't", "a AND", '"', "*", "col:x", "NEAR(a b)", "-", "[SEP]", "\0", "\ud800"):
        assert isinstance(handbook.search(query), list)
    assert "TCK-204" in handbook.search("TCK-204")[0].content


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(query=st.text())
def test_no_query_raises(query, db):
    db.add_documents(["something to find"])
    assert len(db.search(query)) <= 1


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("数据", "我们每晚备份数据库并保留三十天"),
        ("東京", "明日は東京で会議があります"),
        ("猫", "我的猫很小"),
        ("cafe", "Meet at the café"),
    ],
)
def test_keywords_find_unspaced_and_accented_words(query, text, db):
    db.add_documents([text, "天气很好", "Something else"])
    assert [hit.content for hit in db.search(query)] == [text]


def test_a_filter_comes_before_ranking(open_db):
    db = open_db(models=True)
    near = [{"id": n, "text": f"Backups are kept for {n} days."} for n in range(300)]
    far = {
        "id": "far",
        "text": "Soup at noon.",
        "metadata": {"tags": ["x"], "a'\"b": 2, "ok": True},
    }
    db.add_documents([*near, far])
    for where in (
        {"tags": "x"},
        {"tags": ["y", "x"]},
        {"a'\"b": {"$gt": 1, "$lte": 2}},
        {"ok": True},
    ):
        assert [hit.source for hit in db.search("backups", where=where)] == ["far"]
    assert db.search("backups", where={"a'\"b": "2"}) == []
    with pytest.raises(UsageError, match=r"\$like"):
        db.search("backups", where={"tags": {"$like": "x"}})


def remote(server, vector_of, model="e"):
    def respond(request):
        texts = enumerate(request.body["input"])
        return Raw({"data": [{"index": i, "embedding": vector_of(text)} for i, text in texts]})

    server.respond = respond
    return {"provider": "lmstudio", "model": model, "baseUrl": server.url}


def scattered(text):
    return np.random.default_rng(list(text.encode())).normal(size=16).tolist()


def test_top_k_of_5000(open_db, server):
    db = open_db(embedder=remote(server, scattered))
    db.add_documents(f"document {n}" for n in range(5100))
    assert len({hit.id for hit in db.search("unrelated", 5000)}) == 5000
    with pytest.raises(UsageError, match="top_k"):
        db.search("x", 0)


@pytest.mark.parametrize("bad", [0.0, None])
def test_a_vector_of_zeros_or_nan_is_refused_by_name(bad, open_db, server, heard):
    db = open_db(embedder=remote(server, lambda t: [bad] * 16 if "void" in t else scattered(t)))
    assert db.add_documents([{"id": "hollow", "text": "the void"}, "solid"]).embedded == 1
    assert "gave hollow a vector of zeros or NaN" in heard
    assert db.search("void")[0].source == "hollow"


def test_another_embedder_is_refused_until_a_reindex_that_can_resume(open_db, server):
    old = open_db(embedder=remote(server, scattered))
    old.add_documents(f"document {n}" for n in range(200))
    old.remember("A fact")
    configure(embedder=remote(server, scattered, "same-size"))
    assert "agentdb reindex" in cli("search", "document", code=2).stderr
    respond, calls = server.respond, len(server.seen)
    server.respond = lambda request: (
        respond(request) if len(server.seen) < calls + 3 else Raw("", 500)
    )
    assert "137" in cli("reindex", code=1).stderr
    server.respond = respond
    assert cli_json("reindex") == {"embedded": 137}
    assert cli_json("search", "document 7")[0]["content"] == "document 7"
    with pytest.raises(UsageError, match="cannot be mixed"):
        old.search("document")


def test_the_scan_agrees_with_exact_search_while_another_process_writes(open_db):
    ours, theirs = (VectorIndex(open_db()._core.store, 0) for _ in range(2))
    vectors = np.random.default_rng(1).normal(size=(9000, 64)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    present = np.zeros(9000, bool)

    def assert_exact():
        for query in vectors[::450]:
            best = np.argsort(np.where(present, -(vectors @ query), 9))[:10]
            assert list(ours.nearest(query, 10)) == [item_of(int(n), 0) for n in best]

    for part in (slice(0, 5000), slice(5000, 9000)):
        theirs.add([item_of(n, 0) for n in range(9000)[part]], vectors[part])
        theirs.seal()
        present[part] = True
        assert_exact()
    for gone in range(0, 9000, 900):
        theirs.remove([gone])
        present[gone] = False
    assert_exact()


def test_a_long_chunk_gets_several_vectors_and_its_end_is_found(open_db):
    db = open_db(models=True)
    db.add_documents(
        [{"id": "long", "text": "1 2 3 4 5 6 7 8 9 " * 40 + "Glaciers carve valleys. " * 40}]
    )
    assert column(db, "SELECT count(*) FROM chunks") < column(db, "SELECT count(*) FROM vectors")
    nearest = (
        "SELECT min(vec_distance_cosine(embedding, embed('ice shapes mountains'))) FROM vectors"
    )
    assert column(db, nearest)[0] < 0.7


def test_sql_has_vector_functions_and_embed(handbook):
    (row,) = cli_json(
        "sql",
        "SELECT content FROM chunks JOIN vectors USING (item) "
        f"ORDER BY vec_distance_cosine(embedding, embed('{PARAPHRASE}')) LIMIT 1",
    )
    assert "roll back" in row["content"]


@pytest.mark.parametrize("user", [None, "ann"])
@pytest.mark.parametrize("rivals", [7, 250])
def test_by_keywords_alone_the_text_with_every_word_is_first(rivals, user, db):
    db = db.for_user(user) if user else db
    both = f"The wombat sleeps. {'Nothing else happens here today. ' * 20}It has a password."
    others = [f"{word} {n}" for n in range(rivals) for word in ("Password", "Wombat")]
    db.add_documents([*others, both])
    first, second = db.search("wombat password")[:2]
    assert first.content == both and first.score > second.score
