"""Read JSON lines as people save them, one at a time. A bad line spoils no other."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from agentdb.errors import UsageError
from agentdb.files import sniff_encoding

_ASIDES = ("#", "//", "```")


class Line(NamedTuple):
    number: int
    value: Any
    problem: str | None = None


def read_lines(path: Path, max_bytes: int) -> Iterator[Line]:
    """Blank lines and comments are passed over. Raises UsageError for a binary file.

    A file that is one JSON list gives its items, numbered as lines.
    """
    with path.open("rb") as raw:
        encoding = sniff_encoding(start := raw.read(1 << 20))
    if encoding is None:
        raise UsageError("it is binary")
    is_list = start[:1000].decode(encoding, "ignore").lstrip().startswith("[")
    if is_list and path.stat().st_size <= max_bytes:
        with suppress(ValueError, RecursionError):
            items = json.loads(path.read_text(encoding, "replace"), strict=False)
            yield from (Line(number, item) for number, item in enumerate(items, 1))
            return
    with path.open(encoding=encoding, errors="replace") as file:
        for number, line in enumerate(_bounded(file, max_bytes), 1):
            if line is None:
                yield Line(number, None, f"it is over {max_bytes:,} bytes (limits.fileBytes)")
            elif (line := line.strip().lstrip("\ufeff").rstrip("\x1a")) and not line.startswith(
                _ASIDES
            ):
                yield _parsed(number, line)


def _parsed(number: int, line: str) -> Line:
    with suppress(ValueError, RecursionError):
        return Line(number, json.loads(line, strict=False))
    with suppress(ValueError, RecursionError):
        mended = re.sub(r",(\s*})$", r"\1", line.removesuffix(","))
        return Line(number, json.loads(mended, strict=False))
    return Line(number, None, "it is not valid JSON")


def _bounded(file: TextIO, limit: int) -> Iterator[str | None]:
    while line := file.readline(limit + 1):
        too_long = len(line.rstrip("\n")) > limit
        while too_long and line and not line.endswith("\n"):
            line = file.readline(1 << 20)
        yield None if too_long else line
