"""Read a suite of tasks from JSON or YAML."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, field

from agentdb.errors import ConfigError
from agentdb.host.settings import convert_known, read_json_or_yaml

Metric = Literal["faithfulness", "relevance", "context_recall", "answer_correctness"]
Text = Annotated[str, Meta(pattern=r"\S")]


class Assertions(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    contains: Text | tuple[Text, ...] = ()
    tool_called: Text | tuple[Text, ...] = ()
    cost_at_most: Annotated[float, Meta(ge=0)] | None = None


class Case(msgspec.Struct, frozen=True, rename="camel"):
    input: Text
    expected_output: Text
    tags: str | tuple[str, ...] = ()
    difficulty: str | None = None
    assertions: Assertions = field(default_factory=Assertions)


class Suite(msgspec.Struct, frozen=True):
    name: Text
    tasks: Annotated[tuple[Case, ...], Meta(min_length=1)]
    description: str = ""
    metrics: tuple[Metric, ...] = get_args(Metric)
    sources: str | tuple[str, ...] = ()


def read_suite(path: Path, notice: Callable[[str], None]) -> tuple[Suite, list[Path]]:
    """The suite, and its sources, which it names relative to itself."""

    def warn(message: str) -> None:
        if message.endswith('"assertions".') and re.search(r'\.ass\w*" is', message):
            raise ConfigError(message.replace("is ignored", "would switch checks off"))
        notice(message)

    suite = convert_known(read_json_or_yaml(path), Suite, str(path), warn)
    return suite, [path.parent / source for source in listed(suite.sources)]


def listed(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value
