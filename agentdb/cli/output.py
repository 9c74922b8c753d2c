"""Print results. Text from a file or a model can never drive the terminal or a spreadsheet."""

import io
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from agentdb.base.text import brief, formula_guard

# Control characters but tab and newline, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def out(text: str = "", end: str = "\n") -> None:
    print(safe(text), end=end, flush=True)


def err(text: str) -> None:
    print(f"{safe(text)}\n", end="", file=sys.stderr, flush=True)  # one write: threads share it


def print_json(value: Any) -> None:
    import msgspec

    from agentdb.base.records import to_json

    text = msgspec.json.format(to_json(value), indent=2).decode()
    print(_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text), flush=True)


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    import csv

    def cell(value: Any) -> Any:
        return formula_guard(value) + safe(value) if isinstance(value, str) else value

    if isinstance(sys.stdout, io.TextIOWrapper):  # it is data, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(cell, row) for row in (columns, *rows))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], widest: int | None = None
) -> None:
    """One line a row. Cells are cut only where `widest` is given."""
    values = list(rows)
    table = [[_cell(value, widest) for value in row] for row in (columns, *values)]
    widths = [min(max(_width(row[i]) for row in table), 80) for i in range(len(columns))]
    numeric = [
        all(isinstance(row[i], int | float | None) for row in values) for i in range(len(columns))
    ]
    table.insert(1, ["-" * width for width in widths])
    for row in table:
        padding = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(row, padding, numeric, strict=True)
        print("  ".join(pad + cell if right else cell + pad for cell, pad, right in cells).rstrip())


def dollars(cost: float | None, *, is_estimated: bool = False) -> str:
    if cost is None:
        return "cost unknown"
    if cost == 0:
        return "$0"
    return f"{'about ' if is_estimated else ''}${cost:.{4 if cost >= 0.0001 else 6}f}"


def _cell(value: Any, widest: int | None) -> str:
    text = "" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)
    return safe(brief(text, widest) if widest else text.replace("\n", "\\n").replace("\t", "\\t"))


def _width(text: str) -> int:
    if text.isascii():  # most tables then need not load rich
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
