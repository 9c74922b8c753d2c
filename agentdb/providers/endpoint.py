"""One attempt at one model: fit the prompt, reserve budget, send, and account for it."""

import dataclasses
import math
import re
from functools import partial

from msgspec.structs import replace

from agentdb.base.lazy import lazy
from agentdb.base.records import PDF, Attempt, Completion, Json, Usage
from agentdb.base.text import brief
from agentdb.host import Host
from agentdb.providers.call import Call
from agentdb.providers.exchange import Request
from agentdb.providers.faults import Fault
from agentdb.providers.growing import Growing
from agentdb.providers.leaked_calls import with_leaked_calls
from agentdb.providers.pricing import cost_of, highest_cost, listed_window
from agentdb.providers.probe import capabilities_in_ollama
from agentdb.providers.quirks import Quirks
from agentdb.providers.tokens import TokenCounter
from agentdb.providers.toolless import search_first
from agentdb.providers.transport import Transport
from agentdb.providers.vendors import Route
from agentdb.providers.wire import WIRES, Wire

_ABOUT_ATTACHMENTS = re.compile(
    r"(?i)image|vision|multi-?modal|modalit|mmproj|pdf|\bfile|document|media"
    r"|content.{0,60}string|invalid message format|content type"
)
_ALLOWANCE = re.compile(r"Limit (\d+) +Requested (\d+)")
_A_TOOL = re.compile(r"\btools[.\[](\d+)")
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
        self._sent: Growing[Json] = Growing()
        self._quirks = Quirks(route, host.notice_once)

    def attempt(self, call: Call) -> Completion:
        """Records the attempt in `call`, whether it returns or raises."""
        self._require_a_format_for_attachments(call)
        self._fit(call)
        if self._quirks.refuses_tools and (search := search_first(call.request)):
            call.record_free(self.route, "ok")
            return search
        request = self._quirks.fitted(call.request)
        counted = self._counter.request(request)
        tokens = math.ceil(counted * self._undercount)
        price = partial(highest_cost, self.route)
        with call.budget.reserve(tokens, self._max_output(request), price) as allowance:
            call.cancel.check()
            wire = WIRES[self.route.format](self._quirks.route, call.bytes_of, self._sent)
            status, reason = "interrupted", None
            try:
                body = self._quirks.without_rejected(wire.body(request, allowance.max_output))
                self._transport.exchange(wire, body, self._watching_attachments(call, wire))
                reply, status = self._with_its_calls(wire.reply(), request, call), "ok"
                self._require_whole_prompt(wire, counted)
            except Fault as fault:
                if not wire.generated:
                    _blame_attachments(fault, request)
                status, reason = fault.kind, self._reason(fault) + _tool_named(fault, request)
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
        if fault.kind == "too_large":
            return self._fit_allowance(fault, call)
        if fault.kind != "context":
            self._sent = Growing()  # its messages may now be written in another way
            return self._quirks.learn(fault, call.request)
        if not self._fits(call.request):  # the fault has taught us the window
            return self._shrink(call, self._room(call.request))
        tokens = self._tokens(call.request)
        return self._shrink(call, tokens * 0.6) or self._shrink(call, tokens * 0.9)

    def _fit_allowance(self, fault: Fault, call: Call) -> bool:
        """A limit on tokens a minute holds for the prompt and the cap together, like a window."""
        if not (figures := _ALLOWANCE.search(str(fault).replace(",", ""))):
            return False
        limit, requested = map(int, figures.groups())
        cap, counted = self._max_output(call.request), self._tokens(call.request) / self._undercount
        if limit == self._window:  # so our count was too low
            return self._shrink(call, self._tokens(call.request) * 0.7)
        self._window = min(limit, self._known_window() or limit)
        if requested > cap:
            self._undercount = 1.05 * (requested - cap) / counted
        self._host.notice_once(
            f"{self.route.provider} takes {limit:,} tokens in one request, so prompts and replies "
            "are kept within that."
        )
        return self._fits(call.request) or self._shrink(call, self._room(call.request))

    def _with_its_calls(self, reply: Completion, request: Request, call: Call) -> Completion:
        message = reply.message
        may_call = request.tools and request.settings.tool_choice != "none"
        if not may_call or message.tool_calls or reply.stop != "end" or self.route.is_hosted:
            return reply
        if (found := with_leaked_calls(message, [tool.name for tool in request.tools])) is None:
            return reply
        self._host.notice_once(
            f"The server of {self.route.model} sends tool calls as text, so they are read from "
            "there. Its chat template may need mending."
        )
        call.on_restart()
        return Completion(found)

    def _require_a_format_for_attachments(self, call: Call) -> None:
        if not WIRES[self.route.format].takes_pdfs:
            for pdf in (item for item in call.request.attachments if item.media_type == PDF):
                reason = f"the {self.route.format} format takes no PDF, such as {pdf.label}"
                call.record_free(self.route, "no_attachments", reason)
                raise Fault("no_attachments", reason)

    def _watching_attachments(self, call: Call, wire: Wire) -> Call:
        """Ollama drops without a word a PDF, and an image if its model cannot see.

        So ask it, as soon as a reply shows that it is the server.
        """

        def on_text(text: str) -> None:
            if wire.is_ollama and (has_pdf or self._is_blind_in_ollama):
                raise Fault(
                    "no_attachments", f"it cannot read {'a PDF' if has_pdf else 'an image'}"
                )
            call.on_text(text)

        attachments = call.request.attachments
        has_pdf = any(item.media_type == PDF for item in attachments)
        return dataclasses.replace(call, on_text=on_text) if attachments else call

    @lazy
    def _is_blind_in_ollama(self) -> bool:
        capabilities = capabilities_in_ollama(self.route)
        return capabilities is not None and "vision" not in capabilities

    def _known_window(self) -> int | None:
        return self._window or listed_window(self.route.vendor.price_list, self.route.model)

    def _max_output(self, request: Request) -> int:
        wanted = request.settings.max_output_tokens or self.route.settings.max_output_tokens
        usual, window = self.route.vendor.max_output_tokens, self._known_window()
        if window is None:
            return wanted or usual
        return min(wanted, window // 2) if wanted else min(usual, window // 4)

    def _room(self, request: Request) -> float:
        return (self._known_window() or math.inf) - self._max_output(request)

    def _tokens(self, request: Request) -> float:
        return self._counter.request(self._quirks.fitted(request)) * self._undercount

    def _fits(self, request: Request) -> bool:
        return (room := self._room(request)) == math.inf or self._tokens(request) <= room

    def _shrink(self, call: Call, room: float) -> bool:
        shorter = call.shrink(lambda request: self._tokens(request) <= room)
        call.request = shorter or call.request
        return shorter is not None

    def _fit(self, call: Call) -> None:
        # Well below the window, so that the prefix then stays the same for many turns.
        room = self._room(call.request)
        if self._fits(call.request) or self._shrink(call, room * 0.7) or self._shrink(call, room):
            return
        reason = (
            f"the prompt needs about {self._tokens(call.request):,.0f} tokens, and the window of "
            f"{self._known_window():,} (contextWindow) leaves room for {room:,.0f}"
        )
        # In a small window, the tools' own descriptions may be what does not fit.
        if call.request.tools and not self._quirks.refuses_tools:
            self._quirks.refuses_tools = True
            if self._fits(call.request) or self._shrink(call, room):
                self._host.notice_once(
                    f"The window of {self.route.model} has no room for tools: searching first, "
                    "then answering without them."
                )
                return
            self._quirks.refuses_tools = False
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
        return Attempt(provider, model, status, usage, cost, estimated, self._quirks.refuses_tools)

    def _reason(self, fault: Fault) -> str:
        return brief(self._host.redactor.text(str(fault)), _REASON_CHARS)  # redact first, cut after


def _tool_named(fault: Fault, request: Request) -> str:
    """Vendors name a tool only by its place in the list."""
    place = _A_TOOL.search(f"{fault.parameter} {fault}")
    tools = request.tools[int(place[1]) :] if place else ()
    return f" (that tool is {tools[0].name})" if tools else ""


def _blame_attachments(fault: Fault, request: Request) -> None:
    """Servers refuse an image with all sorts of statuses. Another model may well take it."""
    is_vague = fault.kind in ("invalid", "outage", "no_such_model")
    if is_vague and request.attachments and _ABOUT_ATTACHMENTS.search(str(fault)[:300]):
        fault.kind, fault.may_retry = "no_attachments", False
