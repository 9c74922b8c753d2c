"""Rebuild what another program sent and got, from the parts that each of its steps added.

docs/file-format.md describes how they are stored.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agentdb.base.records import Attached, Json
from agentdb.journal import Entry
from agentdb.journal.kinds.entry import DamagedEntryError
from agentdb.journal.kinds.steps import Exchange, ModelEntry, Part, ToolEntry
from agentdb.wire.messages import read_request
from agentdb.wire.requests import Request

TEXT_OF_STEP = "$step"
_LIKE_THE_MARK = re.compile(r"\$+step")


class Rebuilt(NamedTuple):
    """A recorded call in full. Calls share the items they have in common, so change none."""

    exchange: Exchange
    fields: list[Json]  # each is an object of one field
    messages: list[Any]
    reply: list[Json]  # likewise


def exchanges_in(steps: Sequence[Entry]) -> dict[int, Rebuilt]:
    """Each recorded call of a model, by the number of its step."""
    found: dict[int, Rebuilt] = {}
    texts: dict[int, str] = {}

    def joined(parts: Sequence[Part], name: str) -> list[Any]:
        items: list[Any] = []
        for part in parts:
            if part.step is None:
                items += (_with_texts(item, texts) for item in part.new)
            else:
                items += getattr(found[part.step], name)[part.start : part.start + part.count]
        return items

    for number, step in enumerate(steps):
        texts[number] = text_of(step)
        if isinstance(step, ModelEntry) and (exchange := step.payload.exchange):
            try:
                lists = (joined(getattr(exchange, name), name) for name in Rebuilt._fields[1:])
                found[number] = Rebuilt(exchange, *lists)
            except (LookupError, TypeError):
                raise DamagedEntryError(step.seq) from None
    return found


def request_of(rebuilt: Rebuilt, files: Mapping[str, Attached]) -> Request:
    """`files` are the run's attachments, by digest."""
    return read_request(merged(rebuilt.fields), rebuilt.messages, files)


def text_of(step: Entry) -> str:
    if isinstance(step, ModelEntry):
        return step.message.text
    return step.payload.output.text if isinstance(step, ToolEntry) else ""


def merged(fields: Iterable[Json]) -> Json:
    return {name: value for field in fields for name, value in field.items()}


def with_marks(value: Any, step_with: Callable[[str], int | None]) -> Any:
    """A copy in which a text that some step holds already is a reference to that step."""
    if isinstance(value, str):
        return value if (step := step_with(value)) is None else {TEXT_OF_STEP: step}
    if isinstance(value, list):
        return [with_marks(item, step_with) for item in value]
    if isinstance(value, dict):
        return {
            f"${key}" if _LIKE_THE_MARK.fullmatch(key) else key: with_marks(item, step_with)
            for key, item in value.items()
        }
    return value


def _with_texts(value: Any, texts: dict[int, str]) -> Any:
    if isinstance(value, list):
        return [_with_texts(item, texts) for item in value]
    if not isinstance(value, dict):
        return value
    if TEXT_OF_STEP in value:
        return texts[value[TEXT_OF_STEP]]
    return {
        key[1:] if _LIKE_THE_MARK.fullmatch(key) else key: _with_texts(item, texts)
        for key, item in value.items()
    }
