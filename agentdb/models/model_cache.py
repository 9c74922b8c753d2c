"""Find a model that is ready to run, preparing it on first use."""

import hashlib
import re
from pathlib import Path
from typing import Literal

import msgspec

from agentdb.errors import ModelUnavailableError
from agentdb.host.listener import Listener

ModelRole = Literal["embedder", "reranker"]
_BUILD_VERSION = 1  # raise it when the built graph changes


class Card(msgspec.Struct, frozen=True):
    """What is known of a prepared model."""

    graph: str  # a path, relative to the card's folder unless it is a ready ONNX model's
    fingerprint: str  # of the original weights
    precision: str
    window: int
    decoder: bool = False
    pooling: str = "mean"
    query_prefix: str = ""
    document_prefix: str = ""


class ModelCache:
    def __init__(self, folder: Path, root: Path, listener: Listener) -> None:
        self._folder = folder
        self._root = root
        self._listener = listener

    def load(self, name: str, role: ModelRole) -> tuple[Path, Card]:
        """`name` is a folder, or else a model on the hub. A cached one needs no network."""
        source = self._root / Path(name).expanduser()
        stamp = [str(_BUILD_VERSION), role, name]
        if source.is_dir():
            files = sorted(p for p in source.rglob("*") if p.suffix in (".safetensors", ".onnx"))
            stamp += [f"{p.resolve()} {p.stat().st_size} {p.stat().st_mtime_ns}" for p in files]
        slug = re.sub(r"[^\w.-]+", "-", Path(name).name)
        folder = self._folder / f"{slug}-{hashlib.sha256(repr(stamp).encode()).hexdigest()[:12]}"
        try:
            if (card := _read_card(folder)) is None:
                from agentdb.models.prepare import prepare

                prepare(name, source if source.is_dir() else None, role, folder, self._listener)
                card = msgspec.json.decode((folder / "card.json").read_bytes(), type=Card)
        except OSError as error:
            raise ModelUnavailableError(f"{name} could not be prepared ({error})") from error
        return folder, card


def _read_card(folder: Path) -> Card | None:
    try:
        card = msgspec.json.decode((folder / "card.json").read_bytes(), type=Card)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return card if (folder / card.graph).exists() else None
