"""One attempt at one model: fit the prompt, reserve budget, send, and account for it."""

import math
import re

from msgspec.structs import replace

from agentdb.base.compat import lazy
from agentdb.base.records import PDF, Attached, Completion, Json
from agentdb.base.text import brief
from agentdb.host import Host
from agentdb.providers.accounting import Call, reserve, settle
from agentdb.providers.prices import listed_window
from agentdb.providers.probe import capabilities_in_ollama
from agentdb.providers.quirks import Quirks
from agentdb.providers.thinking import ThoughtSplitter, split_unopened_thought, without_thought
from agentdb.providers.tokens import TokenCounter
from agentdb.providers.tool_fallbacks import search_first, with_leaked_calls
from agentdb.providers.transport import Incoming, Transport
from agentdb.providers.vendors import Route
from agentdb.wire.faults import Fault
from agentdb.wire.formats import FORMATS
from agentdb.wire.requests import PrefixCache, Request
from agentdb.wire.streams import Delta, Stream

_ABOUT_ATTACHMENTS = re.compile(
    r"(?i)image|vision|multi-?modal|modalit|mmproj|pdf|\bfile|document|media"
    r"|content.{0,60}string|invalid message format|content type"
)
_ALLOWANCE = re.compile(r"Limit ([1-9]\d*) +Requested (\d+)")
_A_TOOL = re.compile(r"\btools[.\[](\d+)")
_REASON_CHARS = 400
_OLLAMA_SMALLEST_WINDOW = 4096


class Endpoint:
    """A route, with what this process has learnt of its model's quirks."""

    def __init__(
        self, route: Route, host: Host, transport: Transport, counter: TokenCounter
    ) -> None:
        self.route = route
        self._format = FORMATS[route.format]
        self._host = host
        self._transport = transport
        self._counter = counter
        self._window = route.context_window
        self._undercount = 1.0  # how far the provider's count has been above ours
        self._sent: PrefixCache[Json] = PrefixCache()
        self._quirks = Quirks(route, host.notice_once)
        # Open models do, and hosts serve those by Chat Completions.
        self._may_think_aloud = route.format == "chat" or not route.is_hosted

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
        cap, asked = self._max_output(request), request.settings.extra_body
        with reserve(call.budget, self.route, tokens, cap, asked) as allowance:
            call.cancel.check()
            incoming, status, reason = Incoming(self.route), "interrupted", None
            try:
                self._send(request, allowance.max_output, incoming, call)
                reply = self._completion(incoming.stream, request, call, counted)
                status = "ok"
            except Fault as fault:
                if not incoming.stream.read().output:
                    _blame_attachments(fault, request)
                status, reason = fault.kind, self._reason(fault) + _tool_named(fault, request)
                raise
            finally:
                parsed = incoming.stream.read()
                attempt = settle(
                    call.budget,
                    self.route,
                    status,
                    parsed,
                    was_accepted=incoming.was_accepted,
                    input_tokens=tokens,
                    count_output=lambda text: min(self._counter.text(text), allowance.max_output),
                )
                call.record(replace(attempt, without_tools=self._quirks.refuses_tools), reason)
        if parsed.usage and parsed.usage_is_final:
            self._undercount = max(self._undercount, 1.05 * parsed.usage.input_tokens / counted)
        if reply.stop == "length" and allowance.if_cut:
            raise allowance.if_cut
        return reply

    def adapt(self, fault: Fault, call: Call) -> bool:
        """Change what the model objected to. Returns whether another attempt is worthwhile."""
        if fault.kind == "too_large":
            return self._fit_allowance(fault, call)
        if fault.kind != "context":
            self._sent = PrefixCache()  # its messages may now be written in another way
            return self._quirks.learn(fault, call.request)
        if not self._fits(call.request):  # the fault has taught us the window
            return self._shrink(call, self._room(call.request))
        tokens = self._tokens(call.request)
        return self._shrink(call, tokens * 0.6) or self._shrink(call, tokens * 0.9)

    def _send(self, request: Request, max_output: int, incoming: Incoming, call: Call) -> None:
        attachments, splitter = request.attachments, ThoughtSplitter()

        def show(deltas: list[Delta]) -> None:
            for kind, text in deltas:
                if kind == "text":
                    call.on_text(text)
                elif kind == "reasoning":
                    call.on_reasoning(text)

        def report(deltas: list[Delta]) -> None:
            if attachments and incoming.stream.is_from_ollama:
                self._require_ollama_to_read(attachments)
            for delta in deltas:
                may_be_thought = delta.kind == "text" and self._may_think_aloud
                show(splitter.feed(delta.text) if may_be_thought else [delta])

        builder = self._format.builder(self._quirks.route.recipient, call.bytes_of, self._sent)
        body = self._quirks.without_rejected(builder.body(request, max_output))
        self._transport.post(self.route, body, incoming, report, call.cancel, request.session)
        show(splitter.close())

    def _completion(self, stream: Stream, request: Request, call: Call, counted: int) -> Completion:
        parsed = stream.read()
        if self._may_think_aloud:
            parsed.text = self._answer_in(parsed.text, call)
        may_be_empty = request.may_be_empty and request.messages[-1].role == "tool"
        reply = parsed.checked(self.route.author, may_be_empty=may_be_empty)
        reply = self._with_its_calls(reply, request, call)
        if self.route.format == "chat" and stream.is_from_ollama and parsed.usage:
            self._require_whole_prompt(parsed.usage.input_tokens, counted)
        return reply

    def _answer_in(self, text: str, call: Call) -> str:
        if self.route.is_hosted or not (parts := split_unopened_thought(text)):
            return without_thought(text)
        thought, answer = parts
        call.on_restart()  # the thought has been shown as text
        call.on_reasoning(thought)
        call.on_text(answer)
        return answer

    def _fit_allowance(self, fault: Fault, call: Call) -> bool:
        """A limit on tokens a minute holds for the prompt and the cap together, like a window."""
        if not (figures := _ALLOWANCE.search(str(fault).replace(",", ""))):
            return False
        limit, requested = map(int, figures.groups())
        cap, counted = self._max_output(call.request), self._tokens(call.request) / self._undercount
        if limit == self._window:  # so our count was too low
            return self._shrink(call, self._tokens(call.request) * 0.7)
        self._window = min(limit, self._known_window() or limit)
        self._undercount = max(self._undercount, 1.05 * (requested - cap) / counted)
        self._host.notice_once(
            f"{self.route.provider} takes {limit:,} tokens in one request, so prompts and replies "
            "are kept within that."
        )
        return self._fits(call.request) or self._shrink(call, self._room(call.request))

    def _with_its_calls(self, reply: Completion, request: Request, call: Call) -> Completion:
        """A local server may pass tool calls on as text. Read them from there."""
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
        if not self._format.builder.takes_pdfs:
            for pdf in (item for item in call.request.attachments if item.media_type == PDF):
                reason = f"the {self.route.format} format takes no PDF, such as {pdf.label}"
                call.record_free(self.route, "no_attachments", reason)
                raise Fault("no_attachments", reason)

    def _require_ollama_to_read(self, attachments: list[Attached]) -> None:
        """Without a word, Ollama drops a PDF, and an image if its model cannot see."""
        if any(item.media_type == PDF for item in attachments):
            raise Fault("no_attachments", "it cannot read a PDF")
        if self._is_blind_in_ollama:
            raise Fault("no_attachments", "it cannot read an image")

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
        """Shorten the request until it fits the window, or raise a Fault."""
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

    def _require_whole_prompt(self, reported: int, counted: int) -> None:
        """Ollama's /v1 cuts a long prompt without a word; only its token count gives that away."""
        window = _OLLAMA_SMALLEST_WINDOW
        if not self._window and reported <= window < counted * 0.85:
            self._window = window
            self._host.notice_once(
                f"This Ollama server seems to cut prompts at {window:,} tokens. Fitting the prompt "
                'to that; set contextWindow if it takes more, or use the provider "ollama".'
            )
            raise Fault("context", "the server cut the prompt")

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
