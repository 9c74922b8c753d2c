"""Say what a program's call came to and what it cost, and hold the program to its budget."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentdb.base.records import Attempt, Completion, Json, Stop, Usage
from agentdb.base.text import brief
from agentdb.host import Host
from agentdb.journal.kinds.steps import Delivery, ModelOutput
from agentdb.providers.budget import Budget
from agentdb.providers.faults import Fault, classify
from agentdb.providers.pricing import cost_of, highest_cost
from agentdb.providers.tokens import estimate
from agentdb.providers.vendors import Route
from agentdb.providers.wire import WIRES
from agentdb.providers.wire.base import count
from agentdb.recording.bodies import Asked
from agentdb.recording.upstreams import Upstream, Upstreams
from agentdb.runs.wire_messages import said_in

_BASE64 = re.compile(rb"[A-Za-z0-9+/]{4000,}")
_BYTES_A_TOKEN = 4
_REASON_CHARS = 1000
_CUTS = {
    "client": ("interrupted", "The client hung up before the reply had ended."),
    "upstream": ("outage", "The upstream broke off before the reply had ended."),
    "unfinished": ("outage", "The upstream ended its stream before the reply had ended."),
}
_ODD_REPLY = (Fault, ValueError, LookupError, TypeError, AttributeError)


class Accounts:
    def __init__(self, host: Host, upstreams: Upstreams, budget: Budget) -> None:
        self.budget = budget
        self._host = host
        self._upstreams = upstreams
        self._prices: dict[tuple[Upstream, str], tuple[Route, float | None]] = {}

    @contextmanager
    def allowance(self, upstream: Upstream, asked: Asked) -> Iterator[None]:
        """Raises BudgetExhausted. A request is not changed, so only its prompt can be reserved."""
        _, rate = self._price(upstream, asked.model)
        with self.budget.reserve(_tokens_in(asked), 1, lambda tokens, _: rate and rate * tokens):
            self.budget.take_turn()
            yield

    def settle(
        self, upstream: Upstream, asked: Asked, reply: Json, delivery: Delivery
    ) -> tuple[ModelOutput, Attempt]:
        route, rate = self._price(upstream, asked.model)
        status, failure = self._fault_in(reply, delivery)
        was_accepted = delivery.status < 300
        usage, cost, stop = _figures(asked.api, route, reply) if was_accepted else _NO_FIGURES
        said = said_in(reply) if was_accepted and reply else None
        if estimated := was_accepted and not (usage and status == "ok"):
            written = estimate(said.text + str(said.tool_calls or "")) if said else 0
            usage = Usage(usage.input_tokens if usage else _tokens_in(asked), written)
        usage = usage or Usage()
        if cost is None and (rate is not None or not usage.total):
            cost = cost_of(route, usage) if usage.total else 0.0
        self.budget.charge(usage.total, cost)
        errors = (failure,) if failure else ()
        output = ModelOutput(Completion(said, stop) if said else None, failure, errors)
        return output, Attempt(route.provider, route.model, status, usage, cost, estimated)

    def _fault_in(self, reply: Json, delivery: Delivery) -> tuple[str, str | None]:
        if delivery.cut:
            return _CUTS[delivery.cut]
        if delivery.status < 300 and not (delivery.error or reply.get("error")):
            return "ok", None
        fault = classify(delivery.error or reply or delivery.text, delivery.status)
        return fault.kind, brief(self._host.redactor.text(str(fault)), _REASON_CHARS)

    def _price(self, upstream: Upstream, model: str) -> tuple[Route, float | None]:
        """With the cost of one token of a prompt, if that is known."""
        if (upstream, model) not in self._prices:
            route = self._upstreams.route(upstream, model)
            cost = highest_cost(route, 1000, 0)
            self._prices[upstream, model] = route, cost and cost / 1000
        return self._prices[upstream, model]


_NO_FIGURES: tuple[Usage | None, float | None, Stop] = (None, None, "end")


def _figures(api: str, route: Route, reply: Json) -> tuple[Usage | None, float | None, Stop]:
    """The usage and the cost that the reply reports, and why it ended."""
    wire = next((wire(route) for name, wire in WIRES.items() if name == api), None)
    stop: Stop = "end"
    with suppress(*_ODD_REPLY):
        if wire is None:
            tokens = count(reply, "usage", "prompt_tokens") or count(reply, "prompt_eval_count")
            return Usage(tokens) if tokens else None, None, stop
        wire.feed(reply)
        stop = wire.reply().stop
    return (wire.usage, wire.cost_usd, stop) if wire else _NO_FIGURES


def _tokens_in(asked: Asked) -> int:
    """A quick estimate."""
    pieces = (*asked.fields.values(), *asked.messages)
    sizes = (len(_BASE64.sub(b"." * 4000, p)) if len(p) > 20_000 else len(p) for p in pieces)
    return sum(sizes) // _BYTES_A_TOKEN
