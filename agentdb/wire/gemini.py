"""Google's own format for Gemini. Programs speak it; our own calls use Chat Completions."""

from collections.abc import Iterator, Sequence
from typing import Any

from agentdb.base.records import Json, Usage
from agentdb.wire.messages import make_call
from agentdb.wire.replies import ParsedReply, count, ending_of
from agentdb.wire.streams import Piece, Stream, append, without

_ENDING = ("finishReason", "finishMessage")


class GeminiStream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._candidates: dict[int, Json] = {}

    def _take(self, event: Json) -> None:
        self._reply |= without(event, "candidates")
        for new in event.get("candidates") or ():
            index, content = count(new, "index"), new.get("content") or {}
            candidate = self._candidates.setdefault(index, {"content": {"parts": []}})
            candidate |= without(new, "content")
            candidate["content"] |= without(content, "parts")
            for part in _parts_of(new):
                _add_part(candidate["content"]["parts"], part)
                if index == 0:
                    self._note("reasoning" if part.get("thought") else "text", part.get("text"))
        reasons = [candidate.get("finishReason") for candidate in self._candidates.values()]
        self._is_complete = all(reasons) if reasons else bool(_block_reason(event))

    def _assembled(self) -> Json:
        candidates = [candidate for _, candidate in sorted(self._candidates.items())]
        return self._reply | ({"candidates": candidates} if candidates else {})

    @classmethod
    def _read(cls, body: Json, reply: ParsedReply) -> None:
        """Of several candidates, it reads the first."""
        usage = body.get("usageMetadata")
        if prompt := count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"):
            thoughts = count(usage, "thoughtsTokenCount")
            reply.usage = Usage(
                prompt,
                count(usage, "candidatesTokenCount") + thoughts,
                cached_tokens=count(usage, "cachedContentTokenCount"),
                reasoning_tokens=thoughts,
            )
            reply.take_bill(body, body["usageMetadata"])
        candidate = (body.get("candidates") or [{}])[0]
        if candidate.get("groundingMetadata"):  # billed beyond a free allowance
            reply.bill.add("groundingMetadata")
        parts = _parts_of(candidate)
        reply.text = "".join(part.get("text") or "" for part in parts if not part.get("thought"))
        calls = filter(None, (part.get("functionCall") for part in parts))
        reply.calls = [make_call(c.get("id"), c.get("name"), c.get("args")) for c in calls]
        reply.ending = ending_of(candidate.get("finishReason"))
        if reason := _block_reason(body):
            reply.refusal = f"The prompt was blocked ({reason})."

    @classmethod
    def error_body(cls, message: str) -> Json:
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}

    @classmethod
    def pieces_in(cls, events: Sequence[Json]) -> Iterator[Piece]:
        begun: dict[int, list[Json]] = {}  # by candidate: its parts so far
        for number, event in enumerate(events):
            for candidate in event.get("candidates") or ():
                parts = begun.setdefault(index := count(candidate, "index"), [])
                for part in _parts_of(candidate):
                    _add_part(parts, part)
                    if part.get("text"):
                        yield Piece(number, (index, len(parts)), part, "text")

    @classmethod
    def events(cls, reply: Json, pieces: Sequence[int]) -> Iterator[Json]:
        if candidates := reply.get("candidates"):
            yield reply | {"candidates": [without(each, *_ENDING) for each in candidates]}

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        ends = [
            {name: candidate[name] for name in ("index", *_ENDING) if name in candidate}
            | {"content": {"role": "model", "parts": [{"text": ""}]}}
            for candidate in reply.get("candidates") or ()
        ]
        yield reply | ({"candidates": ends} if ends else {})


def with_replies_joined(contents: list[Any]) -> list[Any]:
    """Google's SDK sends a streamed reply back in the pieces in which it came."""
    joined: list[Any] = []
    for content in contents:
        if not _is_the_models(content):
            joined.append(content)
            continue
        if not (joined and _is_the_models(joined[-1])):
            joined.append(content | {"parts": []})
        for part in content["parts"]:
            _add_part(joined[-1]["parts"], part)
    return joined


def _is_the_models(content: Any) -> bool:
    if not (isinstance(content, dict) and content.get("role") == "model"):
        return False
    parts = content.get("parts")
    return isinstance(parts, list) and all(isinstance(part, dict) for part in parts)


def _add_part(parts: list[Json], part: Json) -> None:
    """A text goes on until a second signature, or a part of another kind."""
    if part == {"text": ""}:
        return
    last = parts[-1] if parts else {}
    are_texts = isinstance(last.get("text"), str) and isinstance(part.get("text"), str)
    if are_texts and last.get("thought") == part.get("thought") and not _signed(last, part):
        append(last, "text", part["text"])
        last |= without(part, "text")
    else:
        parts.append(dict(part))


def _signed(*parts: Json) -> bool:
    return all("thoughtSignature" in part for part in parts)


def _parts_of(candidate: Json) -> list[Json]:
    return (candidate.get("content") or {}).get("parts") or []


def _block_reason(body: Json) -> Any:
    return (body.get("promptFeedback") or {}).get("blockReason")
