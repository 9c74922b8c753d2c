"""Read JSON lines as people save them, one at a time. A bad line spoils no other."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from agentdb.errors import UsageError
from agentdb.files import sniff_encoding


class Line(NamedTuple):
    number: int
    value: Any
    problem: str | None = None


def read_lines(path: Path, max_bytes: int) -> Iterator[Line]:
    """Blank lines are passed over. Raises UsageError for a binary file."""
    with path.open("rb") as raw:
        encoding = sniff_encoding(raw.read(1 << 20))
    if encoding is None:
        raise UsageError("it is binary")
    with path.open(encoding=encoding, errors="replace") as file:
        for number, line in enumerate(_bounded(file, max_bytes), 1):
            if line is None:
                yield Line(number, None, f"it is over {max_bytes:,} bytes (limits.fileBytes)")
            elif line := line.strip().lstrip("\ufeff").rstrip("\x1a"):
                try:
                    yield Line(number, json.loads(line, strict=False))
                except (ValueError, RecursionError):
                    yield Line(number, None, "it is not valid JSON")


def _bounded(file: TextIO, limit: int) -> Iterator[str | None]:
    while line := file.readline(limit + 1):
        too_long = len(line.rstrip("\n")) > limit
        while too_long and line and not line.endswith("\n"):
            line = file.readline(1 << 20)
        yield None if too_long else line
