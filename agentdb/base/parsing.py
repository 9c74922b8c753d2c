"""Read JSON, JSON lines and YAML as people type them."""

import json
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from agentdb.base.files import encoding_of
from agentdb.errors import UsageError

_TOP_LEVEL_FIELD = re.compile(r"^([\w-]+): +([^\s\"'\[{|>].*)$", re.MULTILINE)
_INDENT_AND_KEY = re.compile(r"^[ \t\xa0-]*(?:[\w-]+:[ \t\xa0]*)?", re.MULTILINE)
_COMMENT_STARTS = ("#", "//", "```")
_MANY_BAD_LINES = 1000


def parse_json(text: str, object_pairs_hook: Callable[[Any], Any] | None = None) -> Any:
    """It takes comments and trailing commas too. Raises ValueError or RecursionError."""
    try:
        return json.loads(text, strict=False, object_pairs_hook=object_pairs_hook)
    except json.JSONDecodeError:
        import json5  # hundreds of times slower, so it reads only what needs it

    try:
        return json5.loads(text, strict=False, object_pairs_hook=object_pairs_hook)
    except ValueError as error:
        raise ValueError(re.sub(r"^<string>:(\d+) ", r"line \1: ", str(error))) from None


def parse_yaml(
    text: str, *, first_line: int = 1, unquoted: Callable[[str], Any] = str, aliases: bool = True
) -> Any:
    """Values stay text, where YAML's own rules would make false of NO, and 668 of 01234.

    `unquoted` converts each value that stands without quotes. An empty one, or null, is None.
    Raises ValueError, which counts the text's lines from `first_line`.
    """
    import yaml

    class Loader(yaml.BaseLoader):
        def fetch_alias(self) -> None:
            if not aliases:
                raise ValueError("it uses aliases")
            super().fetch_alias()

        def construct_scalar(self, node: Any) -> Any:
            if node.style:  # it is in quotes, or a block
                return node.value
            return None if node.value in ("", "~", "null") else unquoted(node.value)

        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            keys = Counter(key.value if key.id == "scalar" else None for key, _ in node.value)
            for key, count in keys.items():
                if key is None or count > 1:
                    problem = "a key is not text" if key is None else f'"{key}" is set twice'
                    raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
            own = {key.value: self.construct_object(value, True) for key, value in node.value}
            merged = own.pop("<<", [])
            return dict(ChainMap(own, *(merged if isinstance(merged, list) else [merged])))

    # A web page's no-break spaces would become part of a key, with no error.
    text = _INDENT_AND_KEY.sub(lambda start: start[0].replace("\xa0", " "), text)
    try:
        with suppress(yaml.YAMLError):
            return yaml.load(text, Loader)
        return yaml.load(_TOP_LEVEL_FIELD.sub(_quoted_if_needed, text.replace("\t", "  ")), Loader)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (yaml.YAMLError, TypeError) as error:
        if mark := getattr(error, "problem_mark", None):
            problem = getattr(error, "problem", "")
            raise ValueError(f"line {mark.line + first_line}: {problem}") from None
        raise ValueError(str(error).partition("\n")[0]) from None


def _quoted_if_needed(field: re.Match[str]) -> str:
    """People write `description: Use when: stuck` and `files: *.py`, which YAML forbids."""
    import yaml

    try:
        list(yaml.parse(field[0]))
    except yaml.YAMLError:
        return f"{field[1]}: {json.dumps(field[2].strip(), ensure_ascii=False)}"
    return field[0]


class Line(NamedTuple):
    number: int
    value: Any
    problem: str | None = None


def read_lines(path: Path, max_bytes: int) -> Iterator[Line]:
    """Blank lines and comments are passed over. One JSON list gives its items, numbered as lines.

    Raises UsageError for a binary file, and as soon as the file proves to be `mostly_bad`.
    """
    with path.open("rb") as raw:
        encoding = encoding_of(start := raw.read(1 << 20))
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
            continue
        line = line.strip().lstrip("\ufeff").rstrip("\x1a")
        if line and not line.startswith(_COMMENT_STARTS):
            yield _parsed(number, line)


def _parsed(number: int, line: str) -> Line:
    try:
        return Line(number, parse_json(line.removesuffix(",")))
    except RecursionError:
        return Line(number, None, "it is nested too deeply")
    except ValueError:
        return Line(number, None, "it is not valid JSON")


def _bounded(file: TextIO, limit: int) -> Iterator[str | None]:
    """Each line, or None for one over the limit, which is never held in memory whole."""
    while line := file.readline(limit + 1):
        too_long = len(line.rstrip("\n")) > limit
        while too_long and line and not line.endswith("\n"):
            line = file.readline(1 << 20)
        yield None if too_long else line
