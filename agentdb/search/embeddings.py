"""The interface of an embedder, and the unit vectors that it gives."""

from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Embedder(Hashable, Protocol):
    name: str  # for people
    identity: str  # equal only where vectors can be compared
    batch_size: int  # how many texts are worth one call, for work that must be able to stop

    def can_read(self, text: str) -> bool: ...

    def embed_query(self, text: str) -> Floats: ...

    def embed_documents(self, texts: Sequence[str]) -> list[Floats]:
        """For each text a matrix: one row, or several if it is longer than the model's window."""

    def close(self) -> None: ...


def unit_length(vectors: Floats) -> Floats:
    """A vector of zeros or NaN stays unusable, for the index to refuse by name."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
        scaled: Floats = (vectors / np.maximum(lengths, 1e-30)).astype(np.float32)
    return scaled


def are_unit_length(vectors: Floats) -> NDArray[np.bool_]:
    with np.errstate(all="ignore"):
        return np.asarray(abs((vectors * vectors).sum(axis=-1) - 1) < 0.01)  # NaN fails too
