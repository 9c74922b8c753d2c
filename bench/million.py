"""Random vectors of 384 dimensions, and as many SciFact sentences (repeated) in the text index."""

from itertools import cycle, islice
from pathlib import Path

import numpy as np

import agentdb
from agentdb.index.items import item_of
from agentdb.models.vectors import Floats, unit_length
from bench.datasets import scifact_sentences
from bench.measure import NO_MODELS, in_fresh_process, median_ms, table, target, timed

_BATCH = 10_000
_COMMON_WORDS = "cells patients study results"


def run(data: Path) -> None:
    sentences, rows, done = cycle(scifact_sentences(data)[:50_000]), [], 0
    for count in (100_000, 1_000_000):
        with agentdb.open("big.db", config=NO_MODELS) as db:
            index = db._core.knowledge.library.index
            for batch in range(done // _BATCH, count // _BATCH):
                index.vectors.add(
                    [item_of(batch, i) for i in range(_BATCH)], _random(batch, _BATCH)
                )
                index.vectors.seal()
                index.keywords.add(batch, islice(sentences, _BATCH))
        times, peak = in_fresh_process(_search)
        rows.append((done := count, *times, peak))
    table(("Vectors", "First query ms", "Median ms", f'"{_COMMON_WORDS}" ms', "Peak MB"), rows)
    target("Time at ten times the size", rows[1][2] / rows[0][2], most=12)
    target("Peak MB", rows[1][4], most=1000)


def _random(seed: int, count: int) -> Floats:
    return unit_length(np.random.default_rng(seed).standard_normal((count, 384), np.float32))


def _search() -> tuple[float, float, float]:
    with agentdb.open("big.db", config=NO_MODELS, readonly=True) as db:
        index, queries = db._core.knowledge.library.index, _random(10**6, 50)
        return (
            1000 * timed(index.vectors.nearest, queries[0], 10)[0],
            median_ms(lambda query: index.vectors.nearest(query, 10), queries),
            median_ms(lambda words: index.keywords.search(words, 200, None), [_COMMON_WORDS] * 3),
        )
