"""Read a typed answer."""

import re
from typing import Any

import msgspec

from agentdb.base.records import nested_too_deeply
from agentdb.base.shapes import Mismatch, Shape

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL | re.IGNORECASE)


def read_output(answer: str, shape: Shape | None) -> Any:
    """Its JSON, of that shape if one is given. Raises Mismatch."""
    fenced = _FENCED.fullmatch(answer.strip())
    try:
        data = msgspec.json.decode(fenced[1] if fenced else answer)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Mismatch(f"it is not one JSON value ({error})") from error
    if nested_too_deeply(data):
        raise Mismatch("it is nested too deeply")
    return shape.convert(data) if shape else data
