"""The file remembers which embedder made its vectors, and takes none from another."""

from typing import TYPE_CHECKING

import msgspec

from agentdb.errors import UsageError
from agentdb.store import Store

if TYPE_CHECKING:
    from agentdb.scoring.vectors import Embedder

PIN_KEY = "embedder"
_UNRELATED = (
    "The invoice is due at the end of the month.",
    "Glaciers carve deep valleys over thousands of years.",
    "Restart the server after you change the port.",
    "She won the final in three sets.",
    "Simmer the lentils until they are soft.",
    "The enzyme binds to a receptor on the cell's surface.",
)


class Pin(msgspec.Struct, frozen=True):
    name: str
    identity: str
    dimensions: int
    baseline: float  # the cosine of unrelated texts: near 0 for some models, 0.7 for others


def stored_pin(store: Store) -> Pin | None:
    text = store.cached(PIN_KEY)
    return msgspec.json.decode(text, type=Pin) if text else None


def check_pin(store: Store, embedder: "Embedder") -> Pin | None:
    pin = stored_pin(store)
    if pin and pin.identity != embedder.identity:
        other = "other weights or settings of it" if pin.name == embedder.name else embedder.name
        raise UsageError(
            f"The vectors in {store.path} were made by {pin.name}, and cannot be mixed with those "
            f"of {other}. Restore the `embedder` setting, or run `agentdb reindex`; it can be "
            "stopped and resumed."
        )
    return pin


def pin_embedder(store: Store, embedder: "Embedder") -> Pin:
    if pin := check_pin(store, embedder):
        return pin
    vectors = [matrix[0] for matrix in embedder.embed_documents(_UNRELATED)]
    cosines = [float(a @ b) for i, a in enumerate(vectors) for b in vectors[:i]]
    usable = [cosine for cosine in cosines if abs(cosine) < 0.95] or [0.0]
    pin = Pin(embedder.name, embedder.identity, len(vectors[0]), max(sum(usable) / len(usable), 0))
    with store.transaction():
        check_pin(store, embedder)
        store.cache(PIN_KEY, msgspec.json.encode(pin).decode())
    return pin


def drop_vectors(store: Store) -> None:
    """Forget every vector, and which embedder made them."""
    store.write("DELETE FROM vectors; DELETE FROM vector_blocks; DELETE FROM unembedded")
    store.cache(PIN_KEY, None)
