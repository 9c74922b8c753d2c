"""Texts to unit vectors, by asking an Ollama, LM Studio or OpenAI server."""

from collections.abc import Sequence
from typing import Any

import httpx
import numpy as np

from agentdb.base.http import client_for
from agentdb.errors import ModelUnavailableError
from agentdb.host.settings import EmbedderSettings
from agentdb.search.embeddings import Floats, unit_length

_BATCH = 64
_WINDOW_CHARS = {"openai": 8000}  # its 8,192 tokens, even at one for each character
_SMALLEST_WINDOW = 64


class _TooLong(Exception):
    pass


class RemoteEmbedder:
    def __init__(self, settings: EmbedderSettings, base_url: str, key: str | None) -> None:
        self._settings = settings
        self._native = settings.provider == "ollama"
        self._url = f"{base_url}/api/embed" if self._native else f"{base_url}/embeddings"
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self._client = client_for(base_url, timeout=120)
        self._window = _WINDOW_CHARS.get(settings.provider, 4000)
        self.name = f"{settings.model} ({settings.provider})"
        self.batch_size = 32
        self.identity = f"{settings.provider} {settings.model} {settings.document_prefix or ''!r}"

    def close(self) -> None:
        self._client.close()

    def can_read(self, text: str) -> bool:
        return True  # its vocabulary is not known here

    def embed_query(self, text: str) -> Floats:
        vector: Floats = self._embed([text[: self._window]], self._settings.query_prefix)[0][0]
        return vector

    def embed_documents(self, texts: Sequence[str]) -> list[Floats]:
        return self._embed(texts, self._settings.document_prefix)

    def _embed(self, texts: Sequence[str], prefix: str | None) -> list[Floats]:
        """The server knows its window and we do not, so halve ours until it takes the texts."""
        while True:
            windows = [_windows(text, self._window) for text in texts]
            flat = [(prefix or "") + window for group in windows for window in group]
            try:
                batches = [self._ask(flat[i : i + _BATCH]) for i in range(0, len(flat), _BATCH)]
            except _TooLong:
                self._window //= 2
                continue
            ends = np.cumsum([len(group) for group in windows])[:-1]
            return np.split(np.concatenate(batches), ends) if batches else []

    def _ask(self, texts: list[str]) -> Floats:
        body: dict[str, Any] = {"model": self._settings.model, "input": texts}
        if self._native:
            body["truncate"] = False
        try:
            response = self._client.post(self._url, json=body, headers=self._headers)
            if not response.is_success:
                too_long = response.status_code == 400 and "context length" in response.text
                if too_long and self._window > _SMALLEST_WINDOW:
                    raise _TooLong
                raise ValueError(f"HTTP {response.status_code}: {response.text}")
            reply = response.json()
            if self._native:
                rows = reply["embeddings"]
            else:
                rows = [d["embedding"] for d in sorted(reply["data"], key=lambda d: d["index"])]
            vectors = np.array(rows, np.float32)
            if vectors.ndim != 2 or len(vectors) != len(texts):
                raise ValueError(f"{len(vectors)} vectors came back for {len(texts)} texts")
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise ModelUnavailableError(f"{self.name} at {self._url} failed ({error})") from error
        return unit_length(vectors)


def _windows(text: str, size: int) -> list[str]:
    starts = np.linspace(0, max(0, len(text) - size), max(1, -(-len(text) // size))).astype(int)
    return [text[start : start + size] or " " for start in starts]  # OpenAI refuses an empty one
