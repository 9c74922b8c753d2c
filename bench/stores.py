"""`db.search` beside LanceDB's hybrid search and Chroma, on SciFact's test queries.

All three have our embedder. Each query is embedded within the time, and documents' vectors are made
beforehand, so indexing time is the store's own. The peers take one vector for each document. In the
large set, each added text has some abstract's vector with noise, the same on every side.
"""

import statistics
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import chromadb
import lancedb
import numpy as np
import pyarrow
from lancedb.rerankers import Reranker

import agentdb
from agentdb.search.embeddings import Embedder, Floats, unit_length
from agentdb.search.local_models import OnnxEmbedder
from bench.datasets import ndcg_at_10, scifact_corpus, scifact_queries, scifact_sentences
from bench.embeddings import remembered_vectors
from bench.measure import table, target, timed

_BATCH = 5000
_RERANKED = 5  # one query in this many is timed with the cross-encoder too
Records = list[dict[str, str]]
Search = Callable[[str, bool], list[str]]  # of a query, and whether to rerank


def run(data: Path) -> None:
    abstracts, others = records_of(data)
    queries = scifact_queries(data, "test")
    with agentdb.open(":memory:") as db, remembered_vectors():
        embedder = db._core.knowledge.models.embedder
        real = embedder.embed_documents(list(map(_text_of, abstracts)))
        stores = {"agentdb": _ours, "LanceDB": lance, "Chroma": _chroma}
        compare(_build(Path("small"), stores, abstracts, embedder), queries, is_scored=True)
        del stores["Chroma"]
        with made_up_vectors(others, real):
            built = _build(Path("large"), stores, abstracts + others, embedder)
        # Among their own sentences, finding the abstracts themselves is no measure of quality.
        compare(built, queries, is_scored=False)


def records_of(data: Path) -> tuple[Records, Records]:
    return (
        [{"id": d["_id"], "title": d["title"], "text": d["text"]} for d in scifact_corpus(data)],
        [{"id": f"s{n}", "text": text} for n, text in enumerate(scifact_sentences(data))],
    )


@contextmanager
def made_up_vectors(records: Records, real: list[Floats]) -> Iterator[None]:
    embed, made_up = OnnxEmbedder.embed_documents, {record["text"].strip() for record in records}

    def vector_of(self: OnnxEmbedder, text: str) -> Floats:
        if text.strip() not in made_up:
            return embed(self, [text])[0]
        chance = np.random.default_rng(zlib.crc32(text.strip().encode()))
        return unit_length(real[chance.integers(len(real))][:1] + chance.normal(0, 0.04, (1, 384)))

    with patch.object(
        OnnxEmbedder, "embed_documents", lambda self, texts: [vector_of(self, t) for t in texts]
    ):
        yield


def _build(folder: Path, stores: dict, records: Records, embedder: Embedder) -> dict[str, Search]:
    built, rows = {}, []
    for name, build in stores.items():
        seconds, built[name] = timed(build, folder / name, records, embedder)
        size = sum(file.stat().st_size for file in (folder / name).rglob("*") if file.is_file())
        rows.append((name, seconds, size / 1e6))
    table((f"{len(records):,} documents", "Seconds to index", "MB"), rows)
    return built


def compare(stores: dict[str, Search], queries: list[Any], *, is_scored: bool) -> None:
    for rerank, some, most in ((False, queries, 0.6), (True, queries[::_RERANKED], 0.5)):
        sides = {name: s for name, s in stores.items() if not (rerank and name == "Chroma")}
        for search in sides.values():
            search("to load what is needed", rerank)
        results = [[timed(search, text, rerank) for search in sides.values()] for text, _ in some]
        rows = []
        for name, found in zip(sides, zip(*results, strict=True), strict=True):
            scores = [ndcg_at_10(ids, rel) for (_, ids), (_, rel) in zip(found, some, strict=True)]
            quality = f"{statistics.mean(scores):.3f}" if is_scored else ""
            rows.append((name, quality, 1000 * statistics.median(s for s, _ in found)))
        table((f"With{'' if rerank else 'out'} the cross-encoder", "nDCG@10", "Median ms"), rows)
        target("A query, to LanceDB's", rows[0][2] / rows[1][2], most=most)


def _ours(folder: Path, records: Records, _: Embedder) -> Search:
    folder.mkdir(parents=True)
    with agentdb.open(folder / "ours.db") as db:
        db.add_documents(records)
    return search_of_ours(folder)


def search_of_ours(folder: Path) -> Search:
    db = agentdb.open(folder / "ours.db")
    return lambda query, rerank: [hit.source for hit in db.search(query, rerank=rerank)]


class _CrossEncoder(Reranker):
    """What LanceDB's own `CrossEncoderReranker` does, but with our quicker build of the model."""

    def __init__(self) -> None:
        super().__init__()
        self._scorer = agentdb.open(":memory:").scorer

    def rerank_hybrid(self, query: str, vector_results: Any, fts_results: Any) -> Any:
        both = self.merge_results(vector_results, fts_results)
        scores = self._scorer.relevance(query, both["text"].to_pylist())
        both = both.append_column("_relevance_score", pyarrow.array(scores, pyarrow.float32()))
        return self._keep_relevance_score(both).sort_by([("_relevance_score", "descending")])


def lance(folder: Path, records: Records, embedder: Embedder) -> Search:
    """With its full-text index and, for a large table as its manual advises, a vector index."""
    tables = [
        pyarrow.Table.from_pylist(
            [{"id": i, "text": t, "vector": v} for i, t, v in zip(*batch, strict=True)]
        )
        for batch in _batches(records, embedder)
    ]
    store = lancedb.connect(folder).create_table("documents", pyarrow.concat_tables(tables))
    store.create_fts_index("text")
    if len(records) > 10 * _BATCH:
        store.create_index(metric="cosine", index_type="IVF_HNSW_SQ")
    return search_of_lance(folder, embedder)


def search_of_lance(folder: Path, embedder: Embedder) -> Search:
    store, reranker = lancedb.connect(folder).open_table("documents"), _CrossEncoder()

    def search(query: str, rerank: bool) -> list[str]:
        hybrid = store.search(query_type="hybrid").vector(embedder.embed_query(query)).text(query)
        hybrid = hybrid.distance_type("cosine").limit(10)
        return [row["id"] for row in (hybrid.rerank(reranker) if rerank else hybrid).to_list()]

    return search


def _chroma(folder: Path, records: Records, embedder: Embedder) -> Search:
    """Vectors alone: its local mode does not rank by keywords."""
    client = chromadb.PersistentClient(folder, chromadb.Settings(anonymized_telemetry=False))
    store = client.create_collection(
        "documents", configuration={"hnsw": {"space": "cosine"}}, embedding_function=None
    )
    for ids, texts, vectors in _batches(records, embedder):
        store.add(ids, vectors, documents=texts)
    return lambda query, _: store.query([embedder.embed_query(query)], n_results=10)["ids"][0]


def _batches(records: Records, embedder: Embedder) -> Iterator[tuple[list[Any], ...]]:
    for start in range(0, len(records), _BATCH):
        texts = list(map(_text_of, some := records[start : start + _BATCH]))
        yield [r["id"] for r in some], texts, [rows[0] for rows in embedder.embed_documents(texts)]


def _text_of(record: dict[str, str]) -> str:
    return f"{record['title']}\n{record['text']}" if "title" in record else record["text"]
