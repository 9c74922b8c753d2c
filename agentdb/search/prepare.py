"""Download a checkpoint, and turn it into a cached folder: a graph, a tokenizer and a card."""

import hashlib
import io
import json
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import onnx
from filelock import FileLock
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors import SafetensorError
from safetensors.numpy import load_file

from agentdb.base.files import write_atomically
from agentdb.errors import ModelUnavailableError
from agentdb.host.listener import Listener
from agentdb.search.embeddings import Floats
from agentdb.search.onnx_runtime import OnnxModel, Tokenizer

_SETTINGS = ["config.json", "tokenizer.json", "*_config.json", "config_*.json", "*/config.json"]
_READY_GRAPHS = ("onnx/model.onnx", "model.onnx")
_TOLERANCE = {"embedder": 0.2, "reranker": 0.06}  # relative error; 0.2 is a cosine of 0.98
_PROBES = (
    ("How long do backups last?", "Backups are kept for thirty days and then deleted."),
    ("How long do backups last?", "The canteen serves soup at noon, and closes at three."),
    ("port of the proxy", "Set PROXY_PORT=8080 in the file; the default is 3128. " * 6),
)

Precision = Literal["int8", "int7", "float"]
_LEVELS = {"int8": 127, "int7": 63}
_FUSED = "com.microsoft"


def prepare(name: str, source: Path | None, role: str, folder: Path, listener: Listener) -> None:
    def fetch(patterns: list[str]) -> Path:
        return source or download(name, patterns, listener)

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        try:
            card = _prepare(name, fetch, role, folder, listener)
        except (KeyError, ValueError, TypeError, SafetensorError) as error:
            raise ModelUnavailableError(f"{name} is not a usable {role} ({error!r})") from error
        write_atomically(folder / "card.json", msgspec.json.encode(card))


def _prepare(
    name: str, fetch: Callable[[list[str]], Path], role: str, folder: Path, listener: Listener
) -> dict[str, Any]:
    if (card := _read_json(folder / "card.json")) and (folder / card["graph"]).exists():
        return card  # another process made it while this one waited for the lock
    source = fetch(_SETTINGS)
    if not (source / "tokenizer.json").exists():
        raise ModelUnavailableError(f"{name} has no tokenizer.json")
    listener.info(f"Preparing the {role} {name}. This happens once.")
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    config = _read_json(source / "config.json")
    weights = source / "model.safetensors"
    buildable = (
        config.get("model_type") == "bert"
        and config.get("hidden_act", "gelu") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
    )
    if buildable and (fetch([weights.name]) / weights.name).exists():
        graph, precision = "model.onnx", _build(weights, config, role, folder, listener)
    else:
        source = fetch([f"{path}*" for path in _READY_GRAPHS])
        ready = [source / path for path in _READY_GRAPHS if (source / path).exists()]
        if not ready:
            raise ModelUnavailableError(
                f"{name} has neither BERT weights in model.safetensors nor a model.onnx"
            )
        weights, graph, precision = ready[0], str(ready[0].absolute()), "as published"
    with weights.open("rb") as file:
        fingerprint = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return {"graph": graph, "fingerprint": fingerprint, "precision": precision} | _conventions(
        name, source, config
    )


def _conventions(name: str, source: Path, config: dict[str, Any]) -> dict[str, Any]:
    """How the model's makers say it must be used."""
    windows = (
        _read_json(source / "sentence_bert_config.json").get("max_seq_length"),
        _read_json(source / "tokenizer_config.json").get("model_max_length"),
        config.get("max_position_embeddings", 512),
    )
    prompts = _read_json(source / "config_sentence_transformers.json").get("prompts") or {}
    if not any(prompts.values()) and "e5-" in Path(name).name.lower():
        prompts = {"query": "query: ", "passage": "passage: "}  # only its README says so
    by_first = _read_json(source / "1_Pooling" / "config.json").get("pooling_mode_cls_token")
    return {
        "window": int(min(window for window in windows if window)),
        "decoder": any(a.endswith("CausalLM") for a in config.get("architectures") or ()),
        "pooling": "cls" if by_first else "mean",
        "query_prefix": prompts.get("query", ""),
        "document_prefix": prompts.get("document") or prompts.get("passage", ""),
    }


def _build(path: Path, config: dict[str, Any], role: str, folder: Path, listener: Listener) -> str:
    """Keep the smallest weights that agree with float here: some CPUs saturate on 8 bits."""
    weights, tokenizer = load_file(path), Tokenizer(folder / "tokenizer.json")
    classifier = role == "reranker"
    probes = [tokenizer.pair(tokenizer.ids(a), tokenizer.ids(b), 128) for a, b in _PROBES]

    def build(precision: Precision) -> tuple[onnx.ModelProto, Floats]:
        graph = build_graph(weights, config, precision, classifier=classifier)
        session = OnnxModel(graph.SerializeToString())
        outputs = [session.run(ids, types if classifier else None) for ids, types in probes]
        return graph, np.array([output.mean(axis=0) for output in outputs])

    chosen: Precision = "float"
    graph, expected = build(chosen)
    smaller: tuple[Precision, ...] = ("int8", "int7")
    for precision in smaller:
        candidate, found = build(precision)
        if np.linalg.norm(found - expected) < _TOLERANCE[role] * np.linalg.norm(expected):
            chosen, graph = precision, candidate
            break
    if chosen != "int8":
        listener.notice(f"8-bit weights are inexact on this CPU, so the {role} uses {chosen}.")
    (folder / "weights.bin").unlink(missing_ok=True)  # onnx would append to it
    # Weights in a file of their own are mapped, not parsed, which makes loading quick.
    onnx.save(graph, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return chosen


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def download(name: str, patterns: list[str], listener: Listener) -> Path:
    """The folder that holds those of the model's files that match `patterns`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    label, seen = f"Downloading {name} (MB)", 0

    class Progress(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts_bytes = options.get("unit") == "B"
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal seen
            super().update(n)
            done, total = int(self.n / 1e6), int((self.total or 0) / 1e6)
            if self.counts_bytes and seen < done < total:
                seen = done
                listener.progress(label, done, total)

    # Asking for weights that a model does not have is no cause for a warning.
    logger = logging.getLogger("huggingface_hub._snapshot_download")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Progress))
    except Exception as error:  # the hub's client passes on its HTTP library's exceptions
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ModelUnavailableError(
            f"{name} is no folder here, and could not be downloaded ({reason})"
        ) from error
    finally:
        logger.setLevel(level)
        if seen:
            listener.progress(label, seen, seen)


def build_graph(
    weights: Mapping[str, NDArray[Any]],
    config: Mapping[str, Any],
    precision: Precision,
    *,
    classifier: bool,
) -> onnx.ModelProto:
    """A graph from token ids to the classifier's logits, or else to each token's last state."""
    bert = _Builder(weights, config, precision)
    states = bert.embeddings()
    layers = config["num_hidden_layers"]
    for layer in range(layers):
        # A classifier reads only the first token, so the last layer computes only that one.
        only_first = classifier and layer == layers - 1
        states = bert.layer(f"encoder.layer.{layer}", states, only_first)
    if classifier:
        pooled = bert.node("Tanh", [bert.dense(states, "pooler.dense", exact=True)])
        states = bert.dense(pooled, "classifier", exact=True)
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT32, [1, "tokens"])
        for name in ("input_ids", "token_type_ids")
    ]
    output = helper.make_tensor_value_info(states, TensorProto.FLOAT, None)
    graph = helper.make_graph(bert.nodes, "bert", inputs, [output], bert.constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


class _Builder:
    def __init__(
        self, weights: Mapping[str, NDArray[Any]], config: Mapping[str, Any], precision: Precision
    ) -> None:
        self._weights = {
            name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): value
            for name, value in weights.items()
        }
        self._heads = config["num_attention_heads"]
        self._epsilon = config.get("layer_norm_eps", 1e-12)
        self._precision = precision
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def embeddings(self) -> str:
        tables = [f"embeddings.{t}_embeddings.weight" for t in ("word", "position", "token_type")]
        inputs = [self._constant(self._weight(name)) for name in tables]
        inputs = ["input_ids", "token_type_ids", *inputs, *self._norm("embeddings")]
        output = self.node("EmbedLayerNormalization", inputs, _FUSED, epsilon=self._epsilon)
        self.nodes[-1].output.append("unused_mask_index")  # the operator insists on it
        return output

    def layer(self, name: str, states: str, only_first: bool) -> str:
        asking = states
        if only_first:
            asking = self.node("Gather", [states, self._constant(np.array([0]))], axis=1)
        parts = [
            self.dense(source, f"{name}.attention.self.{part}")
            for source, part in ((asking, "query"), (states, "key"), (states, "value"))
        ]
        attended = self.node("MultiHeadAttention", parts, _FUSED, num_heads=self._heads)
        states = self._add_and_norm(f"{name}.attention.output", attended, asking)
        widened = self.node("Gelu", [self.dense(states, f"{name}.intermediate.dense")], _FUSED)
        return self._add_and_norm(f"{name}.output", widened, states)

    def dense(self, source: str, name: str, *, exact: bool = False) -> str:
        matrix, bias = self._weight(f"{name}.weight").T, self._weight(f"{name}.bias")
        if exact or self._precision == "float":
            product = self.node("MatMul", [source, self._constant(matrix)])
            return self.node("Add", [product, self._constant(bias)])
        scale = np.maximum(np.abs(matrix).max(axis=0), 1e-12) / _LEVELS[self._precision]
        codes = np.rint(matrix / scale).astype(np.int8)
        inputs = [source, self._constant(codes), self._constant(scale), "", self._constant(bias)]
        return self.node("DynamicQuantizeMatMul", inputs, _FUSED)

    def node(self, operator: str, inputs: list[str], domain: str = "", **attributes: Any) -> str:
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], domain=domain, **attributes))
        return output

    def _add_and_norm(self, name: str, source: str, skip: str) -> str:
        # Not SkipLayerNormalization: on a CPU it takes ten times as long as these two.
        total = self.node("Add", [self.dense(source, f"{name}.dense"), skip])
        return self.node("LayerNormalization", [total, *self._norm(name)], epsilon=self._epsilon)

    def _norm(self, name: str) -> list[str]:
        return [self._constant(self._weight(f"{name}.LayerNorm.{p}")) for p in ("weight", "bias")]

    def _weight(self, name: str) -> NDArray[np.float32]:
        return self._weights[name].astype(np.float32, copy=False)

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.ascontiguousarray(array), name))
        return name
