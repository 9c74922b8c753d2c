"""Hold a recorded program to its budget, and say how each of its calls went."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from agentdb.base.records import Attempt
from agentdb.base.text import brief
from agentdb.host import Host
from agentdb.journal.kinds.steps import ModelOutput
from agentdb.providers import accounting
from agentdb.providers.budget import Budget
from agentdb.providers.tokens import estimate
from agentdb.recording.bodies import ProgramRequest
from agentdb.recording.upstreams import Upstream, Upstreams
from agentdb.recording.writer import Received
from agentdb.wire.faults import classify

_BASE64 = re.compile(rb"[A-Za-z0-9+/]{4000,}")
_BYTES_A_TOKEN = 4
_REASON_CHARS = 1000
_CUTS = {
    "client": ("interrupted", "The client hung up before the reply had ended."),
    "upstream": ("outage", "The upstream broke off before the reply had ended."),
    "unfinished": ("outage", "The upstream ended its stream before the reply had ended."),
}


class Accounts:
    def __init__(self, host: Host, upstreams: Upstreams, budget: Budget) -> None:
        self.budget = budget
        self._host = host
        self._route = cache(upstreams.route)

    @contextmanager
    def allowance(self, upstream: Upstream, request: ProgramRequest) -> Iterator[None]:
        """Raises BudgetExhausted. A request is not changed, so only its prompt can be reserved."""
        route = self._route(upstream, request.model)
        with accounting.reserve(self.budget, route, _tokens_in(request), 1):
            self.budget.take_turn()
            yield

    def settle(
        self, upstream: Upstream, request: ProgramRequest, received: Received
    ) -> tuple[ModelOutput, Attempt]:
        status, failure = self._fault_in(received)
        was_accepted = received.delivery.status < 300
        attempt = accounting.settle(
            self.budget,
            self._route(upstream, request.model),
            status,
            received.parsed,
            was_accepted=was_accepted,
            input_tokens=_tokens_in(request),
            count_output=estimate,
        )
        said = received.parsed.as_received() if was_accepted and received.body else None
        return ModelOutput(said, failure, (failure,) if failure else ()), attempt

    def _fault_in(self, received: Received) -> tuple[str, str | None]:
        """The attempt's status, and the reason if it failed."""
        body, parsed, delivery = received
        if delivery.cut:
            return _CUTS[delivery.cut]
        if delivery.status < 300 and not parsed.error:
            return "ok", None
        fault = classify(parsed.error or body or delivery.text, delivery.status)
        return fault.kind, brief(self._host.redactor.text(str(fault)), _REASON_CHARS)


def _tokens_in(request: ProgramRequest) -> int:
    """A quick estimate of the prompt. An image counts as about 1,000 tokens."""
    pieces = (*request.fields.values(), *request.messages)
    sizes = (len(_BASE64.sub(b"." * 4000, p)) if len(p) > 20_000 else len(p) for p in pieces)
    return sum(sizes) // _BYTES_A_TOKEN
