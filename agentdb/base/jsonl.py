"""Read JSON lines as people save them, one at a time. A few bad lines spoil no other."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from agentdb.base.files import sniff_encoding
from agentdb.errors import UsageError

_ASIDES = ("#", "//", "```")
_MANY_BAD_LINES = 1000


class Line(NamedTuple):
    number: int
    value: Any
    problem: str | None = None


def read_lines(path: Path, max_bytes: int) -> Iterator[Line]:
    """Blank lines and comments are passed over. One JSON list gives its items, numbered as lines.

    Raises UsageError for a binary file, and as soon as the file proves to be `mostly_bad`.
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
    good, bad, first_problem = 0, 0, ""
    with path.open(encoding=encoding, errors="replace") as file:
        for line in _lines(file, max_bytes):
            if line.problem:
                bad, first_problem = bad + 1, first_problem or f"line {line.number}: {line.problem}"
            else:
                good += 1
            if mostly_bad(good, bad):
                raise UsageError(
                    f"it is not JSON lines: {bad:,} of its first {line.number:,} lines cannot be "
                    f"read. The first is {first_problem}"
                )
            yield line


def mostly_bad(good: int, bad: int) -> bool:
    """So many bad lines, and over nine in ten so far, that this must be the wrong file."""
    return bad >= _MANY_BAD_LINES and bad > 9 * good


def _lines(file: TextIO, max_bytes: int) -> Iterator[Line]:
    for number, line in enumerate(_bounded(file, max_bytes), 1):
        if line is None:
            yield Line(number, None, f"it is over {max_bytes:,} bytes (limits.fileBytes)")
        elif (line := line.strip().lstrip("\ufeff").rstrip("\x1a")) and not line.startswith(
            _ASIDES
        ):
            yield _parsed(number, line)


def _parsed(number: int, line: str) -> Line:
    try:
        with suppress(ValueError):
            return Line(number, json.loads(line, strict=False))
        mended = re.sub(r",(\s*})$", r"\1", line.removesuffix(","))
        if mended != line:
            with suppress(ValueError):
                return Line(number, json.loads(mended, strict=False))
    except RecursionError:
        return Line(number, None, "it is nested too deeply")
    return Line(number, None, "it is not valid JSON")


def _bounded(file: TextIO, limit: int) -> Iterator[str | None]:
    while line := file.readline(limit + 1):
        too_long = len(line.rstrip("\n")) > limit
        while too_long and line and not line.endswith("\n"):
            line = file.readline(1 << 20)
        yield None if too_long else line
