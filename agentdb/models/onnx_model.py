"""Run an ONNX model on one unpadded text per call, with one single-threaded call per core.

No padding is computed, and a text's result does not depend on what it was batched with.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnxruntime

from agentdb.errors import ModelUnavailableError
from agentdb.models.vectors import Floats

T = TypeVar("T")
R = TypeVar("R")

_TYPES = {
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
    "tensor(bool)": np.bool_,
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
}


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
    """Every open file of this process uses the same one, since it takes tens of megabytes."""
    found = graph.stat()
    return _load(graph, found.st_size, found.st_mtime_ns)


@lru_cache(maxsize=4)
def _load(graph: Path, *_version: int) -> OnnxModel:
    return OnnxModel(graph)


def on_every_core(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if len(items) < 2 or cores == 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(work, items))
