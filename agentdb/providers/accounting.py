"""A call's attempts: what each may cost and did cost, for our own calls and recorded ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial

from msgspec.structs import replace

from agentdb.base.cancel import Cancel
from agentdb.base.records import Attempt, Json, Usage
from agentdb.providers.budget import Allowance, Budget
from agentdb.providers.prices import cost_of_bill
from agentdb.providers.vendors import Route
from agentdb.wire.billing import Bill, terms_in
from agentdb.wire.replies import ParsedReply
from agentdb.wire.requests import Request


@dataclass
class Call:
    """A model call and its attempts. The caller keeps it, to know the cost even if it fails."""

    request: Request
    budget: Budget
    on_text: Callable[[str], None] = lambda _: None
    on_restart: Callable[[], None] = lambda: None
    # Given a test that a request fits, returns a shorter request that does, or None.
    shrink: Callable[[Callable[[Request], bool]], Request | None] = lambda _: None
    on_reasoning: Callable[[str], None] = lambda _: None
    cancel: Cancel = field(default_factory=Cancel)
    bytes_of: Callable[[str], bytes] = lambda _: b""  # an attachment's, by its digest
    attempts: list[Attempt] = field(default_factory=list)
    errors: list[str | None] = field(default_factory=list)  # one for each attempt

    def record(self, attempt: Attempt, error: str | None = None) -> None:
        self.attempts.append(attempt)
        self.errors.append(error)

    def record_free(self, route: Route, status: str, error: str | None = None) -> None:
        self.record(Attempt(route.provider, route.model, status, Usage(), 0.0, False), error)


def reserve(
    budget: Budget, route: Route, input_tokens: int, max_output: int, asked: Json | None = None
) -> AbstractContextManager[Allowance]:
    """Hold the most that an attempt can cost, or raise BudgetExhausted. `settle` in the block.

    `asked` are fields of the request, which may name a dearer tier of service.
    """
    bill = Bill(terms_in(asked or {}))
    return budget.reserve(input_tokens, max_output, cache(partial(_highest_cost, route, bill)))


def settle(
    budget: Budget,
    route: Route,
    status: str,
    reply: ParsedReply,
    *,
    was_accepted: bool,
    input_tokens: int,
    count_output: Callable[[str], int],
) -> Attempt:
    """Charge the budget for an attempt.

    A server that took the request may bill for it though it reports no usage. Then `input_tokens`
    and `count_output` give an estimate.
    """
    usage = reply.usage or Usage()
    is_reported = reply.usage is not None and reply.usage_is_final
    estimated = not is_reported and (was_accepted or status == "interrupted")
    if estimated:
        usage = replace(
            reply.usage or Usage(input_tokens), output_tokens=count_output(reply.output)
        )
    cost, total = reply.cost_usd, sum((used for _, used in reply.bill.passes), usage)
    if cost is None and (total.total or reply.bill.extras):
        cost, is_whole = cost_of_bill(route, usage, reply.bill)
        estimated |= not is_whole
    elif cost is None:
        cost = 0.0
    budget.charge(total.total, cost)
    return Attempt(route.provider, route.model, status, total, cost, estimated)


def _highest_cost(route: Route, bill: Bill, input_tokens: int, output_tokens: int) -> float | None:
    """Writing to a cache can be dearer than plain input, and a vendor may ignore cheaper terms."""
    costs = [
        cost_of_bill(
            route, Usage(input_tokens, output_tokens, cache_write_tokens=written), each
        ).usd
        for written in (0, input_tokens)
        for each in ([bill, Bill()] if bill.terms else [bill])
    ]
    return max((cost for cost in costs if cost is not None), default=None)
