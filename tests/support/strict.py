"""Refuse the requests that a vendor would: by its SDK's types, and by its documented rules."""

import json
import re

from support import sdk_types

_TYPED_UP_TO = 30_000  # characters; the SDKs' types are slow, and a long run repeats itself
_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
# Fields that a vendor adds to Chat Completions. Others refuse them.
_OWN_FIELDS = {
    "groq": (),
    "openai": (),
    "azure": (),
    "xai": ("reasoning_content",),
    "mistral": ("random_seed",),
    "gemini": ("extra_content",),
    "deepseek": ("reasoning_content",),
    "openrouter": ("reasoning_content", "reasoning_details", "cache_control"),
}
_PDF_PARTS = {"gemini": "image_url", "mistral": "document_url"}
_ZEN = {"minimax": "completions", "muse": "responses", "gpt": "responses", "claude": "messages"}
_ANY_VENDORS = {field for fields in _OWN_FIELDS.values() for field in fields}


def check(request, vendor, thoughts):
    """`thoughts` are those that this server has sent. Raises AssertionError or a ValueError."""
    body = request.body
    format = request.path.rpartition("/")[2]
    rules = {"completions": _chat, "messages": _anthropic, "responses": _responses, "chat": _ollama}
    if vendor == "opencode":
        wanted = next((f for start, f in _ZEN.items() if body["model"].startswith(start)), format)
        assert format == wanted, "that model is not served in this format"
    turns, sent_back = rules[format](body, vendor)
    _check_pairs(turns)
    assert set(sent_back) <= {"", *thoughts}, "it got another model's reasoning"
    names = [tool.get("function", tool)["name"] for tool in body.get("tools", ())]
    assert len(set(names)) == len(names) and all(map(_NAME.fullmatch, names)), "bad tool names"
    for tool in (tool.get("function", tool) for tool in body.get("tools", ())):
        _check_schema(tool.get("parameters") or tool["input_schema"])
    assert names or not body.get("tool_choice"), "tool_choice without tools"
    if len(request.text) < _TYPED_UP_TO:
        own = _OWN_FIELDS.get(vendor, _ANY_VENDORS) if format == "completions" else ()
        if format == "completions" and any(thoughts):  # a server takes back what it sends
            own = (*own, "reasoning_content")
        sdk_types.validate(request, _without(body, own, vendor == "mistral"))


def _without(value, fields, takes_documents):
    if isinstance(value, list):
        return [_without(item, fields, takes_documents) for item in value]
    if not (isinstance(value, dict) and fields):
        return value
    if takes_documents and value.get("type") == "document_url":  # OpenAI's types lack it
        return {"type": "text", "text": value["document_url"]}
    return {k: _without(v, fields, takes_documents) for k, v in value.items() if k not in fields}


def _objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(inner)


def _check_schema(schema, is_root=True):
    if is_root:
        assert schema.get("type") == "object", "a tool's parameters must be an object"
        assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}, (
            "a choice at the root"
        )
    assert schema.get("type") != "object" or "properties" in schema, "an object lacks properties"
    assert schema.get("type") != "array" or "items" in schema, "an array lacks items"
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for part in (*inner, *schema.get("anyOf", ()), schema.get("items")):
        if isinstance(part, dict):
            _check_schema(part, is_root=False)


def _check_pairs(turns):
    """A turn is a role, and the ids of the calls that it makes or answers."""
    waiting, used = [], set()
    for role, ids in turns:
        if role == "tool":
            assert set(ids) <= set(waiting), "a result without its call"
            waiting = [id for id in waiting if id not in ids]
            continue
        assert not waiting or role == "call", "a call without its result"
        assert all(ids) and used.isdisjoint(ids) and len(set(ids)) == len(ids), "ids repeat"
        waiting += ids
        used.update(ids)
    assert not waiting and turns[-1][0] in ("user", "tool"), "it is not the model's turn"


def _turns_of(messages):
    return [
        (m["role"], [m["tool_call_id"]] if m["role"] == "tool" else _ids(m.get("tool_calls", ())))
        for m in messages
    ]


def _ids(calls):
    return [call["id"] for call in calls]


def _chat(body, vendor):
    messages, thoughts = body["messages"], []
    for before, message in zip([{}, *messages], messages, strict=False):
        calls = message.get("tool_calls", ())
        assert message["content"] or calls, "an empty message"
        assert all(isinstance(json.loads(c["function"]["arguments"]), dict) for c in calls)
        thoughts.append(message.get("reasoning_content", ""))
        for part in message["content"] if isinstance(message["content"], list) else ():
            if part["type"] != "text" and "data:application/pdf" in json.dumps(part):
                wanted = _PDF_PARTS.get(vendor, "file")
                assert part["type"] == wanted, f"Invalid content part type: {part['type']}"
        if vendor == "deepseek" and calls:
            assert "reasoning_content" in message, "reasoning_content must be passed back"
        if vendor == "gemini" and calls:
            assert "extra_content" in calls[0], "Function call is missing a thought_signature"
        if vendor == "mistral":
            assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in _ids(calls)), (
                "with a length of 9"
            )
            assert (before.get("role"), message["role"]) != ("tool", "user"), "user after tool"
    assert vendor != "mistral" or not body.keys() & {"stream_options", "seed"}, "extra inputs"
    return _turns_of(messages), thoughts


def _ollama(body, _):
    return _turns_of(body["messages"]), [m.get("thinking", "") for m in body["messages"]]


def _anthropic(body, _):
    turns, thoughts = [], []
    assert body["messages"][0]["role"] == "user", "the first message must be the user's"
    assert json.dumps(body).count('"cache_control"') <= 4, "too many cache marks"
    objects = [part for part in _objects_in(body.get("output_config")) if "properties" in part]
    fields = [field for part in objects for field in part["properties"].values()]
    unions = sum("anyOf" in field or isinstance(field.get("type"), list) for field in fields)
    assert unions <= 16, "Schemas contains too many parameters with union types"
    optional = len(fields) - sum(len(part.get("required", ())) for part in objects)
    assert optional <= 24, "Schemas contains too many optional parameters"
    for message in body["messages"]:
        kinds = [block["type"] for block in message["content"]]
        assert kinds, "an empty message"
        results = [block["tool_use_id"] for block in message["content"] if "tool_use_id" in block]
        assert kinds[: len(results)] == ["tool_result"] * len(results), "results must come first"
        assert "thinking" not in kinds[1:] or kinds[0] == "thinking", "thinking must come first"
        for block in message["content"]:
            assert block["type"] != "text" or block["text"].strip(), "an empty text"
            thoughts.append(block.get("thinking", ""))
        calls = _ids(block for block in message["content"] if block["type"] == "tool_use")
        assert all(re.fullmatch(r"[\w-]+", id, re.ASCII) for id in calls), "a bad id"
        turns += [("tool", results)] * bool(results)
        turns += [(message["role"], calls)] * (len(kinds) > len(results))
    return turns, thoughts


def _responses(body, _):
    turns, items = [], body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type", "message")
        if kind == "reasoning":
            assert following.get("type") in ("function_call", "message", "reasoning"), (
                "lone reasoning"
            )
        elif kind == "message":
            turns.append((item["role"], []))
        else:
            turns.append(("call" if kind == "function_call" else "tool", [item["call_id"]]))
    return turns, [item.get("encrypted_content") or "" for item in items]
