"""Tokenise a text, and run an ONNX model on it.

Each call takes one unpadded text and one thread. So no padding is computed, and a text's result
does not depend on what it was batched with.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnxruntime
import tokenizers

from agentdb.base.threads import on_threads
from agentdb.errors import ModelUnavailableError
from agentdb.search.embeddings import Floats

T = TypeVar("T")
R = TypeVar("R")

_TYPES = {
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
    "tensor(bool)": np.bool_,
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
}

_SAMPLE_CHARS = 1000
_NOT_LATIN = r"[\u0370-\u1dff\u1f00-\u1fff\u3040-\ud7af]+"
_DENSE = r"[\u3040-\ud7af]"


class OnnxModel:
    def __init__(self, model: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # failures arrive as exceptions
        onnxruntime.disable_telemetry_events()
        try:
            self._session = onnxruntime.InferenceSession(
                model if isinstance(model, bytes) else str(model),
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=["SkipLayerNormFusion"],  # the fused operator is the slower
            )
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise ModelUnavailableError(f"onnxruntime cannot load the model: {error}") from error
        self._inputs = [(i.name, _TYPES[i.type], i.shape) for i in self._session.get_inputs()]
        self._output = self._session.get_outputs()[0].name

    def run(self, ids: Sequence[int], type_ids: Sequence[int] | None = None) -> Floats:
        """The model's first output for one sequence, without the batch axis."""
        feed: dict[str, object] = {}
        for name, dtype, shape in self._inputs:
            if name == "input_ids":
                feed[name] = np.array([ids], dtype)
            elif name == "token_type_ids":
                feed[name] = np.array([type_ids or [0] * len(ids)], dtype)
            elif name == "position_ids":
                feed[name] = np.arange(len(ids), dtype=dtype)[None]
            elif name.startswith("past"):  # a decoder's key-value cache, which starts empty
                feed[name] = np.zeros((1, shape[1], 0, shape[3]), dtype)
            else:
                feed[name] = np.ones((1, len(ids)), dtype)
        try:
            output: Floats = self._session.run([self._output], feed)[0][0]
        except Exception as error:
            raise ModelUnavailableError(f"The model failed to run: {error}") from error
        return output


def shared_session(graph: Path) -> OnnxModel:
    """The loaded model. A process loads each only once, since it takes tens of megabytes."""
    found = graph.stat()
    return _load(graph, found.st_size, found.st_mtime_ns)


@lru_cache(maxsize=4)
def _load(graph: Path, *_version: int) -> OnnxModel:
    return OnnxModel(graph)


def on_every_core(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if len(items) < 2 or cores == 1:
        return [work(item) for item in items]
    with on_threads([partial(work, item) for item in items], cores or 1) as futures:
        return [future.result() for future in futures]


class Tokenizer:
    """Token ids for a model, with the same behaviour on tokenizers 0.x and 1.x.

    It never pads or cuts by itself, and reads a `[SEP]` in users' text as plain text.
    """

    def __init__(self, path: Path) -> None:
        loaded = tokenizers.Tokenizer.from_file(str(path))
        self._compiled = hasattr(loaded, "compile")
        if self._compiled:
            loaded.padding = loaded.truncation = None
            self._tokenizer = loaded.compile()
        else:
            loaded.no_padding()
            loaded.no_truncation()
            loaded.encode_special_tokens = True
            self._tokenizer = loaded
        # Learn which special tokens the model wants around one text and around two.
        a, b = self.ids("a"), self.ids("b")
        single = self._tokenizer.encode("a").ids
        pair = self._tokenizer.encode(*([("a", "b")] if self._compiled else ["a", "b"]))
        start = _find(single, a)
        self._before, self._after = single[:start], single[start + len(a) :]
        second = _find(pair.ids, b, start + len(a))
        self._between, self._after_pair = (
            pair.ids[start + len(a) : second],
            pair.ids[second + len(b) :],
        )
        self._second_type = pair.type_ids[second]
        rare = self.ids("\U00013000")  # a vocabulary of bytes makes four tokens of a hieroglyph
        self._unknown = rare[-1] if len(rare) in (1, 2) else None

    @property
    def single_overhead(self) -> int:
        return len(self._before) + len(self._after)

    def ids(self, text: str) -> list[int]:
        options = {"encode_special_tokens": True} if self._compiled else {}
        return list(self._tokenizer.encode(text, add_special_tokens=False, **options).ids)

    def can_read(self, text: str) -> bool:
        """False if it is mostly in a script that the vocabulary lacks, or can only spell out."""
        if text.isascii() or self._unknown is None:
            return True
        sample = text[:_SAMPLE_CHARS]
        foreign = " ".join(re.findall(_NOT_LATIN, sample))
        letters = sum(map(str.isalpha, foreign))
        if 2 * letters <= sum(map(str.isalpha, sample)):
            return True
        ids = self.ids(foreign)
        # In Chinese, Japanese and Korean, one sign is rightly one token.
        most = 1.5 * letters + 1 if re.search(_DENSE, foreign) else max(0.85 * letters, 3)
        return ids.count(self._unknown) <= len(ids) / 10 and len(ids) <= most

    def template_ids(self, text: str) -> list[int]:
        """For our own prompt text, in which a special token is meant as one."""
        if not self._compiled:
            self._tokenizer.encode_special_tokens = False
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        finally:
            if not self._compiled:
                self._tokenizer.encode_special_tokens = True

    def single(self, ids: Sequence[int]) -> list[int]:
        return [*self._before, *ids, *self._after]

    def pair(self, first: list[int], second: list[int], window: int) -> tuple[list[int], list[int]]:
        """Ids and type ids. Too long a pair loses the end of its longer text."""
        room = window - len(self._before) - len(self._between) - len(self._after_pair)
        first = first[: max(room // 2, room - len(second))]
        head = [*self._before, *first, *self._between]
        tail = [*second[: room - len(first)], *self._after_pair]
        return head + tail, [0] * len(head) + [self._second_type] * len(tail)


@lru_cache(maxsize=4)
def shared_tokenizer(path: Path) -> Tokenizer:
    """One tokenizer for the process. Do not call `template_ids` on it: that is not thread-safe."""
    return Tokenizer(path)


def _find(ids: list[int], part: list[int], start: int = 0) -> int:
    return next(i for i in range(start, len(ids)) if ids[i : i + len(part)] == part)
