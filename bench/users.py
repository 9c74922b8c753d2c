"""One user's recall and run: alone in a file, and among 10,000 users of 100 memories each.

The memories are sentences of SciFact, with the default models' vectors. Each of the 20,000 distinct
ones is embedded once and stored for many users, so every word is common among the others too.
"""

import logging
import random
import statistics
from functools import cache
from pathlib import Path

import agentdb
from agentdb.memory.tiers import NewValue
from bench.datasets import scifact_queries, scifact_sentences
from bench.measure import table, target, timed

_USERS, _MEMORIES, _SENTENCES = 10_000, 100, 20_000
_QUESTIONS = 41


def run(data: Path) -> None:
    logging.getLogger("agentdb").setLevel(logging.ERROR)  # so many runs raise an alert
    sentences = scifact_sentences(data)[:_SENTENCES]
    questions = [text for text, _ in scifact_queries(data, "train")[:_QUESTIONS]]
    asker = _USERS // 2
    _fill("alone.db", [asker], sentences)
    _fill("among.db", list(range(_USERS)), sentences)
    with agentdb.open("alone.db") as alone, agentdb.open("among.db") as among:
        rows = []
        for call in ("recall", "run"):
            sides = [getattr(db.for_user(f"user {asker}"), call) for db in (alone, among)]
            times = [[timed(side, question)[0] for side in sides] for question in questions]
            rows.append((call, *(1000 * statistics.median(s) for s in zip(*times, strict=True))))
    table(("A user's", "Alone, ms", "Among 10,000, ms"), rows)
    for call, few, many in rows:
        target(f"A user's {call}", many / few, most=2)


def _fill(path: str, users: list[int], sentences: list[str]) -> None:
    with agentdb.open(path) as db:
        embedder = db._core.knowledge.models.embedder
        embed = cache(embedder._embed_document)
        embedder.embed_documents = lambda texts: [embed(text) for text in texts]
        for start in range(0, len(users), 100):
            with db._core.store.transaction():
                for user in users[start : start + 100]:
                    tier = db.for_user(f"user {user}")._core.knowledge.tiers.long_term
                    for sentence in random.Random(user).sample(sentences, _MEMORIES):
                        tier.put(NewValue(None, sentence))
                db._core.knowledge.versions.index.queue.embed_pending()
