"""What the wire formats share."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from agentdb.base.records import (
    Attached,
    Completion,
    Json,
    Message,
    Reasoning,
    Stop,
    ToolCall,
    ToolSpec,
    Usage,
    nested_too_deeply,
)
from agentdb.providers.exchange import Request
from agentdb.providers.faults import Fault, FaultKind, classify
from agentdb.providers.growing import Growing
from agentdb.providers.vendors import Route

# Why a reply ended, in the words of all vendors.
_WHOLE = (
    *("stop", "end", "end_turn", "eos", "eos_token", "stop_sequence", "completed"),
    *("tool_calls", "tool_call", "tool_use", "function_call"),
)
_CUT = (
    "length",
    "model_length",
    "max_tokens",
    "max_output_tokens",
    "model_context_window_exceeded",
)
_FILTERED = (
    *("refusal", "content_filter", "sensitive", "safety", "recitation", "blocklist"),
    *("prohibited_content", "spii"),
)


class Wire(ABC):
    """One exchange: build the request, `feed` it the events of the answer, take the `reply`."""

    path: ClassVar[str]
    valid_id = re.compile(r"[\w-]{1,40}", re.ASCII)
    ties_reasoning_to_history: ClassVar[bool] = False
    takes_pdfs: ClassVar[bool] = True
    settings: Mapping[str, str]  # the field for each that it has, as in "options.seed"

    def __init__(
        self,
        route: Route,
        bytes_of: Callable[[str], bytes] = lambda _: b"",
        sent: Growing[Json] | None = None,
    ) -> None:
        """`sent` is shared by a run's exchanges with one model."""
        self._sent = sent or Growing()
        self.route = route
        self.unreported_thoughts: list[str] = []
        self._bytes_of = bytes_of
        self.accepted = False  # the server took the request, so it may bill for it
        self.finished = False
        self.usage: Usage | None = None
        self.usage_is_final = False
        self.cost_usd: float | None = None
        self.generated: list[str] = []  # all output so far, to estimate a cut stream by
        self.is_ollama = False  # the events are that server's, whichever format it speaks
        self.silent_window: int | None = None  # the server may cut the prompt to this, unasked
        self._text: list[str] = []
        self._stop: Stop = "end"
        self._refusal: str | None = None
        self._odd_ending: str | None = None  # a reason that is not known to mean success
        self._may_be_empty = False

    def headers(self) -> dict[str, str]:
        if self.route.key and self.route.provider == "azure":
            return {"api-key": self.route.key}
        return {"authorization": f"Bearer {self.route.key}"} if self.route.key else {}

    def body(self, request: Request, max_output: int) -> Json:
        self._may_be_empty = request.may_be_empty and request.messages[-1].role == "tool"
        body = self._body(request, max_output)
        for name, value in request.settings.given.items():
            if name in self.settings:
                *sections, field = self.settings[name].split(".")
                inner = reduce(lambda outer, name: outer.setdefault(name, {}), sections, body)
                inner[field] = self._setting(name, value)
        return _merged(body, request.settings.extra_body or {})

    def feed(self, event: Json) -> str:
        """Take one event, or a whole unstreamed body. Returns the new text in it."""
        text = self._read(event)
        if event.get("cost") is not None:  # OpenCode's own figure, in any of its formats
            self._take_cost(event["cost"])
        if event.get("error") or event.get("type") == "error":
            raise classify(event)
        if text:
            self._text.append(text)
            self.generated.append(text)
        return text

    def reply(self) -> Completion:
        if not self.finished:
            raise Fault("outage", "the reply stopped before its end")
        if self._refusal is not None:
            raise Fault("refusal", self._refusal or "the model declined to answer")
        if self._odd_ending:
            kind: FaultKind = "bad_tool_call" if "_call" in self._odd_ending else "outage"
            raise Fault(kind, f'the reply ended with the reason "{self._odd_ending}"')
        calls, blocks = self._calls(), self._reasoning()
        if self._stop == "length":  # the last call may be cut in two; it must not run
            if calls and not calls[-1].arguments:  # cut before its arguments began
                calls.pop()
            calls = [c for c in calls if isinstance(c.arguments, dict)]
            blocks = []
        text = "".join(self._text)
        if not (calls or text.strip() or self._stop == "length" or self._may_be_empty):
            raise Fault("outage", "the reply was empty")
        reasoning = None
        if calls and blocks:  # a model needs its reasoning back only in the midst of tool use
            tokens = (self.usage.reasoning_tokens or self.usage.output_tokens) if self.usage else 0
            tied = self.ties_reasoning_to_history
            reasoning = Reasoning(self.route.author, blocks, tied, tokens or None)
        return Completion(
            Message("assistant", text, _with_distinct_ids(calls), reasoning), self._stop
        )

    @abstractmethod
    def _body(self, request: Request, max_output: int) -> Json:
        """Without the settings."""

    @abstractmethod
    def _encode(self, message: Message, reasoning: list[Json]) -> list[Json]:
        """`reasoning` is what `_reasoning` gave for it, if this same model said it."""

    @abstractmethod
    def _read(self, event: Json) -> str: ...

    @abstractmethod
    def _calls(self) -> list[ToolCall]: ...

    @abstractmethod
    def _reasoning(self) -> list[Json]: ...

    def _setting(self, name: str, value: Any) -> Any:
        """As this format writes it."""
        return value

    def _take_ending(self, reason: str | None) -> None:
        """Only a reason that is known to be good counts as success."""
        reason = str(reason or "stop").lower()
        if reason in _CUT:
            self._stop = "length"
        elif reason in _FILTERED:
            self._refusal = self._refusal or f"the provider stopped the reply ({reason})"
        elif reason not in _WHOLE:
            self._odd_ending = reason

    def _new_id(self, number: int) -> str:
        return f"call_mapped_{number}"

    def _think(self, thought: str) -> None:
        self.generated.append(thought)
        self.unreported_thoughts.append(thought)

    def _base64(self, item: Attached) -> str:
        return base64.b64encode(self._bytes_of(str(item.digest))).decode()

    def _data_url(self, item: Attached) -> str:
        return f"data:{item.media_type};base64,{self._base64(item)}"

    def _take_cost(self, cost: Any) -> None:
        if 0 <= float(cost) < float("inf"):
            self.cost_usd = float(cost)

    def _encoded(self, messages: list[Message]) -> list[Json]:
        return self._sent.converted(messages, self._encoder)

    def _encoder(self) -> Callable[[Message], list[Json]]:
        """It gives each call an id that is new, and that this format accepts."""
        used: set[str] = set()
        renamed: dict[str, str] = {}

        def encode(message: Message) -> list[Json]:
            for call in message.tool_calls:
                keep = call.id not in used and self.valid_id.fullmatch(call.id)
                renamed[call.id] = call.id if keep else self._new_id(len(used))
                used.add(renamed[call.id])
            message = replace(
                message,
                tool_calls=tuple(replace(c, id=renamed[c.id]) for c in message.tool_calls),
                call_id=renamed.get(message.call_id, message.call_id),
            )
            thought = message.reasoning
            is_own = thought is not None and thought.author == self.route.author
            return self._encode(message, thought.blocks if thought and is_own else [])

        return encode


def make_call(id: Any, name: Any, arguments: Any) -> ToolCall:
    """Arguments that are no JSON object stay text, so the model can be told what was wrong."""
    parsed = arguments
    if isinstance(arguments, str) and arguments.strip():
        try:
            parsed = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            parsed = arguments
    elif isinstance(arguments, str):
        parsed = None
    if parsed is None:
        parsed = {}
    if not isinstance(parsed, dict) or nested_too_deeply(parsed):
        parsed = arguments if isinstance(arguments, str) else msgspec.json.encode(parsed).decode()
    return ToolCall(str(id or ""), str(name or "unnamed"), parsed)


def arguments_object(call: ToolCall) -> Json:
    return call.arguments if isinstance(call.arguments, dict) else {}


def arguments_text(call: ToolCall) -> str:
    return msgspec.json.encode(arguments_object(call)).decode()


def system_message(request: Request) -> list[Json]:
    return [{"role": "system", "content": request.system}] if request.system else []


def function_tool(tool: ToolSpec) -> Json:
    return {"type": "function", "function": msgspec.structs.asdict(tool)}


def count(source: Any, *path: str) -> int:
    """A token count at `path`; absent and null are zero."""
    for key in path:
        source = source.get(key) if isinstance(source, dict) else None
    return max(int(source or 0), 0)


def _merged(body: Json, extra: Json) -> Json:
    both = {
        k for k in body.keys() & extra if isinstance(body[k], dict) and isinstance(extra[k], dict)
    }
    return body | extra | {key: _merged(body[key], extra[key]) for key in both}


def _with_distinct_ids(calls: list[ToolCall]) -> tuple[ToolCall, ...]:
    result: dict[str, ToolCall] = {}
    for number, call in enumerate(calls):
        id = call.id if call.id and call.id not in result else f"call_unnamed_{number}"
        result[id] = replace(call, id=id)
    return tuple(result.values())
