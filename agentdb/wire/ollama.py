"""Ollama's own `/api/chat`, the only one of its formats that can set the context window."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentdb.base.records import Json, Message, Usage
from agentdb.wire.messages import call_in, text_in
from agentdb.wire.replies import ParsedReply, count, ending_of
from agentdb.wire.requests import Builder, Request, arguments_object, function_tool, system_message
from agentdb.wire.streams import JSON_LINES, Piece, Stream, append, given, in_pieces, without

_NOTHING_SAID = {"role": "assistant", "content": ""}


class OllamaBuilder(Builder):
    path = "/api/chat"
    takes_pdfs = False
    settings: Mapping[str, str] = {
        **{name: f"options.{name}" for name in ("temperature", "top_p", "seed", "stop")},
        "reasoning_effort": "think",
    }

    def _body(self, request: Request, max_output: int) -> Json:
        window = {"num_ctx": self.recipient.context_window} if self.recipient.context_window else {}
        body = {
            "model": self.recipient.model,
            "messages": [*system_message(request), *self._encoded(request.messages)],
            "stream": True,
            "options": {"num_predict": max_output, **window},
            "truncate": False,  # else it drops old messages without a word
            "shift": False,
        }
        if request.tools:
            body["tools"] = [function_tool(tool) for tool in request.tools]
        if request.output_schema:
            body["format"] = request.output_schema
        return body

    def _setting(self, name: str, value: Any) -> Any:
        return False if (name, value) == ("reasoning_effort", "none") else value

    def _encode(self, message: Message, reasoning: list[Json]) -> list[Json]:
        encoded: Json = {"role": message.role, "content": message.text}
        if message.role == "tool":
            encoded |= {"tool_name": message.tool, "tool_call_id": message.call_id}
        if message.attachments:
            encoded["images"] = list(map(self._base64, message.attachments))
        if message.tool_calls:
            encoded["tool_calls"] = [
                {"id": c.id, "function": {"name": c.name, "arguments": arguments_object(c)}}
                for c in message.tool_calls
            ]
        return [encoded | (reasoning[0] if reasoning else {})]


class OllamaStream(Stream):
    media_type = JSON_LINES

    @property
    def is_from_ollama(self) -> bool:
        return "created_at" in self._reply

    def _take(self, event: Json) -> None:
        self._reply |= without(event, "message")
        message = self._reply.setdefault("message", dict(_NOTHING_SAID))
        delta = given(event.get("message"))
        for name, piece in without(delta, "role").items():
            if isinstance(piece, str):
                append(message, name, piece)
            else:
                message[name] = message[name] + piece if name in message else piece
        self._note("reasoning", delta.get("thinking"))
        self._note("text", delta.get("content"))
        self._is_complete |= bool(event.get("done"))

    @classmethod
    def _read(cls, body: Json, reply: ParsedReply) -> None:
        usage = Usage(count(body, "prompt_eval_count"), count(body, "eval_count"))
        reply.usage = usage if usage.total else None
        message = body.get("message") or {}
        reply.text, reply.ending = (
            text_in(message.get("content")),
            ending_of(body.get("done_reason")),
        )
        reply.calls = list(map(call_in, message.get("tool_calls") or ()))
        reply.reasoning = [{"thinking": message["thinking"]}] if message.get("thinking") else []

    @classmethod
    def error_body(cls, message: str) -> Json:
        return {"error": message}

    @classmethod
    def pieces_in(cls, events: Sequence[Json]) -> Iterator[Piece]:
        for number, event in enumerate(events):
            yield from Piece.each(number, None, event.get("message"), "content", "thinking")

    @classmethod
    def events(cls, reply: Json, pieces: Sequence[int]) -> Iterator[Json]:
        message = reply.get("message") or {}
        deltas = [{"thinking": message["thinking"]}] if message.get("thinking") else []
        deltas += ({"content": piece} for piece in in_pieces(message.get("content") or "", pieces))
        deltas += filter(None, [without(message, "role", "content", "thinking")])
        always = {name: reply[name] for name in ("model", "created_at") if name in reply}
        return (always | {"message": _NOTHING_SAID | delta, "done": False} for delta in deltas)

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        yield reply | {"message": _NOTHING_SAID}
