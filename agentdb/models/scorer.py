"""One reranker in three roles. Scores are unbounded logits."""

from collections.abc import Sequence
from typing import Protocol

from agentdb.errors import ModelUnavailableError
from agentdb.host.settings import RerankerSettings


class Reranker(Protocol):
    def score(self, query: str, texts: Sequence[str]) -> list[float]: ...

    def can_read(self, text: str) -> bool: ...

    def fits(self, query: str, text: str) -> bool:
        """Whether `score` would read all of `text`."""


class Scorer:
    """The roles differ only in their query. Having three names keeps those queries apart."""

    def __init__(self, reranker: Reranker, floor: float) -> None:
        self._reranker = reranker
        self.floor = floor

    def can_read(self, text: str) -> bool:
        """Whether the model knows its script. If not, its scores mean nothing."""
        return self._reranker.can_read(text)

    def relevance(self, query: str, texts: Sequence[str]) -> list[float]:
        """How well each text answers a tool call's query."""
        return self._reranker.score(query, texts)

    def entailment(self, task: str, texts: Sequence[str]) -> list[float]:
        """How much each text bears on the run's original task."""
        return self._reranker.score(task, texts)

    def similarity(self, reference: str, texts: Sequence[str]) -> list[float]:
        """How close each text is to any reference, such as an agent's own task."""
        return self._reranker.score(reference, texts)

    def should_proceed(self, score: float, floor: float | None = None) -> bool:
        return score >= (self.floor if floor is None else floor)


def smoke_test(reranker: Reranker, settings: RerankerSettings) -> None:
    """A wrongly exported or prompted model still gives numbers, so see that they mean something."""
    fixture = settings.smoke_test
    if isinstance(fixture, str):
        return
    texts = [fixture.matching, fixture.other]
    if not all(reranker.fits(fixture.query, text) for text in texts):
        raise ModelUnavailableError("a text of reranker.smokeTest is over the document budget")
    matching, other = reranker.score(fixture.query, texts)
    if not matching - other > settings.min_gap:  # written so that NaN fails
        raise ModelUnavailableError(
            f"{settings.model} failed its smoke test: a matching text scored {matching:.2f} and "
            f"another {other:.2f}, a gap of no more than reranker.minGap ({settings.min_gap:g})"
        )
