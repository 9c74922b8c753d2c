"""The values that cross layers, such as messages and usage, and how any value becomes JSON."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from agentdb.base.roles import Name, Ours, Role, Text, unless
from agentdb.errors import UsageError

Json = dict[str, Any]
MAX_NESTING = 100
PDF = "application/pdf"
_SCHEMA_STRUCTURE = ("type", "required", "format", "$ref", "$schema")


class NoJsonError(TypeError):
    """`plain` knows no data of that object."""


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
    """The data of an object that msgspec does not know. It is the `enc_hook` of every encoder."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(mode="json", by_alias=True)
    if hasattr(value, "to_json") and hasattr(value, "index"):  # pandas
        rows = value if type(value.index).__name__ == "RangeIndex" else value.reset_index()
        text = rows.to_json(orient="records", date_format="iso", double_precision=15)
        return msgspec.json.decode(text)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # a mapping, or a database's row
        return dict(value)
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    raise NoJsonError(f"a {type(value).__name__} cannot be stored")


def to_json(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=plain)


def as_json(value: Any) -> Any:
    """The dicts, lists and scalars that `to_json` would write."""
    return each_string(msgspec.to_builtins(value, enc_hook=plain), str)


def json_object(value: Mapping[str, Any] | None, what: str) -> Json:
    """A caller's mapping, checked, and as it will read once it is stored."""
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"The {what} must be a mapping.")
    if nested_too_deeply(value):
        raise UsageError(f"The {what} is nested deeper than {MAX_NESTING} levels.")
    try:
        return dict(msgspec.json.decode(to_json(value or {})))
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
    name: Ours
    description: Text
    parameters: Annotated[Json, Role.SCHEMA]


class ToolCall(Record, frozen=True):
    id: Ours
    name: Text  # a model may call one that does not exist
    arguments: Annotated[Json | str, Role.DATA]  # the model's own text, if that was no JSON object


class Reasoning(Record, frozen=True):
    """Opaque blocks that go back to the model that made them, and to no other."""

    author: str
    blocks: list[Json]
    tied_to_history: bool = False  # the vendor rejects them once earlier messages change
    tokens: int | None = None  # as the vendor counted it. Its length says little: it is encrypted


class Attached(Record, frozen=True):
    """An attachment. A text is held here, and the bytes of any other under their digest."""

    name: Text
    media_type: Annotated[Text, unless(r"(image|text)/[a-z]+", PDF)]
    size: int
    digest: Ours | None = None
    tokens: int = 0  # an estimate of what the bytes count as in a prompt
    text: Text | None = None

    @property
    def label(self) -> str:
        return self.name or f"an attachment of the type {self.media_type}"


class Message(Record, frozen=True):
    role: Literal["user", "assistant", "tool"]
    text: Text = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: Annotated[Reasoning | None, Role.SIGNED] = None
    call_id: Ours = ""  # with `tool` and `is_error`: the call that a result answers
    tool: Text = ""
    is_error: bool = False
    attachments: tuple[Attached, ...] = ()  # images and PDFs; a text's words are in `text`
    is_earlier: bool = False  # a call or a result from an earlier turn of the conversation


Stop = Literal["end", "length", "abstained"]


class Completion(msgspec.Struct, frozen=True):
    """A model's reply, and why it ended."""

    message: Message
    stop: Stop = "end"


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


class Attempt(Record, frozen=True):
    """One try at one model. It holds no free text, so it can live in an entry's facts."""

    provider: Name
    model: Name
    status: Ours  # "ok", "skipped", "interrupted" or a fault's kind
    usage: Usage
    cost_usd: float | None
    estimated: bool  # the provider reported no usage, or some that has no known price
    without_tools: bool = False


class Spend(msgspec.Struct):
    usd: float = 0.0
    tokens: int = 0
    turns: int = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(self.usd + other.usd, self.tokens + other.tokens, self.turns + other.turns)

    def __sub__(self, other: "Spend") -> "Spend":
        return Spend(self.usd - other.usd, self.tokens - other.tokens, self.turns - other.turns)


def each_string(value: Any, change: Callable[[str], str], depth: int = 2 * MAX_NESTING) -> Any:
    """A copy of JSON data with its strings changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth == 0:
        raise UsageError("The data is nested too deeply to store.")
    if isinstance(value, dict):
        return {change(str(k)): each_string(item, change, depth - 1) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [each_string(item, change, depth - 1) for item in value]
    return value


def each_description(schema: Any, change: Callable[[str], object]) -> Any:
    """A copy of a JSON Schema with its prose and its values changed, and its structure kept."""
    if isinstance(schema, dict):
        return {
            key: value
            if key in _SCHEMA_STRUCTURE and not isinstance(value, dict)
            else each_description(value, change)
            for key, value in schema.items()
        }
    if isinstance(schema, list | tuple):
        return [each_description(item, change) for item in schema]
    return change(schema) if isinstance(schema, str) else schema


def as_list(value: Any) -> list[Any]:
    """One string or path is one item, not a list of its letters."""
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """In text, data or a struct. What does not change stays the same object."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, msgspec.Struct):
        old: Iterable[Any] = msgspec.structs.astuple(value)
    elif isinstance(value, dict):
        old = list(value.items())
    elif isinstance(value, list | tuple):
        old = value
    else:
        return value
    new = [with_strings(item, change) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, msgspec.Struct):
        return replace(value, **dict(zip(value.__struct_fields__, new, strict=True)))
    return type(value)(new)
