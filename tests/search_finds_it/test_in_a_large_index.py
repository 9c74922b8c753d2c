"""The coarse stages of a large index find what the exact ones would, and stay in step."""

import numpy as np
import pytest
from support import column

from agentdb.search import keywords
from agentdb.search.embeddings import unit_length
from agentdb.search.items import item_of
from agentdb.search.vectors import EXACT_UP_TO

COUNT = EXACT_UP_TO + 6000


@pytest.fixture(scope="module")
def vectors():
    """In clusters, and all to one side, as a model's are."""
    chance = np.random.default_rng(19)
    centres = chance.standard_normal((500, 200)) + 2
    return unit_length(centres[np.arange(COUNT) % 500] + 0.6 * chance.standard_normal((COUNT, 200)))


def index_of(db):
    return db._core.knowledge.library.index.vectors


def recall(index, vectors, kept, entries=None):
    found = []
    for query in unit_length(vectors[:COUNT:900] + 0.2 * vectors[7:COUNT:900]):
        best = kept[np.argsort(-(vectors[kept] @ query))[:10]]
        found.append(len({item_of(n, 0) for n in best} & set(index.nearest(query, 10, entries))))
    return np.mean(found) / 10


def test_signs_find_the_nearest_through_filters_removals_and_other_processes(open_db, vectors):
    db, every = open_db(), np.arange(COUNT)
    writer, reader = index_of(db), index_of(open_db(readonly=True))
    for start in range(0, COUNT, 5000):
        writer.add([item_of(n, 0) for n in range(start, COUNT)[:5000]], vectors[start:][:5000])
        writer.seal()
        assert recall(reader, vectors, every[: start + 5000]) >= 0.99
    assert column(db, "SELECT count(*) FROM vector_signs") == [6]
    assert len(reader._scan._shortlist(vectors[0], 32, None)) < COUNT / 5
    assert recall(reader, vectors, every[::400], every[::400].tolist()) == 1
    most = every[every % 9 > 0]
    assert recall(reader, vectors, most, most.tolist()) >= 0.99
    writer.remove([900])
    assert column(db, "SELECT count(*) FROM vector_signs") == [5]  # they were derived from it
    for _ in range(2):
        assert item_of(900, 0) not in reader.nearest(vectors[900], 10)
        assert recall(reader, vectors, every[every != 900]) >= 0.99
        writer.seal()


@pytest.mark.parametrize("with_users", [False, True])
def test_common_words_cost_a_bounded_amount_and_lose_no_rare_one(with_users, open_db, monkeypatch):
    db = open_db()
    if with_users:
        db.for_user("ada").remember("Hello")
    texts = {
        f"d{n}": f"cells {'patients ' * (n % 3 == 0)}{'study ' * (n % 4 == 0)}x{n}"
        for n in range(300)
    }
    texts |= {"rare": "a walrus", "both": "walrus patients"}
    db.add_documents([{"id": id, "text": text, "n": id} for id, text in texts.items()])
    queries = ["walrus patients cells", "patients study", "x7 study", "patients unheardof"]
    exact = [db.search(query, 2) for query in queries]
    monkeypatch.setattr(keywords, "EXACT_UP_TO", 100)
    monkeypatch.setattr(keywords, "MOST_SCORED", 30)
    bounded = [db.search(query, 2) for query in queries]
    assert bounded[:2] == exact[:2] and bounded[2][0] == exact[2][0] and len(bounded[3]) == 2
    assert len(db._core.knowledge.library.index.keywords.search("cells", 1000, None)) == 30
    assert [hit.source for hit in db.search("cells", where={"n": "d1"})] == ["d1"]
