"""What a reply says of its price, beyond its counts of plain tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agentdb.base.records import Json, Usage

# The last names of figures that a `Usage` has, that are part of one that it has, or that are free.
# Any other figure counts as an extra, so a vendor's new field is never passed over.
_PLAIN = {
    *("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens", "total_tokens"),
    *("cached_tokens", "cache_write_tokens", "num_cached_tokens", "text_tokens"),
    *("prompt_cache_hit_tokens", "prompt_cache_miss_tokens", "reasoning_tokens", "thinking_tokens"),
    *("cache_read_input_tokens", "cache_creation_input_tokens"),
    *("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens"),
    *("accepted_prediction_tokens", "rejected_prediction_tokens", "web_fetch_requests"),
    *("promptTokenCount", "candidatesTokenCount", "totalTokenCount", "thoughtsTokenCount"),
    *("cachedContentTokenCount", "toolUsePromptTokenCount", "TEXT"),
    *("queue_time", "prompt_time", "completion_time", "total_time"),
}
_TERMS = {
    **{name: name for name in ("service_tier", "speed", "inference_geo")},
    **dict.fromkeys(("serviceTier", "trafficType"), "service_tier"),
}
_USUAL_TERMS = ("default", "standard", "auto", "on_demand", "global", "not_available")
_DEEPEST = 4


@dataclass
class Bill:
    terms: dict[str, str] = field(default_factory=dict)  # such as the service tier
    extras: dict[str, float] = field(default_factory=dict)  # by their dotted paths in the usage
    # Work that the reply's usage leaves out, as a compaction, each with its model if that is named.
    passes: list[tuple[str | None, Usage]] = field(default_factory=list)

    @property
    def unusual_terms(self) -> list[str]:
        return [name for name, value in self.terms.items() if value not in _USUAL_TERMS]

    def add(self, extra: str, amount: float = 1) -> None:
        self.extras[extra] = self.extras.get(extra, 0) + amount

    def read(self, body: Json, usage: Json) -> None:
        self.terms |= terms_in(body) | terms_in(usage)
        for path, amount in _figures(usage, ()):
            if path[-1] not in _PLAIN:
                self.add(".".join(path), amount)


def terms_in(fields: Json) -> dict[str, str]:
    """Those that a request asks for, or on which a reply was given."""
    named = ((term, fields.get(name)) for name, term in _TERMS.items())
    return {term: value.lower() for term, value in named if value and isinstance(value, str)}


def _figures(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    if len(path) > _DEEPEST:
        yield path, 1
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _figures(inner, (*path, name))
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict) and "modality" in item:  # as Gemini splits a count
                yield from _figures(item.get("tokenCount"), (*path, str(item["modality"])))
            else:
                yield from _figures(item, (*path, "item"))
    elif type(value) in (int, float) and value > 0:
        yield path, value
