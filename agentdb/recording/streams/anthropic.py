"""Streams of Anthropic's Messages."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from agentdb.base.records import Json
from agentdb.recording.bodies import decoded
from agentdb.recording.streams.base import Stream, given, in_pieces, without

_ENDING = ("stop_reason", "stop_sequence")


class AnthropicStream(Stream):
    names_events = True

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}

    def _take(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self._reply = event["message"]
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                self._extend(self._blocks[event["index"]], event["delta"])
            case "message_delta":
                self._reply |= event["delta"] | without(event, "type", "delta", "usage")
                self._reply["usage"] = given(self._reply.get("usage")) | given(event.get("usage"))
                self.has_ended = bool(self._reply.get("stop_reason"))
            case "message_stop":
                self.has_ended = True

    def _extend(self, block: Json, delta: Json) -> None:
        for name, piece in given(without(delta, "type")).items():
            if name == "citation":
                block["citations"] = [*(block.get("citations") or ()), piece]
            else:
                block[name] = (block.get(name) or "") + piece if isinstance(piece, str) else piece
        if delta.get("text"):
            self.pieces.append(len(delta["text"]))

    def _assembled(self) -> Json:
        for block in self._blocks.values():
            if "partial_json" in block:
                with suppress(ValueError):  # an input that was cut stays text
                    block["input"] = decoded(block["partial_json"].encode() or b"{}")
                    del block["partial_json"]
        return {"type": "message", **self._reply, "content": list(self._blocks.values())}

    @classmethod
    def events(cls, reply: Json, request: Json, pieces: Sequence[int]) -> Iterator[Json]:
        yield {"type": "message_start", "message": reply | dict.fromkeys(_ENDING) | {"content": []}}
        for index, block in enumerate(reply.get("content") or ()):
            empty, deltas = _taken_apart(block, pieces)
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        delta = {name: reply.get(name) for name in _ENDING}
        yield {"type": "message_delta", "delta": delta, "usage": reply.get("usage") or {}}
        yield {"type": "message_stop"}


def _taken_apart(block: Json, pieces: Sequence[int]) -> tuple[Json, list[Json]]:
    """How the block starts, and its deltas."""
    if block.get("type") == "text":
        deltas = [{"type": "citations_delta", "citation": c} for c in block.get("citations") or ()]
        deltas += ({"type": "text_delta", "text": t} for t in in_pieces(block["text"], pieces))
        return without(block, "citations") | {"text": ""}, deltas
    if block.get("type") == "thinking":
        names = [name for name in ("thinking", "signature") if block.get(name)]
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
        return block | dict.fromkeys(names, ""), deltas
    if "input" in block:
        text = block.get("partial_json") or msgspec.json.encode(block["input"]).decode()
        deltas = [{"type": "input_json_delta", "partial_json": text}]
        return without(block, "partial_json") | {"input": {}}, deltas
    return block, []
