"""A reranker that reads a query and a text together, and gives one logit."""

from collections.abc import Sequence
from pathlib import Path

from agentdb.models.model_cache import Card
from agentdb.models.onnx_model import on_every_core, shared_session
from agentdb.models.tokenizer import shared_tokenizer


class CrossEncoder:
    def __init__(self, folder: Path, card: Card) -> None:
        self._tokenizer = shared_tokenizer(folder / "tokenizer.json")
        self._session = shared_session(folder / card.graph)
        self._window = card.window

    def can_read(self, text: str) -> bool:
        return self._tokenizer.can_read(text)

    def fits(self, query: str, text: str) -> bool:
        query_ids, ids = self._tokenizer.ids(query), self._tokenizer.ids(text)
        whole, _ = self._tokenizer.pair(query_ids, ids, 2 * (self._window + len(query_ids + ids)))
        return len(whole) <= self._window

    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        query_ids = self._tokenizer.ids(query)

        def score_one(text: str) -> float:
            pair = self._tokenizer.pair(query_ids, self._tokenizer.ids(text), self._window)
            logits = self._session.run(*pair).ravel()
            return float(logits[0] if len(logits) == 1 else logits[1] - logits[0])

        return on_every_core(score_one, texts)
