"""Export a Llama checkpoint as an ONNX decoder, in place of one that its makers would publish."""

import json
import shutil

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors import deserialize

_WINDOW = 1024


def export_decoder(checkpoint, folder):
    config = json.loads((checkpoint / "config.json").read_text())
    weights = {  # bfloat16 is the upper half of a float32
        name: (np.frombuffer(t["data"], "<u2").astype("<u4") << 16).view("<f4").reshape(t["shape"])
        for name, t in deserialize((checkpoint / "model.safetensors").read_bytes())
    }
    nodes, constants = [], []

    def constant(array):
        constants.append(numpy_helper.from_array(np.ascontiguousarray(array), f"c{len(constants)}"))
        return constants[-1].name

    def node(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def dense(source, name):
        return node("MatMul", source, constant(weights[f"model.{name}.weight"].T))

    def norm(source, name):
        scale = constant(weights[f"model.{name}.weight"])
        return node("SimplifiedLayerNormalization", source, scale, epsilon=config["rms_norm_eps"])

    heads = config["num_attention_heads"]
    width, sharing = config["hidden_size"] // heads, heads // config["num_key_value_heads"]
    angles = np.outer(np.arange(_WINDOW), config["rope_theta"] ** -(np.arange(0, width, 2) / width))
    rotation = [constant(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
    shared = constant(
        np.arange(heads * width).reshape(-1, width)[np.arange(heads) // sharing].ravel()
    )

    states = node("Gather", constant(weights["model.embed_tokens.weight"]), "input_ids")
    for layer in (f"layers.{n}" for n in range(config["num_hidden_layers"])):
        normed = norm(states, f"{layer}.input_layernorm")
        query, key, value = (dense(normed, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        key, value = (node("Gather", part, shared, axis=2) for part in (key, value))
        query, key = (
            node("RotaryEmbedding", part, "position_ids", *rotation, domain="com.microsoft")
            for part in (query, key)
        )
        attended = node(
            "MultiHeadAttention",
            query,
            key,
            value,
            domain="com.microsoft",
            num_heads=heads,
            unidirectional=1,
        )
        states = node("Add", states, dense(attended, f"{layer}.self_attn.o_proj"))
        normed = norm(states, f"{layer}.post_attention_layernorm")
        gate, up = (dense(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        states = node("Add", states, dense(gated, f"{layer}.mlp.down_proj"))
    logits = dense(norm(states, "norm"), "embed_tokens")

    inputs = [
        helper.make_tensor_value_info(n, TensorProto.INT64, [1, "n"])
        for n in ("input_ids", "position_ids")
    ]
    output = helper.make_tensor_value_info(logits, TensorProto.FLOAT, None)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "llama", inputs, [output], constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True)
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(checkpoint / name, folder / name)
    return folder
