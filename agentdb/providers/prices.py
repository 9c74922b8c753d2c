"""What a usage costs: by the config's price, or else by genai-prices, which is slow to import."""

from collections import Counter
from functools import cache
from typing import Any, NamedTuple

from agentdb.base.records import Usage
from agentdb.host.settings import Price
from agentdb.providers.vendors import LOCAL, Route
from agentdb.wire.billing import Bill

_FORMAT_OWNERS = ("openai", "anthropic", "google")
# Tools that a vendor runs and bills for, which show only in a reply's output.
_TOOL_UNITS = {"web_search_call": "web_searches", "file_search_call": "storage_searches"}


class Cost(NamedTuple):
    usd: float | None
    is_whole: bool = True  # if not, a part of the bill has no known price, and is left out


def cost_of(route: Route, usage: Usage) -> float | None:
    """None where the price is unknown."""
    return cost_of_bill(route, usage, Bill()).usd


def cost_of_bill(route: Route, usage: Usage, bill: Bill) -> Cost:
    if route.provider == LOCAL:
        return Cost(0.0)
    if route.price:
        return _by_the_config(route.price, route.model, usage, bill)
    price_list = route.vendor.price_list
    if not _is_listed(price_list, route.model):
        return Cost(None)
    costs = [_by_the_list(price_list, route.model, usage, bill)]
    for named, used in bill.passes:  # each by itself, since a long prompt has its own rate
        model = named if named and _is_listed(price_list, named) else route.model
        cost = _by_the_list(price_list, model, used, Bill(bill.terms))
        costs.append(Cost(cost.usd, cost.is_whole and named in (None, model)))
    return Cost(sum(cost.usd or 0 for cost in costs), all(cost.is_whole for cost in costs))


@cache
def listed_window(price_list: str | None, model: str) -> int | None:
    listed = _listed(price_list, model, {}, {})
    return listed.model.context_window if listed else None


def _by_the_config(price: Price, model: str, usage: Usage, bill: Bill) -> Cost:
    usage = sum((used for _, used in bill.passes), usage)
    read = price.input if price.cache_read is None else price.cache_read
    written = price.input if price.cache_write is None else price.cache_write
    fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
    millionths = (
        fresh * price.input
        + usage.cached_tokens * read
        + usage.cache_write_tokens * written
        + usage.output_tokens * price.output
    )
    has_more = (
        bill.extras
        or bill.unusual_terms
        or usage.cache_write_1h_tokens
        or any(named not in (None, model) for named, _ in bill.passes)
    )
    is_free = not (price.input or price.output)
    return Cost(round(millionths / 1e6, 12), is_free or not has_more)


def _by_the_list(price_list: str | None, model: str, usage: Usage, bill: Bill) -> Cost:
    counts = _counts(usage)
    units: Counter[str] = Counter()
    is_whole = True
    for path, amount in bill.extras.items():
        if (unit := _units_by_path().get(path)) and unit not in counts:
            units.update({unit: amount})
        else:
            is_whole = False
    try:
        listed = _listed(price_list, model, {**counts, **units}, bill.terms)
    except (ValueError, ArithmeticError):  # the figures contradict each other, or overlap
        listed, is_whole = _listed(price_list, model, counts, bill.terms), False
    # Tokens of a kind that has no rate of its own cost the same as others. No other unit does.
    rates = [name for name, rate in vars(listed.model_price).items() if rate is not None]
    for unit in units:
        is_whole &= unit.endswith("_tokens") or any(rate.startswith(unit) for rate in rates)
    for term in bill.unusual_terms:
        others = {name: value for name, value in bill.terms.items() if name != term}
        is_whole &= _listed(price_list, model, {}, others).model_price != listed.model_price
    return Cost(float(listed.total_price), is_whole)


def _counts(usage: Usage) -> dict[str, float]:
    """Some vendors report a part that is larger than its whole, which genai-prices refuses."""
    cached = min(usage.cached_tokens, usage.input_tokens)
    written = min(usage.cache_write_tokens, usage.input_tokens - cached)
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": cached,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": min(usage.cache_write_1h_tokens, written),
        "output_reasoning_tokens": min(usage.reasoning_tokens, usage.output_tokens),
    }


@cache
def _units_by_path() -> dict[str, str]:
    """The unit that genai-prices makes of each field of a usage."""
    from genai_prices.data import providers

    def dotted(path: Any) -> str:
        if isinstance(path, str):
            return path
        steps = (s if isinstance(s, str) else getattr(s.match, "equals", "") for s in path)
        return ".".join(steps).removesuffix(".tokenCount")

    return _TOOL_UNITS | {
        dotted(mapping.path): mapping.dest
        for provider in providers
        if provider.id in _FORMAT_OWNERS
        for extractor in provider.extractors or ()
        for mapping in extractor.mappings
    }


@cache
def _is_listed(price_list: str | None, model: str) -> bool:
    """A search that fails is slow, so it is made once."""
    return _listed(price_list, model, {}, {}) is not None


def _listed(
    price_list: str | None, model: str, counts: dict[str, float], terms: dict[str, str]
) -> Any:
    if price_list is None:
        return None
    import genai_prices

    usage = genai_prices.Usage(**counts)
    try:
        return genai_prices.calc_price(usage, model, provider_id=price_list, price_context=terms)
    except LookupError:
        return None
