"""`db.search(rerank=False)` beside LanceDB's hybrid search and Chroma, on SciFact's test queries.

All three have our embedder. Each query is embedded within the time, and documents' vectors are made
beforehand, so indexing time is the store's own. The peers take one vector for each document.
"""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import chromadb
import lancedb
import pyarrow

import agentdb
from agentdb.search.embeddings import Embedder
from bench.datasets import ndcg_at_10, scifact_corpus, scifact_queries, scifact_sentences
from bench.embeddings import remembered_vectors
from bench.measure import table, target, timed

_BATCH = 5000
Records = list[dict[str, str]]
Search = Callable[[str], list[str]]


def run(data: Path) -> None:
    abstracts = [
        {"id": d["_id"], "title": d["title"], "text": d["text"]} for d in scifact_corpus(data)
    ]
    others = [{"id": f"s{n}", "text": text} for n, text in enumerate(scifact_sentences(data))]
    with agentdb.open(":memory:") as db, remembered_vectors():
        embedder = db._core.knowledge.models.embedder
        for size, records in (("small", abstracts), ("large", abstracts + others)):
            embedder.embed_documents(list(map(_text_of, records)))
            _compare(Path(size), records, embedder, scifact_queries(data, "test"))


def _compare(folder: Path, records: Records, embedder: Embedder, queries: list[Any]) -> None:
    stores = {"agentdb": _ours, "LanceDB": _lance, "Chroma": _chroma}
    built = {name: timed(build, folder / name, records, embedder) for name, build in stores.items()}
    for _, search in built.values():
        search("to load what is needed")
    results = [[timed(search, text) for _, search in built.values()] for text, _ in queries]
    rows = []
    for (name, (seconds, _)), found in zip(built.items(), zip(*results, strict=True), strict=True):
        scores = [ndcg_at_10(ids, rel) for (_, ids), (_, rel) in zip(found, queries, strict=True)]
        # Among their own sentences, finding the abstracts themselves is no measure of quality.
        quality = f"{statistics.mean(scores):.3f}" if folder.name == "small" else ""
        size = sum(file.stat().st_size for file in (folder / name).rglob("*") if file.is_file())
        rows.append(
            (name, quality, 1000 * statistics.median(s for s, _ in found), seconds, size / 1e6)
        )
    table((f"{len(records):,} documents", "nDCG@10", "Median ms", "Seconds to index", "MB"), rows)
    for name, _, ms, *_ in rows[1:]:
        target(f"A query, to {name}'s", rows[0][2] / ms, most=1)


def _ours(folder: Path, records: Records, _: Embedder) -> Search:
    folder.mkdir(parents=True)
    with agentdb.open(folder / "ours.db") as db:
        db.add_documents(records)
    db = agentdb.open(folder / "ours.db")
    return lambda query: [hit.source for hit in db.search(query, rerank=False)]


def _lance(folder: Path, records: Records, embedder: Embedder) -> Search:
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

    def search(query: str) -> list[str]:
        hybrid = store.search(query_type="hybrid").vector(embedder.embed_query(query)).text(query)
        return [row["id"] for row in hybrid.distance_type("cosine").limit(10).to_list()]

    return search


def _chroma(folder: Path, records: Records, embedder: Embedder) -> Search:
    """Vectors alone: its local mode does not rank by keywords."""
    client = chromadb.PersistentClient(folder, chromadb.Settings(anonymized_telemetry=False))
    store = client.create_collection(
        "documents", configuration={"hnsw": {"space": "cosine"}}, embedding_function=None
    )
    for ids, texts, vectors in _batches(records, embedder):
        store.add(ids, vectors, documents=texts)
    return lambda query: store.query([embedder.embed_query(query)], n_results=10)["ids"][0]


def _batches(records: Records, embedder: Embedder) -> Iterator[tuple[list[Any], ...]]:
    for start in range(0, len(records), _BATCH):
        texts = list(map(_text_of, some := records[start : start + _BATCH]))
        yield [r["id"] for r in some], texts, [rows[0] for rows in embedder.embed_documents(texts)]


def _text_of(record: dict[str, str]) -> str:
    return f"{record['title']}\n{record['text']}" if "title" in record else record["text"]
