"""The fields at the top of a Markdown note, in YAML or TOML."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from agentdb.base.parsing import parse_yaml
from agentdb.base.records import Json, json_object, nested_too_deeply
from agentdb.errors import UsageError

FRONT_MATTER = re.compile(
    r"(?:---[ \t]*\n(.*?)^(?:---|\.\.\.)|\+\+\+[ \t]*\n(.*?)^\+\+\+)[ \t]*$\n?",
    re.DOTALL | re.MULTILINE,
)
_WORDS = {"true": True, "false": False, "null": None}
_MAX_CHARS = 65_536


def fields_of(text: str) -> Json:
    """Raises ValueError, with the reason, where there is front matter that cannot be read."""
    if not (front := FRONT_MATTER.match(text)):
        return {}
    if front.end() > _MAX_CHARS:
        raise ValueError(f"it is over {_MAX_CHARS:,} characters")
    try:
        if front[1] is None:
            fields = msgspec.toml.decode(front[2])
        else:  # a few aliases can stand for gigabytes
            fields = parse_yaml(front[1], first_line=2, unquoted=_typed, aliases=False)
        if nested_too_deeply(fields):
            raise RecursionError
        # Anything but fields is mere text between two rules.
        return json_object(fields, "front matter") if isinstance(fields, dict) else {}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (msgspec.MsgspecError, UsageError) as error:
        raise ValueError(str(error).rstrip(".")) from None


def _typed(text: str) -> Any:
    """A number only if it would be written the same again, so 01234 and 1.10 stay text."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(number := kind(text)) == text and text[-1].isdigit():
                return number
    return _WORDS.get(text.lower(), text)
