"""A reply of any other API of a vendor. Only its usage is read, in whichever format that is."""

from collections.abc import Iterator, Sequence

from agentdb.base.records import Json
from agentdb.wire.anthropic import AnthropicStream
from agentdb.wire.chat import ChatStream
from agentdb.wire.gemini import GeminiStream
from agentdb.wire.ollama import OllamaStream
from agentdb.wire.replies import ParsedReply, count
from agentdb.wire.responses import ResponsesStream
from agentdb.wire.streams import Piece, Stream, given

_OF_THE_WHOLE = (
    "id",
    "model",
    "service_tier",
    "usage",
    "usageMetadata",
    "prompt_eval_count",
    "eval_count",
)


class OtherStream(Stream):
    last_frame = ChatStream.last_frame
    marks_its_end = False

    def _take(self, event: Json) -> None:
        self._reply |= given({name: event.get(name) for name in _OF_THE_WHOLE})
        self._is_complete |= event.get("done") is True

    @classmethod
    def _read(cls, body: Json, reply: ParsedReply) -> None:
        form: type[Stream] = GeminiStream if "usageMetadata" in body else OllamaStream
        if count(body, "usage", "prompt_tokens"):
            form = ChatStream
        elif isinstance(usage := body.get("usage"), dict):
            form = AnthropicStream if "cache_read_input_tokens" in usage else ResponsesStream
        read = form.read_whole({name: body[name] for name in _OF_THE_WHOLE if name in body})
        reply.usage = read.usage if read.usage and read.usage.total else None
        reply.cost_usd, reply.bill = read.cost_usd, read.bill

    @classmethod
    def pieces_in(cls, events: Sequence[Json]) -> Iterator[Piece]:
        """Where vendors are known to put them: as in completions, transcripts and `generate`."""
        for number, event in enumerate(events):
            place = (event.get("type"), event.get("index"), event.get("item_id"))
            yield from Piece.each(number, place, event, "delta", "response", "thinking")
            yield from Piece.each(number, place, event.get("delta"), "text")
            for choice in event.get("choices") or ():
                yield from Piece.each(number, count(choice, "index"), choice, "text")

    @classmethod
    def events(cls, reply: Json, pieces: Sequence[int]) -> Iterator[Json]:
        return iter(())

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        yield reply
