"""Texts to unit vectors, in this process."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from agentdb.host.settings import EmbedderSettings
from agentdb.models.model_cache import Card
from agentdb.models.onnx_model import on_every_core, shared_session
from agentdb.models.tokenizer import shared_tokenizer
from agentdb.models.vectors import Floats, unit_length


class OnnxEmbedder:
    def __init__(self, name: str, folder: Path, card: Card, settings: EmbedderSettings) -> None:
        self._tokenizer = shared_tokenizer(folder / "tokenizer.json")
        self._session = shared_session(folder / card.graph)
        self._room = card.window - self._tokenizer.single_overhead
        self._pooling = settings.pooling or card.pooling
        query, document = settings.query_prefix, settings.document_prefix
        self._query_prefix = card.query_prefix if query is None else query
        document = card.document_prefix if document is None else document
        self._document_prefix = self._tokenizer.ids(document)
        self.name = name
        self.identity = f"onnx {card.fingerprint} {self._pooling} {document!r}"

    def close(self) -> None:
        """It holds nothing but memory."""

    def can_read(self, text: str) -> bool:
        return self._tokenizer.can_read(text)

    def embed_query(self, text: str) -> Floats:
        return self._embed(self._tokenizer.ids(self._query_prefix + text)[: self._room])

    def embed_documents(self, texts: Sequence[str]) -> list[Floats]:
        return on_every_core(self._embed_document, texts)

    def _embed_document(self, text: str) -> Floats:
        ids = self._tokenizer.ids(text)
        room = self._room - len(self._document_prefix)
        # Full windows, evenly spread: a stub of a few tokens would match anything short.
        count = max(1, -(-len(ids) // room))
        starts = np.linspace(0, max(0, len(ids) - room), count).astype(int)
        return np.array([self._embed(self._document_prefix + ids[s : s + room]) for s in starts])

    def _embed(self, ids: list[int]) -> Floats:
        states = self._session.run(self._tokenizer.single(ids))
        if states.ndim == 2:  # else the graph has pooled them itself
            states = states[0] if self._pooling == "cls" else states.mean(axis=0)
        return unit_length(states)
