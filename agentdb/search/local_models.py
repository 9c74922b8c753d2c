"""The embedder and the rerankers that run in this process, and the cache that holds their files."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from agentdb.errors import ModelUnavailableError
from agentdb.host.listener import Listener
from agentdb.host.settings import EmbedderSettings
from agentdb.search.embeddings import Floats, unit_length
from agentdb.search.onnx_runtime import Tokenizer, on_every_core, shared_session, shared_tokenizer

ModelRole = Literal["embedder", "reranker"]
_BUILD_VERSION = 1  # raise it when the built graph changes

# The prompt that these models were trained on.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>:"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_MAX_WINDOW = 1024  # a decoder's output is a vocabulary's worth of logits for every token


class ModelCard(msgspec.Struct, frozen=True):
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

    def load(self, name: str, role: ModelRole) -> tuple[Path, ModelCard]:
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
                from agentdb.search.prepare import prepare

                prepare(name, source if source.is_dir() else None, role, folder, self._listener)
                card = msgspec.json.decode((folder / "card.json").read_bytes(), type=ModelCard)
        except OSError as error:
            raise ModelUnavailableError(f"{name} could not be prepared ({error})") from error
        return folder, card


def _read_card(folder: Path) -> ModelCard | None:
    try:
        card = msgspec.json.decode((folder / "card.json").read_bytes(), type=ModelCard)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return card if (folder / card.graph).exists() else None


class OnnxEmbedder:
    batch_size = 1

    def __init__(
        self, name: str, folder: Path, card: ModelCard, settings: EmbedderSettings
    ) -> None:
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
        """There is nothing to close: an in-process model holds only memory."""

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


class CrossEncoder:
    def __init__(self, folder: Path, card: ModelCard) -> None:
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


class InstructionReranker:
    """A reranker of the Qwen3-Reranker kind: a decoder that is asked for "yes" or "no".

    Users' text is tokenised apart from the prompt, so it can hold no special token.
    """

    def __init__(self, folder: Path, card: ModelCard, instruction: str) -> None:
        self._tokenizer = tokenizer = Tokenizer(folder / "tokenizer.json")
        self._window = min(card.window, _MAX_WINDOW)
        self._yes, self._no = self._single_token("yes"), self._single_token("no")
        self._opening = [
            *tokenizer.template_ids(_OPENING),
            *tokenizer.ids(f" {instruction.strip()}\n<Query>:"),
        ]
        self._closing = tokenizer.template_ids(_CLOSING)
        query, text = "Is this a probe?", "Yes, it is."
        whole = f"{_OPENING} {instruction.strip()}\n<Query>: {query}\n<Document>: {text}{_CLOSING}"
        if self.prompt_ids(query, text) != tokenizer.template_ids(whole):
            raise ModelUnavailableError(
                "the reranker's tokenizer merges tokens across the seams of its prompt, or the "
                "instruction holds a special token or fills the window"
            )
        self._session = shared_session(folder / card.graph)

    def prompt_ids(self, query: str, text: str) -> list[int]:
        head, room = self._head(query)
        return [*head, *self._tokenizer.ids(f" {text}")[:room], *self._closing]

    def can_read(self, text: str) -> bool:
        return self._tokenizer.can_read(text)

    def fits(self, query: str, text: str) -> bool:
        return len(self._tokenizer.ids(f" {text}")) <= self._head(query)[1]

    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        def score_one(text: str) -> float:
            logits = self._session.run(self.prompt_ids(query, text))
            last = logits[-1] if logits.ndim == 2 else logits
            return float(last[self._yes]) - float(last[self._no])

        return on_every_core(score_one, texts)

    def _head(self, query: str) -> tuple[list[int], int]:
        """Everything before the document, and how many tokens that leaves for it."""
        asked = self._tokenizer.ids(f" {query}\n")[: self._window // 4]
        head = [*self._opening, *asked, *self._tokenizer.ids("<Document>:")]
        return head, max(self._window - len(head) - len(self._closing), 0)

    def _single_token(self, word: str) -> int:
        ids = self._tokenizer.ids(word)
        if len(ids) != 1:
            raise ModelUnavailableError(
                f'the reranker\'s tokenizer splits "{word}" into {len(ids)} tokens; it must be one'
            )
        return ids[0]
