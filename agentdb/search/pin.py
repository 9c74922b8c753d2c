"""The file is pinned to the embedder that made its vectors, and takes none from another."""

from functools import lru_cache
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta

from agentdb.errors import ModelUnavailableError, UsageError
from agentdb.store import Store
from agentdb.store.faults import damaged_cache

if TYPE_CHECKING:
    from agentdb.search.embeddings import Embedder, Floats

PIN_KEY = "embedder"
_UNRELATED = (
    "The invoice is due at the end of the month.",
    "Glaciers carve deep valleys over thousands of years.",
    "Restart the server after you change the port.",
    "She won the final in three sets.",
    "Simmer the lentils until they are soft.",
    "The enzyme binds to a receptor on the cell's surface.",
)


class EmbedderPin(msgspec.Struct, frozen=True):
    name: str
    identity: str
    dimensions: Annotated[int, Meta(ge=1)]
    # The cosine of unrelated texts: near 0 for some models, 0.7 for others.
    baseline: Annotated[float, Meta(ge=0, lt=1)]


def stored_pin(store: Store) -> EmbedderPin | None:
    return store.cached_as(PIN_KEY, EmbedderPin)


def check_pin(store: Store, embedder: "Embedder") -> EmbedderPin | None:
    pin = stored_pin(store)
    # Asked again, because another process may have pinned its embedder in between.
    if pin is None and store.value("SELECT 1 FROM vectors") and not (pin := stored_pin(store)):
        raise damaged_cache(store.path)
    if pin and pin.identity != embedder.identity:
        other = "other weights or settings of it" if pin.name == embedder.name else embedder.name
        raise UsageError(
            f"The vectors in {store.path} were made by {pin.name}, and cannot be mixed with those "
            f"of {other}. Restore the `embedder` setting, or run `agentdb reindex`; it can be "
            "stopped and resumed."
        )
    return pin


def pin_embedder(store: Store, embedder: "Embedder") -> EmbedderPin:
    if pin := check_pin(store, embedder):
        return pin
    pin = measured_pin(embedder)
    with store.transaction():
        check_pin(store, embedder)
        store.cache(PIN_KEY, pin)
    return pin


@lru_cache(maxsize=4)
def measured_pin(embedder: "Embedder") -> EmbedderPin:
    vectors = [matrix[0] for matrix in embedder.embed_documents(_UNRELATED)]
    cosines = [float(a @ b) for i, a in enumerate(vectors) for b in vectors[:i]]
    usable = [cosine for cosine in cosines if abs(cosine) < 0.95] or [0.0]
    return EmbedderPin(
        embedder.name, embedder.identity, len(vectors[0]), max(sum(usable) / len(usable), 0)
    )


def drop_vectors(store: Store) -> None:
    """Forget every vector, and which embedder made them."""
    store.write("DELETE FROM vectors; DELETE FROM vector_blocks; DELETE FROM unembedded")
    store.cache(PIN_KEY, None)


def is_usable(matrix: "Floats", pin: EmbedderPin) -> bool:
    from agentdb.search.embeddings import are_unit_length

    return matrix.shape[1] == pin.dimensions and bool(are_unit_length(matrix).all())


def require_usable(matrix: "Floats", pin: EmbedderPin, who: str) -> None:
    if matrix.shape[1] != pin.dimensions:
        raise ModelUnavailableError(f"{who} {matrix.shape[1]} dimensions, not {pin.dimensions}")
    if not is_usable(matrix, pin):
        raise ModelUnavailableError(f"{who} a vector of zeros or NaN")
