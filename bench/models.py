"""The default models on 256 SciFact abstracts, beside sentence-transformers. Best of two passes."""

from pathlib import Path

from sentence_transformers import CrossEncoder, SentenceTransformer

import agentdb
from agentdb.host.settings import DEFAULT_RERANKER
from agentdb.models.loading import DEFAULT_EMBEDDER
from agentdb.models.onnx_model import on_every_core
from bench.datasets import scifact_corpus, scifact_queries
from bench.measure import table, target, timed


def run(data: Path) -> None:
    texts = [f"{d['title']} {d['text']}" for d in scifact_corpus(data)[:256]]
    query = scifact_queries(data, "train")[0][0]
    peer_embedder, peer_reranker = (
        SentenceTransformer(DEFAULT_EMBEDDER),
        CrossEncoder(DEFAULT_RERANKER),
    )
    with agentdb.open(":memory:") as db:
        embedder, scorer = db._core.knowledge.models.embedder, db.scorer
        jobs = [
            lambda: on_every_core(
                embedder.embed_query, texts
            ),  # cut at the window, as the peer does
            lambda: peer_embedder.encode(texts),
            lambda: embedder.embed_documents(texts),
            lambda: scorer.relevance(query, texts),
            lambda: peer_reranker.predict([(query, text) for text in texts]),
        ]
        passes = [[len(texts) / timed(job)[0] for job in jobs] for _ in range(2)]
    embed, peer_embed, whole, rerank, peer_rerank = map(max, *passes)
    table(
        ("Abstracts a second", "agentdb", "sentence-transformers"),
        [
            ("Embed the first 256 tokens", embed, peer_embed),
            ("Embed all of the text, as `index` does", whole, ""),
            ("Rerank", rerank, peer_rerank),
        ],
    )
    target("Embedding, times the peer", embed / peer_embed, least=4)
    target("Reranking, times the peer", rerank / peer_rerank, least=6)
