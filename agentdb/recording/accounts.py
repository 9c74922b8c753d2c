"""Hold a recorded program to its budget, and say how each of its calls went."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from msgspec.structs import replace

from agentdb.base.compat import lazy
from agentdb.base.records import Attempt, Usage
from agentdb.base.text import brief
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.host.options import NO_CEILING
from agentdb.journal import Entry
from agentdb.journal.kinds.steps import ModelEntry, ModelOutput
from agentdb.providers import accounting
from agentdb.providers.budget import Budget
from agentdb.providers.prices import cost_of
from agentdb.providers.tokens import estimate
from agentdb.providers.vendors import Route
from agentdb.recording.bodies import ProgramRequest
from agentdb.recording.upstreams import Upstream, Upstreams
from agentdb.recording.writer import Received
from agentdb.runs.exchanges import exchanges_in, merged
from agentdb.wire.faults import classify
from agentdb.wire.formats import calls_a_model
from agentdb.wire.replies import ParsedReply

_BASE64 = re.compile(rb"[A-Za-z0-9+/]{4000,}")
_BYTES_A_TOKEN = 4
_REASON_CHARS = 1000
_NAME_CHARS = 200
_FREE = re.compile(r"count_?tokens|input_tokens|/moderations|^/api/", re.IGNORECASE)
# OpenRouter tells the cost, and Azure the model behind a deployment.
_PRICED_BY_THE_REPLY = ("openrouter", "azure")
_CUTS = {
    "client": ("interrupted", "The client hung up before the reply had ended."),
    "upstream": ("outage", "The upstream broke off before the reply had ended."),
    "unfinished": ("outage", "The upstream ended its stream before the reply had ended."),
}


class NoPriceError(UsageError):
    """There is a ceiling in dollars, and no way to tell what a call costs."""


class Accounts:
    def __init__(
        self, host: Host, upstreams: Upstreams, budget: Budget, earlier: Sequence[Entry] = ()
    ) -> None:
        """`earlier` are the steps that the run has already."""
        self.budget = budget
        self._host = host
        self._route = cache(upstreams.route)
        self._earlier = earlier
        self._lock = threading.Lock()
        self._charged: set[str] = set()  # replies, by their ids
        self._unpriced: set[tuple[str, str]] = set()

    @contextmanager
    def allowance(self, upstream: Upstream, request: ProgramRequest) -> Iterator[None]:
        """Raises BudgetExhausted. A reply is never capped, so only the prompt can be reserved."""
        if not _may_cost(request):
            yield
            return
        route = self._route(upstream, request.model)
        self._require_a_price(route)
        asked = {name: request.value(name) for name in ("service_tier", "speed")}
        with accounting.reserve(self.budget, route, _tokens_in(request), 1, asked):
            self.budget.take_turn()
            yield

    def lacks_usage(self, upstream: Upstream, request: ProgramRequest) -> bool:
        """Whether it is a stream that costs money, whose vendor tells how much only if asked."""
        if (
            request.api != "chat"
            or "stream_options" in request.fields
            or not request.wants_a_stream
        ):
            return False
        route = self._route(upstream, request.model)
        is_paid = route.provider == "azure" or route.is_hosted or _is_priced(route)
        return route.provider in ("openai", "azure") and is_paid

    def settle(
        self, upstream: Upstream, request: ProgramRequest, received: Received
    ) -> tuple[ModelOutput, Attempt]:
        status, failure = self._fault_in(received)
        was_accepted, parsed = received.delivery.status < 300, received.parsed
        is_a_call = calls_a_model(request.api)
        is_billed = parsed.usage is not None or parsed.cost_usd is not None
        is_new = is_billed and self._is_first_charge(received.body.get("id"), is_a_call)
        if not (is_a_call or is_new):
            parsed = ParsedReply()
        # The usage of a response in the background comes when the program fetches it.
        is_owed = is_a_call and not request.value("background")
        attempt = accounting.settle(
            self.budget,
            self._route_of_reply(upstream, request, received),
            status if is_owed else "ok",
            parsed,
            was_accepted=was_accepted and is_owed,
            input_tokens=_tokens_in(request),
            count_output=estimate,
        )
        if was_accepted and _may_cost(request) and not (is_a_call or is_new):
            attempt = replace(attempt, cost_usd=None)
        elif attempt.cost_usd is None:
            self._unpriced.add((attempt.provider, request.model))
        said = parsed.as_received() if was_accepted and received.body else None
        attempt = replace(attempt, status=status)
        return ModelOutput(said, failure, (failure,) if failure else ()), attempt

    def _require_a_price(self, route: Route) -> None:
        if self.budget.ceilings.usd >= NO_CEILING or _is_priced(route):
            return
        if (
            route.provider not in _PRICED_BY_THE_REPLY
            or (route.provider, route.model) in self._unpriced
        ):
            raise NoPriceError(
                f'The model "{brief(route.model, 60)}" has no known price, so the budget of '
                f"${self.budget.ceilings.usd:g} cannot be kept. Give the config a provider with "
                'that model and its "price", or set a budget in tokens instead.'
            )

    def _route_of_reply(
        self, upstream: Upstream, request: ProgramRequest, received: Received
    ) -> Route:
        """The reply names the model if the request has none, or names an Azure deployment."""
        route, named = self._route(upstream, request.model), received.body.get("model")
        is_better = not request.named_model or (route.provider == "azure" and not route.price)
        if is_better and named and isinstance(named, str):
            return self._route(upstream, named[:_NAME_CHARS])
        return route

    def _is_first_charge(self, id: object, is_a_call: bool) -> bool:
        """A reply reports its usage again each time that it is fetched."""
        if not (id and isinstance(id, str)):
            return True
        with self._lock:
            is_known = not is_a_call and (id in self._charged or id in self._charged_earlier)
            self._charged.add(id)
        return not is_known

    @lazy
    def _charged_earlier(self) -> set[str]:
        return {
            str(reply.get("id"))
            for number, rebuilt in exchanges_in(self._earlier).items()
            if isinstance(step := self._earlier[number], ModelEntry)
            and step.facts.input_tokens
            and (reply := merged(rebuilt.reply)).get("usage")
        }

    def _fault_in(self, received: Received) -> tuple[str, str | None]:
        """The attempt's status, and the reason if it failed."""
        body, parsed, delivery = received
        if delivery.cut:
            return _CUTS[delivery.cut]
        if delivery.status < 300 and not parsed.error:
            return "ok", None
        fault = classify(parsed.error or body or delivery.text, delivery.status)
        return fault.kind, brief(self._host.redactor.text(str(fault)), _REASON_CHARS)


def _is_priced(route: Route) -> bool:
    return cost_of(route, Usage()) is not None


def _may_cost(request: ProgramRequest) -> bool:
    return calls_a_model(request.api) or bool(
        request.named_model and not _FREE.search(request.path)
    )


def _tokens_in(request: ProgramRequest) -> int:
    """A quick estimate of the prompt. An image counts as about 1,000 tokens."""
    pieces = (*request.fields.values(), *request.messages)
    sizes = (len(_BASE64.sub(b"." * 4000, p)) if len(p) > 20_000 else len(p) for p in pieces)
    return sum(sizes) // _BYTES_A_TOKEN
