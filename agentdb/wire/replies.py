"""What a reply says, in no format's terms, and whether the loop can use it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from agentdb.base.records import Completion, Json, Message, Reasoning, Stop, ToolCall, Usage
from agentdb.wire.billing import Bill
from agentdb.wire.faults import Fault, FaultKind, classify

# Why a reply ended, in the words of all vendors.
WHOLE = (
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
_TICKS_A_DOLLAR = 10**10
_OF_THE_COST = ("cost", "cost_details")


@dataclass
class ParsedReply:
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    cut_calls: list[ToolCall] = field(default_factory=list)  # they may only look complete
    reasoning: list[Json] = field(default_factory=list)  # to send back with the calls' results
    reasoning_is_tied: bool = False  # the vendor rejects it once earlier messages change
    ending: str = "stop"  # the vendor's word for why it ended, in lower case
    refusal: str | None = None
    error: Json | None = None  # one that came with the status 200
    unreadable: str | None = None  # the part of it that is not in its format
    is_complete: bool = True
    usage: Usage | None = None
    usage_is_final: bool = True  # if not, it counts only the prompt
    bill: Bill = field(default_factory=Bill)
    cost_usd: float | None = None  # the vendor's own figure
    streamed: str = ""  # all that a stream gave, with its reasoning and its calls' arguments

    @property
    def stop(self) -> Stop:
        return "length" if self.ending in _CUT else "end"

    @property
    def output(self) -> str:
        """All that the model wrote, by which to estimate a usage that was not reported."""
        written = self.text + "".join(str(call.arguments) for call in self.calls)
        return max(self.streamed, written, key=len)

    def take_cost(self, cost: Any) -> None:
        with suppress(TypeError, ValueError, OverflowError):
            if 0 <= float(cost) < float("inf"):
                self.cost_usd = float(cost)

    def take_bill(self, body: Json, usage: Json) -> None:
        """Note all else in the usage that bears on the price, and the vendor's own figure."""
        self.bill.read(body, {name: v for name, v in usage.items() if name not in _OF_THE_COST})
        with suppress(TypeError, ValueError, OverflowError, LookupError):
            self.take_cost(float(usage["cost_in_usd_ticks"]) / _TICKS_A_DOLLAR)  # xAI
        with suppress(TypeError, ValueError, OverflowError, LookupError):
            # With the user's own key for the upstream, OpenRouter's cost is only its fee.
            is_apart = usage.get("is_byok")
            upstream = usage["cost_details"]["upstream_inference_cost"] if is_apart else 0
            self.take_cost(float(usage["cost"]) + float(upstream))

    def as_received(self) -> Completion:
        """All that it says, for the record of a program that judges it for itself."""
        calls = (*self.calls, *self.cut_calls)
        return Completion(Message("assistant", self.text or self.refusal or "", calls), self.stop)

    def checked(self, author: str, *, may_be_empty: bool = False) -> Completion:
        """What the loop may act on. Raises a Fault unless the reply is known to be good."""
        self._require_success()
        calls, blocks = list(self.calls), self.reasoning
        if self.stop == "length":  # the last call may be cut in two; it must not run
            if calls and not calls[-1].arguments:  # cut before its arguments began
                calls.pop()
            calls, blocks = [call for call in calls if isinstance(call.arguments, dict)], []
        if not (calls or self.text.strip() or self.stop == "length" or may_be_empty):
            raise Fault("outage", "the reply was empty")
        reasoning = None
        if calls and blocks:  # a model needs its reasoning back only in the midst of tool use
            tokens = (self.usage.reasoning_tokens or self.usage.output_tokens) if self.usage else 0
            reasoning = Reasoning(author, blocks, self.reasoning_is_tied, tokens or None)
        message = Message("assistant", self.text, _with_distinct_ids(calls), reasoning)
        return Completion(message, self.stop)

    def _require_success(self) -> None:
        if self.error:
            raise classify(self.error)
        if self.unreadable is not None:
            raise Fault("outage", f"the reply is cut or malformed: {self.unreadable}")
        if not self.is_complete:
            raise Fault("outage", "the reply stopped before its end")
        if self.refusal is not None or self.ending in _FILTERED:
            raise Fault(
                "refusal", self.refusal or f"the provider stopped the reply ({self.ending})"
            )
        if self.ending not in (*WHOLE, *_CUT):
            kind: FaultKind = "bad_tool_call" if "_call" in self.ending else "outage"
            raise Fault(kind, f'the reply ended with the reason "{self.ending}"')


def ending_of(reason: Any) -> str:
    return str(reason or "stop").lower().partition(":")[0]  # Gemini adds a detail


def count(source: Any, *path: str) -> int:
    """The token count at `path`. It is zero if it is absent or no number."""
    for key in path:
        source = source.get(key) if isinstance(source, dict) else None
    try:
        return max(int(source or 0), 0)
    except (TypeError, ValueError, OverflowError):
        return 0


def _with_distinct_ids(calls: list[ToolCall]) -> tuple[ToolCall, ...]:
    result: dict[str, ToolCall] = {}
    for number, call in enumerate(calls):
        id = call.id if call.id and call.id not in result else f"call_unnamed_{number}"
        result[id] = replace(call, id=id)
    return tuple(result.values())
