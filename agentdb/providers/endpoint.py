"""One attempt at one model: fit the prompt, reserve budget, send, and account for it."""

import math
from functools import partial

from msgspec.structs import replace

from agentdb.base.records import Attempt, Completion, Json, Usage
from agentdb.base.text import brief
from agentdb.host import Host
from agentdb.providers.call import Call
from agentdb.providers.exchange import Request
from agentdb.providers.faults import Fault
from agentdb.providers.pricing import cost_of, highest_cost, listed_window
from agentdb.providers.tokens import TokenCounter
from agentdb.providers.toolless import search_first, without_tools
from agentdb.providers.transport import Transport
from agentdb.providers.vendors import Route
from agentdb.providers.wire import WIRES, Wire

# A request works without these, so one is dropped if a server objects to it by name.
_OPTIONAL = ("stream_options", "include", "store", "truncate", "shift")
_OTHER_CAP = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_REASON_CHARS = 400


class Endpoint:
    """A route, with what this process has learnt of its model's quirks."""

    def __init__(
        self, route: Route, host: Host, transport: Transport, counter: TokenCounter
    ) -> None:
        self.route = route
        self._host = host
        self._transport = transport
        self._counter = counter
        self._window = route.context_window
        self._undercount = 1.0  # how far the provider's count has been above ours
        self._refuses_tools = False
        self._rejected: set[str] = set()

    def attempt(self, call: Call) -> Completion:
        """Records the attempt in `call`, whether it returns or raises."""
        self._fit(call)
        if self._refuses_tools and (search := search_first(call.request)):
            call.record_free(self.route, "ok")
            return search
        request = self._as_sent(call.request)
        counted = self._counter.request(request)
        tokens = math.ceil(counted * self._undercount)
        price = partial(highest_cost, self.route)
        with call.budget.reserve(tokens, self._max_output(), price) as allowance:
            wire = WIRES[self.route.format](self.route)
            status, reason = "interrupted", None
            try:
                body = self._without_rejected(wire.body(request, allowance.max_output))
                self._transport.exchange(wire, body, request.session, call.on_text)
                reply, status = wire.reply(), "ok"
                self._require_whole_prompt(wire, counted)
            except Fault as fault:
                status, reason = fault.kind, self._reason(fault)
                raise
            finally:
                call.record(self._account(wire, status, tokens, allowance.max_output), reason)
        if wire.usage:
            self._undercount = max(self._undercount, 1.05 * wire.usage.input_tokens / counted)
        if reply.stop == "length" and allowance.if_cut:
            raise allowance.if_cut
        return reply

    def adapt(self, fault: Fault, call: Call) -> bool:
        """Change what the model objected to. Returns whether another attempt is worthwhile."""
        name = f"{self.route.provider} ({self.route.model})"
        if fault.kind == "no_tools" and not self._refuses_tools:
            self._refuses_tools = True
            self._host.notice_once(
                f"{name} does not support tools: searching first, then answering without them."
            )
            return True
        if fault.kind == "context":
            if not self._fits(call.request):  # the fault has taught us the window
                return self._shrink(call, self._room())
            tokens = self._tokens(call.request)
            return self._shrink(call, tokens * 0.6) or self._shrink(call, tokens * 0.9)
        if fault.kind == "invalid" and (parameter := self._objection(fault, call.request)):
            self._rejected.add(parameter)
            self._host.notice_once(f"{name} rejects {parameter}; asking again without it.")
            return True
        return False

    def _objection(self, fault: Fault, request: Request) -> str | None:
        words = {fault.parameter, *str(fault).translate(str.maketrans("'\"`.,:", " " * 6)).split()}
        names = [
            *_OPTIONAL,
            *([self.route.vendor.cap_field] if self.route.format == "chat" else []),
        ]
        if words & {"reasoning", "thinking", "signature", "encrypted", "encrypted_content"}:
            words.add("earlier reasoning")
            names += ["earlier reasoning"] if any(m.reasoning for m in request.messages) else []
        return next((name for name in names if name in words and name not in self._rejected), None)

    def _without_rejected(self, body: Json) -> Json:
        for name in self._rejected & body.keys():
            value = body.pop(name)
            if name in _OTHER_CAP:  # the budget rests on the cap, so it is renamed, not dropped
                body[_OTHER_CAP[name]] = value
        return body

    def _as_sent(self, request: Request) -> Request:
        if "earlier reasoning" in self._rejected:
            request = replace(
                request, messages=[replace(m, reasoning=None) for m in request.messages]
            )
        return without_tools(request) if self._refuses_tools else request

    def _known_window(self) -> int | None:
        return self._window or listed_window(self.route.vendor.price_list, self.route.model)

    def _max_output(self) -> int:
        wanted, window = self.route.max_output_tokens, self._known_window()
        if window is None:
            return wanted or self.route.vendor.max_output_tokens
        return (
            min(wanted, window // 2)
            if wanted
            else min(self.route.vendor.max_output_tokens, window // 4)
        )

    def _room(self) -> float:
        return (self._known_window() or math.inf) - self._max_output()

    def _tokens(self, request: Request) -> float:
        return self._counter.request(self._as_sent(request)) * self._undercount

    def _fits(self, request: Request) -> bool:
        return self._room() == math.inf or self._tokens(request) <= self._room()

    def _shrink(self, call: Call, room: float) -> bool:
        shorter = call.shrink(lambda request: self._tokens(request) <= room)
        call.request = shorter or call.request
        return shorter is not None

    def _fit(self, call: Call) -> None:
        # Well below the window, so that the prefix then stays the same for many turns.
        room = self._room()
        if self._fits(call.request) or self._shrink(call, room * 0.7) or self._shrink(call, room):
            return
        reason = (
            f"the prompt needs about {self._tokens(call.request):,.0f} tokens, and the window of "
            f"{self._known_window():,} (contextWindow) leaves room for {room:,.0f}"
        )
        # In a small window, the tools' own descriptions may be what does not fit.
        if call.request.tools and not self._refuses_tools:
            self._refuses_tools = True
            if self._fits(call.request) or self._shrink(call, room):
                self._host.notice_once(
                    f"The window of {self.route.model} has no room for tools: searching first, "
                    "then answering without them."
                )
                return
            self._refuses_tools = False
        call.record_free(self.route, "context", reason)
        raise Fault("context", reason)

    def _require_whole_prompt(self, wire: Wire, counted: int) -> None:
        """Ollama's /v1 cuts a long prompt without a word; only its token count gives that away."""
        window = wire.silent_window
        if window and wire.usage and not self._window and wire.usage.input_tokens <= window:
            if counted * 0.85 <= window:
                return
            self._window = window
            self._host.notice_once(
                f"This Ollama server seems to cut prompts at {window:,} tokens. Fitting the prompt "
                'to that; set contextWindow if it takes more, or use the provider "ollama".'
            )
            raise Fault("context", "the server cut the prompt")

    def _account(self, wire: Wire, status: str, input_tokens: int, max_output: int) -> Attempt:
        usage, estimated = wire.usage or Usage(), False
        if not wire.usage_is_final and (wire.accepted or status == "interrupted"):
            seen = min(self._counter.text("".join(wire.generated)), max_output)
            usage = replace(wire.usage or Usage(input_tokens), output_tokens=seen)
            estimated = True
        cost = wire.cost_usd
        if cost is None:
            cost = cost_of(self.route, usage) if usage.total else 0.0
        provider, model = self.route.provider, self.route.model
        return Attempt(provider, model, status, usage, cost, estimated, self._refuses_tools)

    def _reason(self, fault: Fault) -> str:
        return brief(self._host.redactor.text(str(fault)), _REASON_CHARS)  # redact first, cut after
