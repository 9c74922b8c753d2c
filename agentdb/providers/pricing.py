"""What a call costs, and how large a model's window is."""

from functools import cache
from typing import Any

from agentdb.base.records import Usage
from agentdb.providers.vendors import LOCAL, Route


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
    listed = _listed(route.vendor.price_list, route.model, usage)
    return float(listed.total_price) if listed else None


def highest_cost(route: Route, input_tokens: int, output_tokens: int) -> float | None:
    """The most that a call can cost: writing to a cache can be dearer than plain input."""
    costs = [
        cost_of(route, Usage(input_tokens, output_tokens, cache_write_tokens=written))
        for written in (0, input_tokens)
    ]
    return max((cost for cost in costs if cost is not None), default=None)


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
