"""The vector stage alone, which no public call offers: the top 10 of 86,000, for 300 queries."""

from collections.abc import Callable, Iterable
from pathlib import Path

import apsw
import chromadb
import numpy as np
import sqlite_vec

import agentdb
from agentdb.search.embeddings import Floats
from bench.datasets import scifact_queries, scifact_sentences
from bench.embeddings import remembered_vectors
from bench.measure import median_ms, table, target, timed

_COUNT, _BATCH = 86_000, 2000
_ASKED = {"agentdb": 300, "Chroma": 300, "sqlite-vec `vec0`": 10}  # in each of five turns
Store = tuple[Callable[[range, Floats], object], Callable[[Floats], Iterable[int]]]


def run(data: Path) -> None:
    with agentdb.open("ours.db") as db, remembered_vectors():
        embedder = db._core.knowledge.models.embedder
        vectors = np.array(
            [rows[0] for rows in embedder.embed_documents(scifact_sentences(data)[:_COUNT])]
        )
        queries = [embedder.embed_query(text) for text, _ in scifact_queries(data, "test")]
        assert len(vectors) == _COUNT
        best = [set(np.argsort(-(vectors @ query))[:10].tolist()) for query in queries]
        stores = {"agentdb": _ours(db), "Chroma": _chroma(), "sqlite-vec `vec0`": _vec0()}
        rows = {}
        for name, (add, search) in stores.items():
            batches = (range(start, start + _BATCH) for start in range(0, _COUNT, _BATCH))
            seconds = sum(timed(add, ids, vectors[ids.start : ids.stop])[0] for ids in batches)
            found = [
                len(ids.intersection(search(query)))
                for ids, query in zip(best, queries, strict=True)
            ]
            rows[name] = (np.mean(found) / 10, _COUNT / seconds)
        turns = [
            [median_ms(stores[name][1], queries[: _ASKED[name]]) for name in stores]
            for _ in range(5)
        ]
    rows = {name: (ms, *rows[name]) for name, ms in zip(stores, np.median(turns, 0), strict=True)}
    table(
        ("Store", "Median ms", "Recall", "Inserts a second"),
        ((n, ms, f"{r:.4f}", i) for n, (ms, r, i) in rows.items()),
    )
    ours, chroma, vec0 = rows.values()
    target("Recall", ours[1], least=0.99)
    target("Search, times as fast as vec0", vec0[0] / ours[0], least=10)
    target("Search, times as fast as Chroma", chroma[0] / ours[0], least=1.25)
    target("Inserts, times Chroma's rate", ours[2] / chroma[2], least=5)


def _ours(db: agentdb.AgentDB) -> Store:
    index = db._core.knowledge.library.index.vectors
    return lambda ids, rows: (index.add(ids, rows), index.seal()), lambda q: index.nearest(q, 10)


def _chroma() -> Store:
    client = chromadb.PersistentClient("chroma", chromadb.Settings(anonymized_telemetry=False))
    store = client.create_collection(
        "vectors", configuration={"hnsw": {"space": "cosine"}}, embedding_function=None
    )
    return (
        lambda ids, rows: store.add(list(map(str, ids)), rows),
        lambda query: map(int, store.query([query], n_results=10, include=["distances"])["ids"][0]),
    )


def _vec0() -> Store:
    connection = apsw.Connection("vec0.db")
    connection.enable_load_extension(True)
    connection.load_extension(sqlite_vec.loadable_path())
    connection.execute("CREATE VIRTUAL TABLE v USING vec0 (embedding float[384])")

    def add(ids: range, rows: Floats) -> None:
        with connection:
            connection.executemany(
                "INSERT INTO v (rowid, embedding) VALUES (?, ?)",
                zip(ids, map(bytes, rows), strict=True),
            )

    nearest = "SELECT rowid FROM v WHERE embedding MATCH ? AND k = 10"
    return add, lambda query: connection.execute(nearest, (bytes(query),)).get
