"""A default `db.search` on SciFact's 300 test queries."""

import statistics
from pathlib import Path

import agentdb
from bench.datasets import ndcg_at_10, scifact_queries
from bench.embeddings import remembered_vectors
from bench.measure import table, target, timed


def run(data: Path) -> None:
    seconds, scores = [], []
    with agentdb.open("scifact.db") as db:
        with remembered_vectors():
            db.index(data / "scifact" / "corpus.jsonl")
        db.search("to load the models")
        for query, relevant in scifact_queries(data, "test"):
            taken, hits = timed(db.search, query)
            seconds.append(taken)
            scores.append(ndcg_at_10([hit.source for hit in hits], relevant))
    score = statistics.mean(scores)
    table(("nDCG@10", "Mean ms a query"), [(score, 1000 * statistics.mean(seconds))])
    target("nDCG@10", score, least=0.74)
