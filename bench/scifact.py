"""nDCG@10 on SciFact's 300 test queries, through `db.search` with default settings."""

import math
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import agentdb
from agentdb.index.items import parts_of
from bench.datasets import scifact_queries
from bench.measure import table, target, timed

Queries = list[tuple[str, set[str]]]


def run(data: Path) -> None:
    queries = scifact_queries(data, "test")
    scores = _scores("int8.db", data, queries)
    with (  # no rounding error is tolerated, so the float graphs are kept
        patch.dict(os.environ, AGENTDB_CACHE_DIR=str(Path("float").absolute())),
        patch("agentdb.models.prepare._TOLERANCE", {"embedder": 0, "reranker": 0}),
    ):
        exact = _scores("float.db", data, queries)
    table(
        ("Method", "nDCG@10", "With float models", "ms a query"),
        ((name, f"{s:.4f}", f"{exact[name][0]:.4f}", ms) for name, (s, ms) in scores.items()),
    )
    target("db.search", scores["db.search"][0], least=0.735)
    target("Loss against float", exact["db.search"][0] - scores["db.search"][0], most=0.005)


def _scores(path: str, data: Path, queries: Queries) -> dict[str, tuple[float, float]]:
    with agentdb.open(path) as db:
        db.index(data / "scifact" / "corpus.jsonl")
        index, embedder = db._core.knowledge.library.index, db._core.knowledge.models.embedder
        names = {
            row["entry"]: row["source"] for row in db.sql("SELECT entry, source FROM documents")
        }

        def sources(items: dict[int, float]) -> list[str]:
            return [names[parts_of(item)[0]] for item in items]

        methods: dict[str, Callable[[str], list[str]]] = {
            "Vectors only": lambda q: sources(index.vectors.nearest(embedder.embed_query(q), 30)),
            "BM25 only": lambda q: sources(index.keywords.search(q, 30, None)),
            "Both, `rerank=False`": lambda q: [hit.source for hit in db.search(q, rerank=False)],
            "db.search": lambda q: [hit.source for hit in db.search(q)],
        }
        results = {name: timed(_ndcg, method, queries) for name, method in methods.items()}
    return {name: (score, 1000 * s / len(queries)) for name, (s, score) in results.items()}


def _ndcg(search: Callable[[str], list[str]], queries: Queries) -> float:
    def gain(hits: list[bool]) -> float:
        return sum(hit / math.log2(rank) for rank, hit in enumerate(hits[:10], 2))

    return statistics.mean(
        gain([source in relevant for source in dict.fromkeys(search(text))])
        / gain([True] * len(relevant))
        for text, relevant in queries
    )
