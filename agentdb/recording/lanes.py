"""Tell a program's agents apart, by what each is told."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from agentdb.recording.bodies import ProgramRequest
from agentdb.redact import PLACEHOLDER
from agentdb.wire.messages import read_request
from agentdb.wire.streams import decoded

_FIRST_MESSAGES = 3  # a system prompt is among them, if it is no field
_VARIES = re.compile(rf"{PLACEHOLDER.pattern}|(?<!\S)\S*?\d[^\s\d]*\d\S*")  # times, counts and ids


class Lanes:
    """Numbers them from 1. Without a system prompt, an agent is known by its tools."""

    def __init__(self, neutral: Callable[[str], str]) -> None:
        """`neutral` redacts a text, and takes the names of folders out of it."""
        self._neutral = lru_cache(64)(lambda text: _VARIES.sub("", neutral(text)))
        self._decoded = lru_cache(256)(decoded)
        self._numbers: dict[object, int] = {}

    def of_request(self, request: ProgramRequest) -> int:
        fields = {name: self._decoded(value) for name, value in request.fields.items()}
        return self.of(fields, list(map(self._decoded, request.messages[:_FIRST_MESSAGES])))

    def of(self, fields: dict[str, Any], messages: list[Any]) -> int:
        told = read_request(fields, messages[:_FIRST_MESSAGES], {})
        key = self._neutral(told.system) or frozenset(tool.name for tool in told.tools)
        return self._numbers.setdefault(key, len(self._numbers) + 1)
