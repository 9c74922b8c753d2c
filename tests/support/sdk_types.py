"""Check a request against the types of the vendor's own SDK. Unknown fields are refused."""

from collections.abc import Iterator
from functools import cache

import pydantic

# Anthropic's SDK has dropped these, but the API version that we send still takes them.
_OLDER_ANTHROPIC = ("temperature", "top_p")


def validate(request, body=None):
    body = body or request.body
    if request.path.endswith("/api/chat"):
        return _validate_ollama(body)
    format = request.path.rpartition("/")[2]
    if format == "messages":
        body = {name: value for name, value in body.items() if name not in _OLDER_ANTHROPIC}
    return _exhaust(_adapter(format).validate_python([body]))


@cache
def _adapter(format):
    if format == "messages":
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params
    elif format == "responses":
        from openai.types.responses.response_create_params import (
            ResponseCreateParamsStreaming as Params,
        )
    else:
        from openai.types.chat.completion_create_params import (
            CompletionCreateParamsStreaming as Params,
        )
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(list[Params], config=config)


def _exhaust(value):
    """pydantic checks the items of an `Iterable` only as they are read."""
    if isinstance(value, dict | list | Iterator):
        for item in value.values() if isinstance(value, dict) else value:
            _exhaust(item)


def _validate_ollama(body):
    from ollama._types import ChatRequest, Message, Options

    # The server has these two, and its Python SDK does not.
    assert body.keys() - {"truncate", "shift"} <= ChatRequest.model_fields.keys()
    assert body["options"].keys() <= Options.model_fields.keys()
    ChatRequest.model_validate(body)
    Options.model_validate(body["options"])
    for message in body["messages"]:
        assert message.keys() - {"tool_call_id"} <= Message.model_fields.keys()
        images = [{"value": image} for image in message.get("images", ())]
        Message.model_validate(message | {"images": images}).model_dump()
