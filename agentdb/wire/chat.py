"""OpenAI's Chat Completions format, with the variants that other servers speak."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

from agentdb.base.records import PDF, Attached, Json, Message, Usage
from agentdb.host.settings import CHOICES
from agentdb.wire.messages import call_in, text_in
from agentdb.wire.replies import WHOLE, ParsedReply, count, ending_of
from agentdb.wire.requests import Builder, Request, arguments_text, function_tool, system_message
from agentdb.wire.schemas import openai_format
from agentdb.wire.streams import Piece, Stream, append, given, in_pieces, without

_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_NO_SIGNATURE = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}
_SENT_WHOLE = ("id", "role", "type", "name", "format", "channel")  # some servers repeat them
_SIGNED = ("signature", "extra_content")  # a later one replaces an earlier one
_IN_PIECES = ("text", "thinking", "summary", "arguments", "input", "transcript")  # below a delta
_SENT_BACK = ("reasoning_content", "reasoning_details", "extra_content")


class ChatBuilder(Builder):
    path = "/chat/completions"
    valid_id = re.compile(r"\S{1,40}")
    settings: Mapping[str, str] = {
        name: name
        for name in ("temperature", "top_p", "seed", "stop", "reasoning_effort", "tool_choice")
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._needs = self.recipient.needs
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
            "model": self.recipient.model,
            "messages": sent,
            "stream": True,
            "stream_options": {"include_usage": True},
            self.recipient.cap_field: max_output,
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
        url = self._data_url(item)
        kind = self.recipient.pdf_part if item.media_type == PDF else "image_url"
        contents = {
            "file": {"filename": item.name or "document.pdf", "file_data": url},
            "image_url": {"url": url},
            "document_url": url,
        }
        return {"type": kind, kind: contents[kind]}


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


class ChatStream(Stream):
    last_frame = b"data: [DONE]\n\n"

    def __init__(self) -> None:
        super().__init__()
        self._choices: dict[int, Json] = {}

    @property
    def is_from_ollama(self) -> bool:
        return self._reply.get("system_fingerprint") == "fp_ollama"

    def _take(self, event: Json) -> None:
        for name, value in event.items():
            if name not in ("choices", "obfuscation") and value is not None:
                self._reply[name] = value or self._reply.get(name, value)
        for part in event.get("choices") or ():
            self._take_choice(part)
        reasons = [choice["finish_reason"] for choice in self._choices.values()]
        self._is_complete = bool(reasons) and all(reasons)

    def _take_choice(self, part: Json) -> None:
        index = count(part, "index")
        if (choice := self._choices.get(index)) is None:
            empty = {"role": "assistant", "content": None}
            choice = self._choices[index] = {
                "index": index,
                "message": empty,
                "finish_reason": None,
            }
        delta, reason = part.get("delta") or {}, part.get("finish_reason")
        if not delta and isinstance(part.get("message"), dict):  # in place of a stream, or after it
            delta, reason = part["message"], reason or "stop"
            text, so_far = text_in(delta.get("content")), text_in(choice["message"]["content"])
            if text.startswith(so_far):
                choice["message"] |= delta
                delta = delta | {"content": text.removeprefix(so_far)}
            else:
                _merge(choice["message"], delta)
        else:
            _merge(choice["message"], delta)
        if reason and ending_of(choice["finish_reason"]) in WHOLE:  # a bad ending stands
            choice["finish_reason"] = reason
        if part.get("logprobs") is not None:
            _merge(choice, {"logprobs": part["logprobs"]})
        choice |= given(without(part, "index", "delta", "message", "logprobs", "finish_reason"))
        if index == 0:
            self._note("reasoning", delta.get("reasoning_content") or delta.get("reasoning"))
            self._note("text", text_in(delta.get("content")))
            for call in delta.get("tool_calls") or ():
                self._note("arguments", _function_of(call).get("arguments"))

    def _assembled(self) -> Json:
        choices = []
        for _, choice in sorted(self._choices.items()):
            message = dict(choice["message"])
            if isinstance(calls := message.get("tool_calls"), list):
                message["tool_calls"] = list(map(_as_unstreamed, calls))
            choices.append(choice | {"message": message})
        return self._reply | {"object": "chat.completion", "choices": choices}

    @classmethod
    def _read(cls, body: Json, reply: ParsedReply) -> None:
        """Of several choices, it reads the first."""
        groq = body.get("x_groq") or {}
        if usage := body.get("usage") or groq.get("usage"):
            _read_usage(usage, reply)
            reply.take_bill(body, usage)
        choice = (body.get("choices") or [{}])[0]
        reply.error = reply.error or next((x for x in (groq, choice) if x.get("error")), None)
        message = choice.get("message") or {}
        for sign in ("annotations", "executed_tools"):  # of searches that the usage does not count
            if message.get(sign):
                reply.bill.add(sign)
        calls = message.get("tool_calls") or list(filter(None, [message.get("function_call")]))
        reply.text = text_in(message.get("content"))
        reply.calls = list(map(call_in, calls))
        reply.refusal = str(message.get("refusal") or "") or None
        reply.ending = ending_of(choice.get("finish_reason"))
        # The message's fields to send back, then each call's.
        echoes = [{n: x[n] for n in _SENT_BACK if x.get(n)} for x in (message, *calls)]
        reply.reasoning = echoes if any(echoes) else []

    @classmethod
    def pieces_in(cls, events: Sequence[Json]) -> Iterator[Piece]:
        begun: dict[tuple[int, str], list[Json]] = {}  # each choice's calls and blocks so far
        for number, event in enumerate(events):
            for choice in event.get("choices") or ():
                index, delta = count(choice, "index"), choice.get("delta") or {}
                for name, value in without(delta, *_SENT_WHOLE, *_SIGNED).items():
                    if isinstance(value, list):
                        items = begun.setdefault((index, name), [])
                        for item in value:
                            whole = _merge_item(items, deepcopy(item), name)
                            yield from _pieces_below(number, id(whole), item)
                    elif isinstance(value, dict):
                        yield from _pieces_below(number, (index, name), value)
                    else:
                        yield from Piece.each(number, index, delta, name)

    @classmethod
    def events(cls, reply: Json, pieces: Sequence[int]) -> Iterator[Json]:
        for choice in reply.get("choices") or ():
            message = choice.get("message") or {}
            text, calls = message.get("content"), message.get("tool_calls") or ()
            opening = without(message, "tool_calls")
            deltas = [opening | {"content": ""} if isinstance(text, str) else opening]
            if isinstance(text, str):
                deltas += ({"content": piece} for piece in in_pieces(text, pieces))
            deltas += ({"tool_calls": [{**call, "index": n}]} for n, call in enumerate(calls))
            for delta in deltas:
                part = {"index": choice.get("index", 0), "delta": delta, "finish_reason": None}
                yield _chunk(reply, [part])

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        ends: list[Json] = [
            without(choice, "message") | {"delta": {}} for choice in reply.get("choices") or ()
        ]
        usage = given({"usage": reply.get("usage")})
        if usage and (request.get("stream_options") or {}).get("include_usage"):
            yield from (_chunk(reply, ends), _chunk(reply, []) | usage)
        else:
            yield _chunk(reply, ends) | usage


def _pieces_below(event: int, place: Hashable, value: Any) -> Iterator[Piece]:
    yield from Piece.each(event, place, value, *_IN_PIECES)
    for name, inner in value.items() if isinstance(value, dict) else ():
        for item in inner if isinstance(inner, list) else [inner]:
            yield from _pieces_below(event, (place, name), item)


def _chunk(reply: Json, choices: list[Json]) -> Json:
    return without(reply, "usage") | {"object": "chat.completion.chunk", "choices": choices}


def _read_usage(usage: Json, reply: ParsedReply) -> None:
    prompt = count(usage, "prompt_tokens")
    # Gemini bills for its reasoning, but counts it only in the total.
    output = max(count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt)
    reply.usage = Usage(
        prompt,
        output,
        cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens")
        or count(usage, "num_cached_tokens")  # Mistral
        or count(usage, "prompt_cache_hit_tokens"),  # DeepSeek
        cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens"),
        reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens"),
    )


def _merge(so_far: Json, delta: Json) -> None:
    """Add a delta to what has come: texts and lists grow, and objects merge field by field."""
    for name, value in delta.items():
        kind = type(so_far.get(name))
        if value is None or (not value and so_far.get(name)):
            continue
        if name in _SIGNED:
            so_far[name] = value
        elif name == "content" and {kind, type(value)} == {str, list}:
            so_far[name] = _as_blocks(so_far[name])  # Mistral sends some pieces as blocks
            _merge_items(so_far[name], _as_blocks(value), name)
        elif isinstance(value, str) and kind is str:
            if not (name in _SENT_WHOLE and so_far[name]):
                append(so_far, name, value)
        elif isinstance(value, dict) and kind is dict:
            _merge(so_far[name], value)
        elif isinstance(value, list):
            so_far[name] = so_far[name] if kind is list else []
            _merge_items(so_far[name], value, name)
        else:
            so_far[name] = value


def _merge_items(items: list[Any], new: list[Any], name: str) -> None:
    for item in new:
        _merge_item(items, item, name)


def _merge_item(items: list[Any], item: Any, name: str) -> Any:
    """Returns the item of the list that it has become, or become part of."""
    begun = _call_continued(item, items) if name == "tool_calls" else _continued(item, items)
    if begun is None:
        items.append(item)
        return item
    _merge(begun, item)
    return begun


def _call_continued(delta: Json, calls: list[Json]) -> Json | None:
    """The call that a delta adds to. Trust its id before its index: servers omit and reuse both."""
    function = _function_of(delta)
    id, index, name = delta.get("id"), delta.get("index"), function.get("name")
    calls = [call for call in calls if call.get("id") == id] if id else calls
    same_index = [call for call in calls if call.get("index") == index]
    calls = same_index or (calls if index is None or not name else [])
    if not calls:
        return None
    begun = _function_of(calls[-1])
    if name and begun.get("name"):  # a repeat of its name, or a second call?
        is_complete = begun.get("arguments") and isinstance(call_in(begun).arguments, dict)
        if name != begun["name"] or (is_complete and (function.get("arguments") or not id)):
            return None
    return calls[-1]


def _continued(block: Any, blocks: list[Any]) -> Json | None:
    """The last block, if this is its next piece. Encrypted `data` comes whole."""
    last = blocks[-1] if blocks else None
    if not (isinstance(block, dict) and isinstance(last, dict)) or "data" in block:
        return None
    is_streamed = "index" in block or str(block.get("type")).startswith(("reasoning", "text"))
    is_alike = all(last.get(key) == block.get(key) for key in ("type", "index"))
    is_another = block.get("id") and last.get("id") and block["id"] != last["id"]
    return last if is_streamed and is_alike and not is_another else None


def _function_of(call: Json) -> Json:
    return call.get("function") or call.get("custom") or {}


def _as_unstreamed(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    return without(call, "index") | {"type": call.get("type") or "function"}


def _as_blocks(content: str | list[Any]) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []
