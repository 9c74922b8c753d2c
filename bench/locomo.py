"""The share of a question's evidence among 10 turns, with no language model on any side."""

import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentdb
from bench.datasets import locomo
from bench.measure import table, target, timed
from bench.released import CHECKOUT, RELEASE, output_of, unpack_release

_CATEGORIES = {1: "Multi-hop", 2: "Temporal", 3: "Open-domain", 4: "Single-hop"}
_TUNED_ON = 2  # conversations, from the first
_ANSWER = "import sys; from bench.locomo import answer; answer(*sys.argv[1:])"

Search = Callable[[str], list[str]]  # from a question to the names of turns


def run(data: Path) -> None:
    sides = {
        "`db.recall`": (CHECKOUT, "agentdb"),
        f"The release, {RELEASE}": (unpack_release(), "agentdb"),
        "mem0": (CHECKOUT, "mem0"),
        "LanceDB": (CHECKOUT, "lance"),
    }
    rows = []
    for number, (_, questions) in enumerate(locomo(data)):  # the sides take turns
        answers = [
            json.loads(output_of(s, _ANSWER, who, data, number)) for s, who in sides.values()
        ]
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
    target("Time, to the release's", ms[0] / ms[1], most=1)


def answer(who: str, data: str, number: str) -> None:
    """Print each question's share of its evidence, and the seconds that it took."""
    messages, questions = list(locomo(Path(data)))[int(number)]
    search = {"agentdb": _agentdb, "mem0": _mem0, "lance": _lance}[who](
        messages, f"{who}-{os.getpid()}"
    )
    search("Warm up")
    results = []
    for question in questions:
        seconds, found = timed(search, question["question"])
        evidence = set(question["evidence"])
        results.append((len(evidence.intersection(found)) / len(evidence), seconds))
    print(json.dumps(results))


def _agentdb(messages: list[dict[str, Any]], name: str) -> Search:
    db = agentdb.open(f"{name}.db")
    db.add_messages("chat", messages)
    return lambda question: [hit.metadata["ref"] for hit in db.recall(question, 10)]


def new_mem0(name: str) -> Any:
    """With our embedder. It logs a warning for each of its parts that cannot be loaded."""
    os.environ |= {"MEM0_TELEMETRY": "False", "MEM0_DIR": name}
    from mem0 import Memory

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
