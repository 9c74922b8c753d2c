"""The share of a question's evidence among 10 turns, through `add_messages` and `recall`."""

import statistics
from collections import defaultdict
from pathlib import Path

import agentdb
from agentdb.index.items import parts_of
from bench.datasets import locomo
from bench.measure import table, target

_CATEGORIES = {1: "Multi-hop", 2: "Temporal", 3: "Open-domain", 4: "Single-hop"}
_TUNED, _HELD_OUT = "First two conversations (tuned on)", "Other three (held out)"


def run(data: Path) -> None:
    shares: dict[str, list[list[float]]] = defaultdict(list)
    for number, (messages, questions) in enumerate(locomo(data)):
        with agentdb.open(f"{number}.db") as db:
            refs = {m.entry: m.metadata["ref"] for m in db.add_messages("chat", messages)}
            for question in questions:
                evidence = set(question["evidence"])
                found = [
                    len(evidence & {refs[e] for e in entries}) / len(evidence)
                    for entries in _answers(db, question["question"])
                ]
                for group in (
                    "All",
                    _TUNED if number < 2 else _HELD_OUT,
                    _CATEGORIES[question["category"]],
                ):
                    shares[group].append(found)
    means = {
        group: list(map(statistics.mean, zip(*found, strict=True)))
        for group, found in shares.items()
    }
    groups = ("All", _TUNED, _HELD_OUT, *_CATEGORIES.values())
    table(
        ("Questions", "Count", "db.recall", "Vectors only", "BM25 only"),
        ((g, len(shares[g]), *means[g]) for g in groups),
    )
    target("All", means["All"][0], least=0.8)
    target("Held out", means[_HELD_OUT][0], least=0.8)


def _answers(db: agentdb.AgentDB, question: str) -> list[list[int]]:
    index, vector = (
        db._core.knowledge.versions.index,
        db._core.knowledge.models.embedder.embed_query(question),
    )
    alone = (index.vectors.nearest(vector, 10), index.keywords.search(question, 10, None))
    return [
        [hit.entry for hit in db.recall(question, 10)],
        *([parts_of(item)[0] for item in items] for items in alone),
    ]
