"""The share of a question's evidence among 10 turns, with no language model on any side."""

import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentdb
from bench.datasets import locomo
from bench.measure import in_fresh_process, table, target, timed

_CATEGORIES = {1: "Multi-hop", 2: "Temporal", 3: "Open-domain", 4: "Single-hop"}
_TUNED_ON = 2  # conversations, from the first

Search = Callable[[str], list[str]]  # from a question to the names of turns


def run(data: Path) -> None:
    sides = {"`db.recall`": _agentdb, "LanceDB": _lance, "mem0": _mem0}
    rows = []
    for number, (_, questions) in enumerate(locomo(data)):  # the sides take turns
        answers = [in_fresh_process(_answers, side, data, number)[0] for side in sides.values()]
        for question, *results in zip(questions, *answers, strict=True):
            part = "Tuned on" if number < _TUNED_ON else "Held out"
            rows.append(({part, f"{part}: {_CATEGORIES[question['category']]}"}, results))
    groups = ("Held out", *(f"Held out: {name}" for name in _CATEGORIES.values()), "Tuned on")
    means = {}
    for group in groups:
        chosen = [results for names, results in rows if group in names]
        shares = [[share for share, _ in side] for side in zip(*chosen, strict=True)]
        means[group] = (len(chosen), *map(statistics.mean, shares))
    by_side = zip(*(results for _, results in rows), strict=True)
    ms = [1000 * statistics.median(seconds for _, seconds in side) for side in by_side]
    table(
        ("Questions", "Count", *sides),
        [*((group, *means[group]) for group in groups), ("Median ms a question", len(rows), *ms)],
    )
    target("Held out", means["Held out"][1], least=0.84)
    target("Held out, multi-hop", means["Held out: Multi-hop"][1], least=0.62)
    target("Time, to LanceDB's", ms[0] / ms[1], most=0.5)


def _answers(side: Callable[..., Search], data: Path, number: int) -> list[tuple[float, float]]:
    """Each question's share of its evidence, and the seconds that it took."""
    messages, questions = list(locomo(data))[number]
    search = side(messages, f"{side.__name__}-{number}")
    search("Warm up")
    results = []
    for question in questions:
        seconds, found = timed(search, question["question"])
        evidence = set(question["evidence"])
        results.append((len(evidence.intersection(found)) / len(evidence), seconds))
    return results


def _agentdb(messages: list[dict[str, Any]], name: str) -> Search:
    db = agentdb.open(f"{name}.db")
    db.add_messages("chat", messages)
    return lambda question: [hit.metadata["ref"] for hit in db.recall(question, 10)]


def new_mem0(name: str) -> Any:
    """With our embedder, and with its keyword search and its entities."""
    os.environ |= {"MEM0_TELEMETRY": "False", "MEM0_DIR": name}
    import spacy
    from fastembed import SparseTextEmbedding
    from mem0 import Memory
    from spacy.lang.en import STOP_WORDS

    assert spacy.util.is_package("en_core_web_sm"), "Run: python -m spacy download en_core_web_sm"

    unused = {"api_key": "unused", "openai_base_url": "http://127.0.0.1:1"}
    qdrant = {"path": f"{name}/qdrant", "embedding_model_dims": 384}
    memory = Memory.from_config(
        {
            "llm": {"provider": "openai", "config": unused},
            "embedder": {"provider": "openai", "config": unused},
            "vector_store": {"provider": "qdrant", "config": qdrant},
            "history_db_path": f"{name}/history.db",
        }
    )
    # That model's files are only lists of stop words, so spaCy's list stands in for the download.
    memory.vector_store._bm25_encoder = SparseTextEmbedding(
        "Qdrant/bm25", specific_model_path=name, stopwords=STOP_WORDS
    )
    embedder = agentdb.open(":memory:")._core.knowledge.models.embedder
    memory.embedding_model.embed = lambda text, _=None: embedder.embed_query(text).tolist()
    memory.embedding_model.embed_batch = lambda texts, _=None: [
        embedder.embed_query(text).tolist() for text in texts
    ]
    return memory


def _mem0(messages: list[dict[str, Any]], name: str) -> Search:
    memory = new_mem0(name)
    for message in messages:
        text = f"{message['speaker']}: {message['content']}"
        memory.add(text, user_id="chat", metadata=message["metadata"], infer=False)

    def search(question: str) -> list[str]:
        found = memory.search(question, top_k=10, filters={"user_id": "chat"}, threshold=0)
        return [hit["metadata"]["ref"] for hit in found["results"]]

    return search


def _lance(messages: list[dict[str, Any]], name: str) -> Search:
    """Its hybrid search, with our embedder and our cross-encoder."""
    from bench.stores import lance

    records = [
        {"id": m["metadata"]["ref"], "text": f"{m['speaker']}: {m['content']}"} for m in messages
    ]
    search = lance(Path(name), records, agentdb.open(":memory:")._core.knowledge.models.embedder)
    return lambda question: search(question, True)
