"""OpenAI's Chat Completions format, with the variants that other servers speak."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from agentdb.base.records import PDF, Attached, Json, Message, ToolCall, Usage
from agentdb.host.model_settings import CHOICES
from agentdb.providers.exchange import Request
from agentdb.providers.faults import classify
from agentdb.providers.wire.base import (
    Wire,
    arguments_text,
    count,
    function_tool,
    make_call,
    system_message,
)
from agentdb.providers.wire.schemas import openai_format

_OLLAMA_SMALLEST_WINDOW = 4096
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_NO_SIGNATURE = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}


@dataclass
class _PartialCall:
    id: str
    index: Any
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    whole: Json | None = None  # some servers send the arguments as an object
    extra: Any = None  # Gemini's thought signature

    def build(self) -> ToolCall:
        return make_call(self.id, self.name, self.whole or "".join(self.fragments))


class ChatCompletions(Wire):
    path = "/chat/completions"
    valid_id = re.compile(r"\S{1,40}")
    settings: Mapping[str, str] = {
        name: name
        for name in ("temperature", "top_p", "seed", "stop", "reasoning_effort", "tool_choice")
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._partial: list[_PartialCall] = []
        self._echo: Json = {}  # reasoning fields that this model wants to see again
        self._needs = self.route.needs
        if "mistral" in self._needs:
            self.valid_id = _MISTRAL_ID
            self.settings = {**self.settings, "seed": "random_seed"}

    def _body(self, request: Request, max_output: int) -> Json:
        messages = request.messages
        if request.attachments:
            messages = _with_attachments_after_results(messages)
        sent = [*system_message(request), *self._encoded(messages)]
        if "cache_marks" in self._needs:  # one for the tools and the prompt, one for the history
            sent[0], sent[-1] = _with_cache_mark(sent[0]), _with_cache_mark(sent[-1])
        body = {
            "model": self.route.model,
            "messages": sent,
            "stream": True,
            "stream_options": {"include_usage": True},
            self.route.vendor.cap_field: max_output,
        }
        if "mistral" in self._needs:
            body["messages"] = _with_replies_to_results(sent)
            del body["stream_options"]  # it reports usage unasked
        if request.tools:
            body["tools"] = [function_tool(tool) for tool in request.tools]
        if request.output_schema and (format := openai_format(request.output_schema)):
            body["response_format"] = {"type": "json_schema", "json_schema": format}
        return body

    def _new_id(self, number: int) -> str:
        return f"id{number:07}" if "mistral" in self._needs else super()._new_id(number)

    def _setting(self, name: str, value: Any) -> Any:
        if name == "tool_choice" and value not in CHOICES:
            return {"type": "function", "function": {"name": value}}
        return value

    def _encode(self, message: Message, reasoning: list[Json]) -> list[Json]:
        if message.role == "tool":
            return [{"role": "tool", "tool_call_id": message.call_id, "content": message.text}]
        if message.attachments:
            text = [{"type": "text", "text": message.text}] if message.text else []
            return [{"role": "user", "content": [*text, *map(self._part, message.attachments)]}]
        # Calls that another model made have no reasoning that this one could have back.
        wants_some = "reasoning_content" in self._needs and message.role == "assistant"
        filler = {"reasoning_content": ""} if wants_some else {}
        if not message.tool_calls:
            return [{"role": message.role, "content": message.text, **filler}]
        echo, *extras = reasoning or [{}] * (len(message.tool_calls) + 1)
        echo = filler | echo
        if "thought_signature" in self._needs and not extras[0]:
            extras[0] = _NO_SIGNATURE
        functions = ({"name": c.name, "arguments": arguments_text(c)} for c in message.tool_calls)
        calls = [
            {"id": call.id, "type": "function", "function": function} | extra
            for call, function, extra in zip(message.tool_calls, functions, extras, strict=True)
        ]
        return [{"role": "assistant", "content": message.text or None, "tool_calls": calls, **echo}]

    def _part(self, item: Attached) -> Json:
        if item.media_type == PDF:
            file = {"filename": item.name or "document.pdf", "file_data": self._data_url(item)}
            return {"type": "file", "file": file}
        return {"type": "image_url", "image_url": {"url": self._data_url(item)}}

    def _read(self, event: Json) -> str:
        groq = event.get("x_groq") or {}
        if usage := event.get("usage") or groq.get("usage"):
            self._take_usage(usage)
        if groq.get("error"):
            raise classify(groq)
        if event.get("system_fingerprint") == "fp_ollama":
            self.is_ollama, self.silent_window = True, _OLLAMA_SMALLEST_WINDOW
        if not event.get("choices"):
            return ""
        choice = event["choices"][0]
        if choice.get("error"):
            raise classify(choice)
        delta = choice.get("delta") or choice.get("message") or {}
        for call in delta.get("tool_calls") or ():
            self._take_call(call)
        self._take_reasoning(delta)
        if delta.get("refusal"):
            self._refusal = (self._refusal or "") + delta["refusal"]
        self._take_finish(
            choice.get("finish_reason") or ("stop" if "message" in choice else None), event
        )
        content = delta.get("content") or ""
        return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)

    def _take_finish(self, reason: str | None, event: Json) -> None:
        if reason and not event.get("error"):
            self._take_ending(reason.partition(":")[0])  # Gemini adds a detail
        self.finished |= bool(reason)

    def _take_usage(self, usage: Json) -> None:
        prompt = count(usage, "prompt_tokens")
        # Gemini bills for its reasoning, but counts it only in the total.
        output = max(count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt)
        self.usage_is_final = True
        self.usage = Usage(
            prompt,
            output,
            cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens")
            or count(usage, "num_cached_tokens")  # Mistral
            or count(usage, "prompt_cache_hit_tokens"),  # DeepSeek
            cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens"),
            reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens"),
        )
        if usage.get("cost") is not None:
            # With the user's own key for the upstream, OpenRouter's cost is only its fee.
            upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
            if not usage.get("is_byok"):
                self._take_cost(usage["cost"])
            elif upstream is not None:
                self._take_cost(float(usage["cost"]) + float(upstream))

    def _take_call(self, delta: Json) -> None:
        function = delta.get("function") or {}
        call = self._continued_call(delta, function)
        if call is None:
            call = _PartialCall(delta.get("id") or "", delta.get("index"))
            self._partial.append(call)
        call.name = call.name or function.get("name") or ""
        call.extra = call.extra or delta.get("extra_content")
        if isinstance(arguments := function.get("arguments"), dict):
            call.whole = arguments
        elif arguments:
            call.fragments.append(arguments)
            self.generated.append(arguments)

    def _continued_call(self, delta: Json, function: Json) -> _PartialCall | None:
        """Trust the id before the index: servers omit and reuse both."""
        id, index, name = delta.get("id"), delta.get("index"), function.get("name")
        calls = [c for c in self._partial if c.id == id] if id else self._partial
        same_index = [c for c in calls if c.index == index]
        calls = same_index or (calls if index is None or not name else [])
        if not calls:
            return None
        call = calls[-1]
        if name and call.name:  # a repeat of its name, or a second call?
            complete = (call.fragments or call.whole) and isinstance(call.build().arguments, dict)
            if name != call.name or (complete and (function.get("arguments") or not id)):
                return None
        return call

    def _take_reasoning(self, delta: Json) -> None:
        if thought := delta.get("reasoning_content"):
            self._echo["reasoning_content"] = self._echo.get("reasoning_content", "") + thought
        if isinstance(thought := thought or delta.get("reasoning"), str):
            self._think(thought)
        if extra := delta.get("extra_content"):
            self._echo["extra_content"] = extra
        for detail in delta.get("reasoning_details") or ():
            details = self._echo.setdefault("reasoning_details", [])
            last = details[-1] if details else {}
            same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
            if not same or "data" in detail:
                details.append(dict(detail))
                continue
            for key, value in detail.items():  # a streamed block arrives in pieces
                if value:
                    last[key] = (
                        (last.get(key) or "") + value if key in ("text", "summary") else value
                    )

    def _calls(self) -> list[ToolCall]:
        return [call.build() for call in self._partial]

    def _reasoning(self) -> list[Json]:
        """The message's fields to send back, then each call's."""
        extras = [{"extra_content": call.extra} if call.extra else {} for call in self._partial]
        return [self._echo, *extras] if self._echo or any(extras) else []


def _with_cache_mark(message: Json) -> Json:
    content = message["content"]
    *parts, last = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return message | {"content": [*parts, last | {"cache_control": {"type": "ephemeral"}}]}


def _with_replies_to_results(messages: list[Json]) -> list[Json]:
    """Mistral refuses a user's message that follows a tool's."""
    ordered: list[Json] = []
    for message in messages:
        if message["role"] == "user" and ordered and ordered[-1]["role"] == "tool":
            ordered.append({"role": "assistant", "content": "Noted."})
        ordered.append(message)
    return ordered


def _with_attachments_after_results(messages: list[Message]) -> list[Message]:
    """A result can hold only text, so its attachments follow that reply's results as the user's."""
    moved: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        moved += (some := list(group))
        moved += [
            Message("user", f"Attached to the result of {m.tool}:", attachments=m.attachments)
            for m in some
            if is_result and m.attachments
        ]
    return moved
