"""Fuse keyword, vector and reranker evidence into one score from 0 to 1.

The weights were chosen on SciFact's training split. The sum is of absolute quantities, not of
ranks, so a poor best hit still scores low.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_PER_CLOSENESS = 3.0
_PER_LOGIT = 0.1
_STEEPNESS = 2.0
_MAX_DEPTH = 100  # how many candidates the reranker reads at most


@dataclass(slots=True)
class Candidate:
    item: int
    keyword: float  # BM25, as a share of the query's best
    closeness: float | None  # the cosine, from 0 for unrelated texts to 1
    logit: float | None = None
    evidence: float = 0.0

    def __post_init__(self) -> None:
        # Without a vector, matching words must stand in for closeness too.
        closeness = self.keyword / 2 if self.closeness is None else self.closeness
        self.evidence = self.keyword + _PER_CLOSENESS * closeness

    @property
    def score(self) -> float:
        return 1 / (1 + math.exp(min(-_STEEPNESS * (self.evidence - 2), 50)))


def best_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: (-candidate.evidence, candidate.item))


def rerank(
    candidates: list[Candidate],
    depth: int,
    score: Callable[[list[Candidate]], list[float]],
    per_logit: float = _PER_LOGIT,
) -> list[Candidate]:
    """Alone, the reranker ranks worse than the first stage, so its logit is only added."""
    logits = score(candidates[: min(depth, _MAX_DEPTH)])
    for candidate, logit in zip(candidates, logits, strict=False):
        candidate.logit = logit
    lowest = min(logits, default=0.0)
    for candidate in candidates:
        candidate.evidence += per_logit * (lowest if candidate.logit is None else candidate.logit)
    return best_first(candidates)
