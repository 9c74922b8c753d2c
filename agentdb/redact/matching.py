"""Compare what the file recorded, which is redacted, with what a program produces today."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from agentdb.base.compat import lazy
from agentdb.redact.placeholders import PLACEHOLDER, fingerprint_in, label_in
from agentdb.redact.redactor import Redactor

_AROUND_PLACEHOLDERS = re.compile(f"({PLACEHOLDER.pattern})")
_LONGEST_VALUE = 20_000  # a private key is shorter
_MOST_READINGS = 32  # of one text, that are followed at once
# What a value must look like, where no key is at hand to tell which value it was.
_SHAPES = {
    "email": re.compile(r"[^\s@]+@[^\s@]+"),
    "ip": re.compile(r"[0-9A-Fa-f:.]+"),
    "private-key": re.compile(r"-----BEGIN.+", re.DOTALL),
    "password": re.compile(r".+"),
    **dict.fromkeys(("api-key", "aws-key", "token", "query"), re.compile(r"\S+")),
}


class Matcher:
    """A placeholder holds a keyed fingerprint of its value, and so matches that value alone.

    A host without the file's key can only check that a value of the right shape stands there. It
    then notes that value in `guessed`, by its placeholder.
    """

    def __init__(self, keyed: Callable[[], tuple[Redactor | None, bool]]) -> None:
        """`keyed` gives this host's redactor, and whether its key made all of the placeholders."""
        self._load = keyed
        self.guessed: dict[str, str] = {}

    def same(self, recorded: Any, current: Any) -> bool:
        """Whether `recorded` is `current`, perhaps with parts of its strings redacted."""
        if recorded == current:
            return True
        if isinstance(recorded, dict) and isinstance(current, dict):
            return self.same(list(recorded.items()), list(current.items()))
        if isinstance(recorded, list | tuple) and isinstance(current, list | tuple):
            return len(recorded) == len(current) and all(map(self.same, recorded, current))
        if not (isinstance(recorded, str) and isinstance(current, str)):
            return False
        if not PLACEHOLDER.search(recorded):
            return False
        redactor, has_only_key = self._keyed
        if redactor and redactor.text(current) == recorded:
            return True
        if _values_for(recorded, current, self._has_fingerprint) is not None:
            return True  # the rules have changed, or a repeat was redacted
        if has_only_key or (values := _values_for(recorded, current, _has_shape)) is None:
            return False
        self.guessed |= values
        return True

    @lazy
    def _keyed(self) -> tuple[Redactor | None, bool]:
        return self._load()

    def _has_fingerprint(self, placeholder: str, value: str) -> bool:
        redactor = self._keyed[0]
        return redactor is not None and placeholder.endswith(f":{redactor.fingerprint(value)}]")


def _has_shape(placeholder: str, value: str) -> bool:
    shape = _SHAPES.get(label_in(placeholder))
    return shape is None or bool(shape.fullmatch(value))


def _values_for(
    recorded: str, current: str, accepts: Callable[[str, str], bool]
) -> dict[str, str] | None:
    """The accepted values that make `recorded` read as `current`. None if there are none."""
    first, *rest = _AROUND_PLACEHOLDERS.split(recorded)
    # By where the next value starts: the values so far, the last one first, as a linked list.
    starts: dict[int, Any] = {len(first): None} if current.startswith(first) else {}
    for number, (placeholder, following) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
        is_last = 2 * number == len(rest)
        ends = (
            (end, (placeholder, value, starts[start]))
            for start in sorted(starts)
            for value, end in _readings(current, start, following, is_last)
            if _is_the_same(placeholder, value) or accepts(placeholder, value)
        )
        starts = dict(islice(ends, _MOST_READINGS))
    if not (link := starts.get(len(current))):
        return None
    values: dict[str, str] = {}
    while link:
        placeholder, value, link = link
        values |= {} if _is_the_same(placeholder, value) else {placeholder: value}
    return values


def _is_the_same(placeholder: str, other: str) -> bool:
    """A value's label depends on what stands around it."""
    return bool(PLACEHOLDER.fullmatch(other)) and fingerprint_in(other) == fingerprint_in(
        placeholder
    )


def _readings(text: str, start: int, following: str, is_last: bool) -> Iterator[tuple[str, int]]:
    """Each value at `start` that `following` could come after, and where that ends."""
    lines = 0
    for end in range(start + 1, min(start + _LONGEST_VALUE, len(text)) + 1):
        lines += text[end - 1] == "\n"
        if not following.startswith("\n" * lines):  # a placeholder keeps its value's line ends
            return
        after = end + len(following) - lines
        if (after == len(text) or not is_last) and text.startswith(following[lines:], end):
            yield text[start:end], after
