"""The default models on 64 SciFact abstracts. Best of two passes.

The peers are sentence-transformers on float torch, and the usual int8 export of the same models:
torch's ONNX export, with onnxruntime's fusion and dynamic quantisation, in sorted batches of 8.
"""

from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import CrossEncoder, SentenceTransformer

import agentdb
from agentdb.host.settings import DEFAULT_RERANKER
from agentdb.search.models import DEFAULT_EMBEDDER
from agentdb.search.onnx_runtime import on_every_core
from bench.datasets import scifact_corpus, scifact_queries
from bench.measure import table, timed

_BATCH = 8
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def run(data: Path) -> None:
    texts = sorted((f"{d['title']} {d['text']}" for d in scifact_corpus(data)[:64]), key=len)
    query = scifact_queries(data, "train")[0][0]
    pairs = [(query, text) for text in texts]
    torch_embedder, torch_reranker = (
        SentenceTransformer(DEFAULT_EMBEDDER),
        CrossEncoder(DEFAULT_RERANKER),
    )
    int8_embedder = _exported(DEFAULT_EMBEDDER, transformers.AutoModel, 256)
    int8_reranker = _exported(
        DEFAULT_RERANKER, transformers.AutoModelForSequenceClassification, 512
    )
    with agentdb.open(":memory:") as db:
        embedder, scorer = db._core.knowledge.models.embedder, db.scorer
        jobs = [
            lambda: on_every_core(embedder.embed_query, texts),  # cut at the window, as peers do
            lambda: int8_embedder(texts),
            lambda: torch_embedder.encode(texts),
            lambda: scorer.relevance(query, texts),
            lambda: int8_reranker(pairs),
            lambda: torch_reranker.predict(pairs),
        ]
        passes = [[len(texts) / timed(job)[0] for job in jobs] for _ in range(2)]
    rates = list(map(max, *passes))
    table(
        ("Abstracts a second", "agentdb", "The usual int8 ONNX", "sentence-transformers"),
        [("Embed the first 256 tokens", *rates[:3]), ("Rerank", *rates[3:])],
    )


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(_INPUTS, inputs, strict=True)))[0]


def _exported(name: str, loader: type, window: int) -> Callable[[list], None]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sample = tokenizer(["a b", "c"], padding=True, return_tensors="pt")
    torch.onnx.export(
        _FirstOutput(loader.from_pretrained(name, attn_implementation="eager")).eval(),
        tuple(sample[key] for key in _INPUTS),
        "float.onnx",
        input_names=list(_INPUTS),
        dynamic_axes={key: {0: "batch", 1: "tokens"} for key in _INPUTS},
        dynamo=False,
    )
    optimize_model("float.onnx").save_model_to_file("fused.onnx")
    quantize_dynamic("fused.onnx", "int8.onnx", extra_options={"DefaultTensorType": 1})
    session = onnxruntime.InferenceSession("int8.onnx")
    types = {i.name: i.type[7:-1] for i in session.get_inputs()}

    def read(texts: list) -> None:
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            ids = tokenizer(
                batch, padding=True, truncation=True, max_length=window, return_tensors="np"
            )
            session.run(None, {key: ids[key].astype(type) for key, type in types.items()})

    return read
