"""A call's attempts: what each may cost and did cost, for our own calls and recorded ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from agentdb.base.cancel import Cancel
from agentdb.base.records import Attempt, Usage
from agentdb.providers.budget import Allowance, Budget
from agentdb.providers.vendors import LOCAL, Route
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
    budget: Budget, route: Route, input_tokens: int, max_output: int
) -> AbstractContextManager[Allowance]:
    """Hold the most that an attempt can cost, or raise BudgetExhausted. `settle` in the block."""
    return budget.reserve(input_tokens, max_output, cache(partial(_highest_cost, route)))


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
    cost = reply.cost_usd
    if cost is None:
        cost = cost_of(route, usage) if usage.total else 0.0
    budget.charge(usage.total, cost)
    return Attempt(route.provider, route.model, status, usage, cost, estimated)


def cost_of(route: Route, usage: Usage) -> float | None:
    """By the entry's price, else by genai-prices. None where neither knows."""
    if route.provider == LOCAL:
        return 0.0
    if price := route.price:
        read = price.input if price.cache_read is None else price.cache_read
        written = price.input if price.cache_write is None else price.cache_write
        fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        millionths = (
            fresh * price.input
            + usage.cached_tokens * read
            + usage.cache_write_tokens * written
            + usage.output_tokens * price.output
        )
        return round(millionths / 1e6, 12)
    if not _is_listed(route.vendor.price_list, route.model):
        return None
    return float(_listed(route.vendor.price_list, route.model, usage).total_price)


def _highest_cost(route: Route, input_tokens: int, output_tokens: int) -> float | None:
    """The most that a call can cost: writing to a cache can be dearer than plain input."""
    costs = [
        cost_of(route, Usage(input_tokens, output_tokens, cache_write_tokens=written))
        for written in (0, input_tokens)
    ]
    return max((cost for cost in costs if cost is not None), default=None)


@cache
def _is_listed(price_list: str | None, model: str) -> bool:
    """A search that fails is slow, so it is made once."""
    return _listed(price_list, model, Usage()) is not None


@cache
def listed_window(price_list: str | None, model: str) -> int | None:
    listed = _listed(price_list, model, Usage())
    return listed.model.context_window if listed else None


def _listed(price_list: str | None, model: str, usage: Usage) -> Any:
    if price_list is None:
        return None
    import genai_prices

    cached = min(usage.cached_tokens, usage.input_tokens)
    written = min(usage.cache_write_tokens, usage.input_tokens - cached)
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=written,
        cache_write_1h_tokens=min(usage.cache_write_1h_tokens, written),
    )
    try:
        return genai_prices.calc_price(counts, model, provider_id=price_list)
    except LookupError:
        return None
