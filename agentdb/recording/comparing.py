"""Reduce a call to what decides its answer, and show how two calls differ."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from agentdb.base.records import Json, as_json, each_string
from agentdb.errors import UsageError
from agentdb.recording.bodies import ProgramRequest, without_files
from agentdb.redact import Audience, Vault
from agentdb.redact.redactor import without_surrogates
from agentdb.runs.exchanges import Rebuilt

FUNCTION = "function"  # in place of an API: the call of a recorded function

_IDLE_FIELDS = frozenset(
    (
        *("stream", "stream_options", "store", "service_tier", "keep_alive", "cache_control"),
        *("user", "metadata", "client_metadata", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )
)
_IDLE_IN_A_MESSAGE = frozenset(("id", "call_id", "tool_call_id", "tool_use_id", "cache_control"))
_BLOCK_LISTS = ("content", "tool_calls", "system", "tools", "parts")
_BLOCKS = ("functionCall", "functionResponse")
_DIFF_LINES, _LINE_CHARS = 60, 200


class ReducedCall(NamedTuple):
    """A call without what does not decide its answer, such as ids. Each piece is JSON."""

    api: str
    fields: tuple[bytes, ...]
    messages: tuple[bytes, ...] = ()

    @property
    def pieces(self) -> tuple[bytes, ...]:
        return self.fields + self.messages


class Reducer:
    """Makes a `ReducedCall`. It works on each piece once, as requests repeat earlier ones."""

    def __init__(
        self, vault: Vault, ignore: Iterable[str], neutral: Callable[[str], str] = str
    ) -> None:
        """`neutral` takes out of a text what differs from one machine to the next."""
        self._vault = vault
        self._neutral = neutral
        self._ignored = list(map(_compiled, ignore))
        self._done: dict[tuple[bytes | int, bool], bytes] = {}

    def of_request(self, request: ProgramRequest) -> ReducedCall:
        return self._reduce(request.api, request.field_objects, request.messages)

    def of_record(self, rebuilt: Rebuilt) -> ReducedCall:
        """Keep `rebuilt`: its items are known by their identity."""
        return self._reduce(rebuilt.exchange.api, rebuilt.fields, rebuilt.messages)

    def of_function(self, name: str, arguments: Json) -> ReducedCall:
        return ReducedCall(FUNCTION, (self._encoded(name), self._encoded({"arguments": arguments})))

    def redacted(self, reduced: ReducedCall) -> ReducedCall:
        """The call as it may be shown in a message."""

        def each(pieces: tuple[bytes, ...]) -> tuple[bytes, ...]:
            values = (piece and self._vault.value(msgspec.json.decode(piece)) for piece in pieces)
            return tuple(value and msgspec.json.encode(value) for value in values)

        return ReducedCall(reduced.api, each(reduced.fields), each(reduced.messages))

    def _reduce(self, api: str, fields: Sequence[Any], messages: Sequence[Any]) -> ReducedCall:
        kept = sorted(filter(None, (self._piece(field, is_field=True) for field in fields)))
        return ReducedCall(
            api, tuple(kept), tuple(self._piece(m, is_field=False) for m in messages)
        )

    def _piece(self, piece: Any, *, is_field: bool) -> bytes:
        key = (piece if isinstance(piece, bytes) else id(piece), is_field)
        if key not in self._done:
            value = without_files(piece, {}) if isinstance(piece, bytes) else piece
            value = _without_idle(value, _IDLE_FIELDS if is_field else _IDLE_IN_A_MESSAGE)
            self._done[key] = self._encoded(value) if value else b""
        return self._done[key]

    def _encoded(self, value: Any) -> bytes:
        value = self._vault.restored(as_json(value), Audience.PROGRAM)
        return msgspec.json.encode(each_string(value, self._with_gaps), order="sorted")

    def _with_gaps(self, text: str) -> str:
        text = without_surrogates(text)
        for pattern in self._ignored:
            text = pattern.sub("[ignored]", text)
        return self._neutral(text)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UsageError(f'"{pattern}" is no regular expression: {error}.') from None


def _without_idle(item: Any, idle: frozenset[str]) -> Any:
    """Drop idle fields only where the protocol has them: an id in a tool's arguments counts."""
    if not isinstance(item, dict) or item.get("type") == "item_reference":
        return item
    return {
        name: [_without_idle(block, _IDLE_IN_A_MESSAGE) for block in value]
        if name in _BLOCK_LISTS and isinstance(value, list)
        else _without_idle(value, _IDLE_IN_A_MESSAGE)
        if name in _BLOCKS
        else value
        for name, value in item.items()
        if name not in idle and value is not None
    }


def distance(left: ReducedCall, right: ReducedCall) -> tuple[bool, int]:
    return left.api != right.api, len(set(left.pieces) ^ set(right.pieces))


def difference(recorded: ReducedCall, now: ReducedCall) -> str:
    lines = list(difflib.unified_diff(_lines(recorded), _lines(now), "recorded", "now", n=2))
    removed = [line for line in lines[2:] if line.startswith("-")]
    added = [line for line in lines[2:] if line.startswith("+")]
    shown = [
        _where_it_differs(line.rstrip("\n"), added if line.startswith("-") else removed)
        for line in lines[:_DIFF_LINES]
    ]
    if len(lines) > _DIFF_LINES:
        shown.append(f"... and {len(lines) - _DIFF_LINES:,} more lines")
    return "\n".join(shown)


def _lines(reduced: ReducedCall) -> list[str]:
    lines = [f"api: {reduced.api}"]
    for field in reduced.fields:
        lines += _outline(msgspec.json.decode(field), "")
    for message in filter(None, reduced.messages):
        lines += ["message:", *_outline(msgspec.json.decode(message), "  ")]
    return lines


def _outline(value: Any, indent: str, label: str = "") -> Iterator[str]:
    """One value a line, and a text's own lines apart, so that a diff stays small."""
    if isinstance(value, dict | list) and value:
        if label:
            yield indent + label
            indent += "  "
        pairs = value.items() if isinstance(value, dict) else enumerate(value, 1)
        for name, item in pairs:
            name = name if isinstance(value, dict) else "item"
            yield from _outline(item, indent, f"{name}:")
    elif isinstance(value, str) and "\n" in value:
        yield from [indent + label, *(f"{indent}  {line}" for line in value.split("\n"))]
    else:
        text = msgspec.json.encode(value).decode()
        yield indent + f"{label} {text}".lstrip()


def _where_it_differs(line: str, others: list[str]) -> str:
    """Cut a long line to the part where it first differs from its like on the other side."""
    if len(line) <= _LINE_CHARS:
        return line
    same = max((_common_start(line[1:], other[1:]) for other in others), default=0)
    start = max(same - _LINE_CHARS // 3, 0) if line[0] in "+-" else 0
    part, rest = line[1 + start :][:_LINE_CHARS], line[1 + start + _LINE_CHARS :]
    return f"{line[0]}{'...' if start else ''}{part}{'...' if rest else ''}"


def _common_start(left: str, right: str) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))
