"""The fields at the top of a Markdown note, in YAML or TOML."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from agentdb.base.records import Json, nested_too_deeply

FRONT_MATTER = re.compile(
    r"(?:---[ \t]*\n(.*?)^(?:---|\.\.\.)|\+\+\+[ \t]*\n(.*?)^\+\+\+)[ \t]*$\n?",
    re.DOTALL | re.MULTILINE,
)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_MAX_CHARS = 65_536


def fields_of(text: str) -> Json:
    """Raises ValueError, with the reason, where there is front matter that cannot be read."""
    if not (front := FRONT_MATTER.match(text)):
        return {}
    if front.end() > _MAX_CHARS:
        raise ValueError(f"it is over {_MAX_CHARS:,} characters")
    try:
        fields = msgspec.toml.decode(front[2]) if front[1] is None else _yaml(front[1])
        if not isinstance(fields, dict):
            return {}  # text between two rules
        if nested_too_deeply(fields):
            raise RecursionError
        return dict(msgspec.json.decode(msgspec.json.encode(fields)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (msgspec.MsgspecError, TypeError) as error:
        raise ValueError(str(error)) from None


def _yaml(text: str) -> Any:
    import yaml

    try:
        if "*" in text and any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            raise ValueError("it uses aliases")  # a few of them can stand for gigabytes
        return _value_of(yaml.compose(text, yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise ValueError(getattr(error, "problem", None) or "it is not YAML") from None


def _value_of(node: Any) -> Any:
    """YAML's own rules would make false of NO, and 668 of 01234. Here text stays as written."""
    if node is None or node.id == "sequence":
        return node and list(map(_value_of, node.value))
    if node.id == "mapping":
        return {str(key.value): _value_of(value) for key, value in node.value}
    if node.style:  # it is quoted
        return node.value
    for kind in (int, float):
        with suppress(ValueError):
            if str(number := kind(node.value)) == node.value and node.value[-1].isdigit():
                return number
    return _WORDS.get(node.value.lower(), node.value)
