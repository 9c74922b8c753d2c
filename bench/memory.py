"""Walks of long decision chains and large graphs, and a `local` run among many memories."""

import random
from pathlib import Path

import agentdb
from agentdb.memory.tiers import NewValue
from bench.measure import NO_MODELS, median_ms, table, target

_SUBJECTS = ["backups", "deploys", "invoices", "alerts", "tickets", "reports", "logs", "builds"]
_PREDICATES = ["are reviewed by", "are stored near", "go to", "are owned by", "were moved to"]


def run(_: Path | None) -> None:
    rows = [
        ("`decisions chain`, 1,000 and 10,000 deep", _chain(1000), _chain(10_000)),
        ("Walk a whole graph of 10,000 and 100,000 edges", _walk(10_000), _walk(100_000)),
        ("A run with 1,000 and 100,000 memories", _run(1000), _run(100_000)),
    ]
    table(("Work", "Small, ms", "Large, ms"), rows)
    for (what, small, large), most in zip(rows, (15, 15, 2), strict=True):
        target(what, large / small, most=most)


def _chain(depth: int) -> float:
    with agentdb.open(f"chain-{depth}.db", config=NO_MODELS) as db:
        last = None
        for n in range(depth + 1):
            last = db.decisions.record("Task", f"Decision {n}", caused_by=last).id
        assert len(db.decisions.chain(last)) == depth
        return median_ms(db.decisions.chain, [last] * 5)


def _walk(edges: int) -> float:
    chance = random.Random(1)
    with agentdb.open(f"graph-{edges}.db", config=NO_MODELS) as db:
        db.graph.add_edges(
            (f"n{n}", "uses", f"n{chance.randrange(n)}") for n in range(1, edges + 1)
        )
        assert len(db.graph.neighbours("n0", depth=edges).edges) == edges
        return median_ms(lambda start: db.graph.neighbours(start, depth=edges), ["n0"] * 3)


def _run(memories: int) -> float:
    """With the default models. Each question shares words with an eighth of the memories."""
    chance = random.Random(1)
    with agentdb.open(f"memory-{memories}.db") as db:
        with db._core.store.transaction():
            for n in range(memories):
                fact = (
                    f"The {chance.choice(_SUBJECTS)} of team {n} {chance.choice(_PREDICATES)} "
                    f"office {n % 97}"
                )
                db._core.knowledge.tiers.long_term.put(NewValue(None, fact))
        db._core.knowledge.versions.index.queue.embed_pending()
        return median_ms(
            db.run, [f"Who gets the {_SUBJECTS[n % 8]} of team {37 * n}?" for n in range(21)]
        )
