"""A whole `db.search` among 100,000 and 1,000,000 chunks, in a new process, for 100 queries.

The chunks are SciFact's sentences, over and over, 20 to a document. Each has its real vector, with
a little noise so that no two are the same.
"""

from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

import agentdb
from agentdb.search.embeddings import Floats, unit_length
from agentdb.search.local_models import OnnxEmbedder
from bench.datasets import scifact_queries, scifact_sentences
from bench.embeddings import remembered_vectors
from bench.measure import in_fresh_process, median_ms, table, target, timed

_PER_DOCUMENT = 20
_COMMON_WORDS = "cells patients study results"
_CHUNKING = {"strategy": "markdown", "size": 512}


def run(data: Path) -> None:
    sentences = [s for s in scifact_sentences(data) if s[0].isalpha() and s.isprintable()]
    with agentdb.open(":memory:") as db, remembered_vectors():
        vectors = db._core.knowledge.models.embedder.embed_documents(sentences)
    real = {s.strip(): rows[:1] for s, rows in zip(sentences, vectors, strict=True)}
    chance, embed = np.random.default_rng(0), OnnxEmbedder.embed_documents

    def vectors_of(self: OnnxEmbedder, texts: list[str]) -> list[Floats]:
        known = [real.get(text.rpartition("\n")[2]) for text in texts]
        if any(vector is None for vector in known):
            return embed(self, texts)
        noise = chance.standard_normal((len(texts), 1, 384), np.float32) / 100
        return list(unit_length(np.array(known) + noise))

    queries = [text for text, _ in scifact_queries(data, "test")[::3]]
    endless, rows, done = cycle(real), [], 0
    for count in (100_000, 1_000_000):
        with (
            agentdb.open("big.db") as db,
            patch.object(OnnxEmbedder, "embed_documents", vectors_of),
        ):
            records = (
                {"id": str(n), "text": "".join(f"#\n{s}\n" for s in islice(endless, _PER_DOCUMENT))}
                for n in range(done // _PER_DOCUMENT, count // _PER_DOCUMENT)
            )
            done += db.add_documents(records, chunking=_CHUNKING).chunks
        times, peak = in_fresh_process(_search, queries)
        rows.append((done, *times, peak))
    columns = (
        "First query ms",
        "Median ms",
        "With `rerank=False`",
        f'"{_COMMON_WORDS}"',
        "Peak MB",
    )
    table(("Chunks", *columns), rows)
    target("Time without the reranker, at ten times the size", rows[1][3] / rows[0][3], most=4)
    target("Peak MB", rows[1][-1], most=1000)


def _search(queries: list[str]) -> tuple[float, ...]:
    with agentdb.open("big.db", readonly=True) as db:
        return (
            1000 * timed(db.search, "to load the models and the index")[0],
            median_ms(db.search, queries[::4]),
            median_ms(lambda query: db.search(query, rerank=False), queries),
            median_ms(lambda query: db.search(query, rerank=False), [_COMMON_WORDS] * 5),
        )
