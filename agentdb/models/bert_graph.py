"""Build an ONNX graph of onnxruntime's fused operators from a BERT checkpoint's weights."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Precision = Literal["int8", "int7", "float"]
_LEVELS = {"int8": 127, "int7": 63}
_FUSED = "com.microsoft"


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
