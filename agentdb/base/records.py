"""The values that cross layers: provider-neutral messages, usage, and ids."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from agentdb.errors import UsageError

Json = dict[str, Any]
MAX_NESTING = 100


def new_id() -> str:
    """Random from the first digit on, so that a short prefix is unique."""
    return os.urandom(12).hex()


def nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = {id(v): v for v in level if isinstance(v, Mapping | list | tuple)}.values()
        if not containers:
            return False
        level = [x for c in containers for x in (c.values() if isinstance(c, Mapping) else c)]
    return True


def plain(value: Any) -> Any:
    """An `enc_hook` for what callers pass as text, but msgspec refuses: paths, kinds of `str`."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def json_object(value: Mapping[str, Any] | None, what: str) -> Json:
    """A caller's mapping as plain JSON data."""
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"The {what} must be a mapping.")
    if nested_too_deeply(value):
        raise UsageError(f"The {what} is nested deeper than {MAX_NESTING} levels.")
    try:
        return dict(msgspec.json.decode(msgspec.json.encode(dict(value or {}), enc_hook=plain)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The {what} is not JSON: {error}.") from error


def sum_costs(costs: Iterable[float | None]) -> float | None:
    """One unknown cost makes the sum unknown."""
    total = 0.0
    for cost in costs:
        if cost is None:
            return None
        total += cost
    return round(total, 12)


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A value that is stored in payloads. Its defaults are left out, so they can never change."""


class ToolSpec(Record, frozen=True):
    name: str
    description: str
    parameters: Json


class ToolCall(Record, frozen=True):
    id: str
    name: str
    arguments: Json | str  # the model's own text, where that was no JSON object


class Reasoning(Record, frozen=True):
    """Opaque blocks that go back to the model that made them, and to no other."""

    author: str
    blocks: list[Json]
    tied_to_history: bool = False  # the vendor rejects them once earlier messages change


class Message(Record, frozen=True):
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: Reasoning | None = None
    call_id: str = ""  # with `tool` and `is_error`: the call that a result answers
    tool: str = ""
    is_error: bool = False


class Usage(msgspec.Struct, frozen=True):
    """Input includes cached and cache-written tokens; output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Usage(*(a + b for a, b in pairs))
