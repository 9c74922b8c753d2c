"""Streams of Ollama's own chat format, which are JSON lines."""

from collections.abc import Iterator, Sequence

import msgspec

from agentdb.base.records import Json
from agentdb.recording.streams.base import Stream, given, in_pieces, without

_NOTHING_SAID = {"role": "assistant", "content": ""}


class OllamaStream(Stream):
    media_type = "application/x-ndjson"

    def _take(self, event: Json) -> None:
        self._reply |= without(event, "message")
        message = self._reply.setdefault("message", dict(_NOTHING_SAID))
        delta = given(event.get("message"))
        for name, piece in without(delta, "role").items():
            message[name] = message[name] + piece if name in message else piece
        if delta.get("content"):
            self.pieces.append(len(delta["content"]))
        self.has_ended = bool(event.get("done"))

    @classmethod
    def frame(cls, event: Json) -> bytes:
        return msgspec.json.encode(event) + b"\n"

    @classmethod
    def events(cls, reply: Json, request: Json, pieces: Sequence[int]) -> Iterator[Json]:
        message = reply.get("message") or {}
        deltas = [{"thinking": message["thinking"]}] if message.get("thinking") else []
        deltas += ({"content": piece} for piece in in_pieces(message.get("content") or "", pieces))
        deltas += filter(None, [without(message, "role", "content", "thinking")])
        always = {name: reply[name] for name in ("model", "created_at") if name in reply}
        return (always | {"message": _NOTHING_SAID | delta, "done": False} for delta in deltas)

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        yield reply | {"message": _NOTHING_SAID}
