"""IBM's Granite 4.0 350M, which calls tools, as an 8-bit GGUF file that Ollama can serve.

Its config names a hybrid architecture, but every layer is plain attention, so it is written
as the dense `granite`.
"""

import json

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the weights' type, bfloat16)
import numpy as np
from safetensors import safe_open

REPOSITORY = "ibm-granite/granite-4.0-350m"

# The model's chat_template.jinja, in Go's syntax. Ollama learns what a call looks like from the
# text inside `if .ToolCalls`. Without that test it hands calls back as ordinary text.
TEMPLATE = """\
<|start_of_role|>system<|end_of_role|>{{ .System }}
{{- if .Tools }}

You are a helpful assistant with access to the following tools. \
You may call one or more tools to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{{- range .Tools }}
{{ json . }}
{{- end }}
</tools>

For each tool call, return a json object with function name and arguments \
within <tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>. If a tool does not exist in the provided list of tools, \
notify the user that you do not have the ability to fulfill the request.
{{- end }}<|end_of_text|>
{{ range .Messages }}
{{- if eq .Role "user" }}<|start_of_role|>user<|end_of_role|>{{ .Content }}<|end_of_text|>
{{ else if eq .Role "tool" }}<|start_of_role|>user<|end_of_role|>
<tool_response>
{{ .Content }}
</tool_response><|end_of_text|>
{{ else if eq .Role "assistant" }}<|start_of_role|>assistant<|end_of_role|>{{ .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ json .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|end_of_text|>
{{ end }}
{{- end }}<|start_of_role|>assistant<|end_of_role|>"""

# Ollama refuses a request with tools if the template has no place for them.
TEMPLATE_WITHOUT_TOOLS = """\
{{ range .Messages }}<|start_of_role|>{{ .Role }}<|end_of_role|>{{ .Content }}<|end_of_text|>
{{ end }}<|start_of_role|>assistant<|end_of_role|>"""


def convert(checkpoint, target):
    """Write the model in the folder `checkpoint` to the file `target`."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "granite")
    add_settings(writer, config)
    add_tokenizer(writer, config, json.loads((checkpoint / "tokenizer.json").read_bytes()))
    with safe_open(checkpoint / "model.safetensors", "numpy") as weights:
        for name, tensor in tensors(weights, config):
            if tensor.ndim == 1:  # the norms must stay floats
                writer.add_tensor(f"{name}.weight", tensor)
            else:
                kind = gguf.GGMLQuantizationType.Q8_0
                writer.add_tensor(f"{name}.weight", gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_settings(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["shared_intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer, config, tokenizer):
    ids, types = dict(tokenizer["model"]["vocab"]), {}
    for token in tokenizer["added_tokens"]:
        ids[token["content"]] = token["id"]
        # Control tokens are left out of a reply, so <tool_call> must not be one.
        types[token["content"]] = (
            gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        )
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def tensors(weights, config):
    """Each tensor under its GGUF name. There is no output layer: the embedding serves as one."""

    def read(name):
        return weights.get_tensor(f"model.{name}.weight").astype(np.float32)

    yield "token_embd", read("embed_tokens")
    yield "output_norm", read("norm")
    for number in range(config["num_hidden_layers"]):
        layer, block = f"layers.{number}", f"blk.{number}"
        queries, keys = read(f"{layer}.self_attn.q_proj"), read(f"{layer}.self_attn.k_proj")
        gate, up = np.split(read(f"{layer}.shared_mlp.input_linear"), 2)
        yield f"{block}.attn_norm", read(f"{layer}.input_layernorm")
        yield f"{block}.attn_q", interleave(queries, config["num_attention_heads"])
        yield f"{block}.attn_k", interleave(keys, config["num_key_value_heads"])
        yield f"{block}.attn_v", read(f"{layer}.self_attn.v_proj")
        yield f"{block}.attn_output", read(f"{layer}.self_attn.o_proj")
        yield f"{block}.ffn_norm", read(f"{layer}.post_attention_layernorm")
        yield f"{block}.ffn_gate", gate
        yield f"{block}.ffn_up", up
        yield f"{block}.ffn_down", read(f"{layer}.shared_mlp.output_linear")


def interleave(matrix, heads):
    """The checkpoint's rotary embedding pairs a head's two halves; GGUF's pairs adjacent rows."""
    halves = matrix.reshape(heads, 2, -1, matrix.shape[1])
    return halves.swapaxes(1, 2).reshape(matrix.shape)
