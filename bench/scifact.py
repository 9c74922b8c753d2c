"""A default `db.search` on SciFact's 300 test queries, today and in the first release.

The two take turns, each in a process of its own. The release's time is of every third query.
"""

import json
import statistics
from pathlib import Path

import agentdb
from bench.datasets import ndcg_at_10, scifact_queries
from bench.embeddings import remembered_vectors
from bench.measure import table, target, timed
from bench.released import CHECKOUT, RELEASE, output_of, unpack_release

_TURNS = 3
_SEARCH = "import sys, bench.scifact; bench.scifact.search(*sys.argv[1:])"


def run(data: Path) -> None:
    queries, release = scifact_queries(data, "test"), unpack_release()
    texts, ours, theirs = [text for text, _ in queries], [], []
    for turn in range(_TURNS):
        some = texts[turn * len(texts) // _TURNS : (turn + 1) * len(texts) // _TURNS]
        ours += json.loads(output_of(CHECKOUT, _SEARCH, "ours.db", data, *some))
        theirs += json.loads(output_of(release, _SEARCH, "release.db", data, *some[::3]))
    times = [1000 * statistics.mean(seconds for seconds, _ in side) for side in (ours, theirs)]
    score = statistics.mean(
        ndcg_at_10(found, relevant) for (_, found), (_, relevant) in zip(ours, queries, strict=True)
    )
    table(("nDCG@10", "Mean ms a query", f"The release, {RELEASE}"), [(f"{score:.4f}", *times)])
    target("nDCG@10", score, least=0.74)
    target("Time, to the release's", times[0] / times[1], most=0.25)


def search(path: str, data: str, *queries: str) -> None:
    with agentdb.open(path) as db:
        with remembered_vectors():
            db.index(Path(data, "scifact", "corpus.jsonl"))
        db.search("to load the models")
        results = [timed(db.search, query) for query in queries]
    print(json.dumps([(seconds, [hit.source for hit in hits]) for seconds, hits in results]))
