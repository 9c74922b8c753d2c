"""How a model is asked to answer. A run's settings go over its agent's and its provider's."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from agentdb.base.records import Record, json_object
from agentdb.base.roles import DataObject, Name, Text
from agentdb.errors import UsageError
from agentdb.host.settings_file import suggest

CHOICES = ("auto", "none", "required")  # any other `tool_choice` names a tool
# Budgets, streaming and the record rest on these.
_OWN_FIELDS = (
    *("model", "messages", "input", "instructions", "system", "tools", "stream"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)


class Settings(Record, frozen=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: tuple[Text, ...] | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    reasoning_effort: Name | None = None
    tool_choice: Name | None = None  # auto, none, required or a tool's name
    extra_body: DataObject | None = None

    def __or__(self, other: "Settings") -> "Settings":
        return msgspec.structs.replace(self, **other.given) if other.given else self

    @property
    def given(self) -> dict[str, Any]:
        return {n: v for n, v in msgspec.structs.asdict(self).items() if v is not None}


def settings_from(given: Mapping[str, Any] | None) -> Settings:
    fields, known = json_object(given, "settings"), list(Settings.__struct_fields__)
    for name in sorted(fields.keys() - known):
        raise UsageError(f'"{name}" is no setting. {suggest(name, known)} Others go in extra_body.')
    for name in (name for name in fields if fields[name] is None and given and given[name]):
        raise UsageError(f"The setting {name} must be a finite number.")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        settings = msgspec.convert(fields, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"The settings are not valid: {str(error).replace('`$.', '`')}.") from None
    for name in sorted((settings.extra_body or {}).keys() & _OWN_FIELDS):
        raise UsageError(f'extra_body cannot set "{name}", since agentdb sets that itself.')
    return settings
