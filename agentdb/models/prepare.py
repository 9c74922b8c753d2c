"""Turn a checkpoint into a cached folder: graph, tokenizer and a card that describes them."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import load_file

from agentdb.base.files import write_atomically
from agentdb.errors import ModelUnavailableError
from agentdb.host.listener import Listener
from agentdb.models.bert_graph import Precision, build_graph
from agentdb.models.onnx_model import OnnxModel
from agentdb.models.tokenizer import Tokenizer
from agentdb.models.vectors import Floats

_SETTINGS = ["config.json", "tokenizer.json", "*_config.json", "config_*.json", "*/config.json"]
_READY_GRAPHS = ("onnx/model.onnx", "model.onnx")
_TOLERANCE = {"embedder": 0.2, "reranker": 0.06}  # relative error; 0.2 is a cosine of 0.98
_PROBES = (
    ("How long do backups last?", "Backups are kept for thirty days and then deleted."),
    ("How long do backups last?", "The canteen serves soup at noon, and closes at three."),
    ("port of the proxy", "Set PROXY_PORT=8080 in the file; the default is 3128. " * 6),
)


def prepare(name: str, source: Path | None, role: str, folder: Path, listener: Listener) -> None:
    def fetch(patterns: list[str]) -> Path:
        if source:
            return source
        from agentdb.models.download import download

        return download(name, patterns, listener)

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
