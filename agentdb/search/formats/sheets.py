"""An Excel file: each sheet's cells as they are shown, and then its comments and drawings."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from html import unescape
from itertools import repeat
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.cell.rich_text import CellRichText
from openpyxl.utils.datetime import from_excel

from agentdb.base.text import one_line
from agentdb.search.chunking import joined
from agentdb.search.formats.cell_formats import as_shown
from agentdb.search.formats.package import Package, attribute, lines_in
from agentdb.search.formats.shown import Doubt, row_of, run_together, styled, too_large

_NO_VALUE = re.compile(rb"(?:</(?:\w+:)?f>|<(?:\w+:)?f [^<>]*/>)\s*(?!<(?:\w+:)?v>[^<])")
_HIDDEN = re.compile(rb'<(?:\w+:)?(row|col) ([^<>]*\bhidden="(?:1|true)"[^<>]*)>')
_MARGIN = re.compile(rb"<(?:\w+:)?(?:odd|even|first)(?:Header|Footer)(?: [^<>]*)?>([^<]+)")
_MARGIN_CODE = re.compile(r'&(?:(&)|"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|[A-Z])')
# The numbers of built-in formats that openpyxl lacks.
_EAST_ASIAN_DATES = {*range(27, 37), *range(50, 59)}
_WIDEST = 16_384
_BETWEEN_CELLS = len(" | ")


def read_xlsx(package: Package, path: Path, most_bytes: int, doubt: Doubt) -> str:
    main, parts, size = package.main, [], 0
    listed = package.part(main).iterfind("{*}sheets/{*}sheet")
    files = {s.get("name"): package.links(main)[attribute(s, "id") or ""][1] for s in listed}
    with ExitStack() as books, warnings.catch_warnings(action="ignore"):  # of styles and extensions

        def opened(**options: Any) -> Any:
            book = openpyxl.load_workbook(path, read_only=True, keep_links=False, **options)
            return books.enter_context(closing(book))

        values, formulas = opened(data_only=True, rich_text=True), None
        for name, file in files.items():
            sheet, lines = values[name], []
            if getattr(sheet, "sheet_state", "visible") != "visible":
                doubt(f"its hidden sheet {name} is left out")
                continue
            if lacks_values := _NO_VALUE.search(source := package.archive.read(file)):
                formulas = formulas or opened()
            written = formulas[name] if lacks_values and formulas else None
            rows, columns = _hidden_in(source)
            if rows or columns:
                doubt(f"the hidden rows or columns of its sheet {name} are left out")
            for number, cells in enumerate(_rows_of(sheet, written, doubt), 1):
                if (size := size + sum(map(len, cells)) + _BETWEEN_CELLS * len(cells)) > most_bytes:
                    raise too_large(most_bytes)
                shown = [cell for place, cell in enumerate(cells, 1) if place not in columns]
                lines += [row_of(shown)] if any(shown) and number not in rows else []
            lines += _in_the_margins(source)
            parts.append((f"sheet {name}", "\n".join([*lines, *_beside_the_cells(package, file)])))
    return joined(parts)


def _hidden_in(source: bytes) -> tuple[set[int], set[int]]:
    """Rows and columns. Not those that a filter or a folded group hides for the moment."""
    rows: set[int] = set()
    columns: set[int] = set()
    is_filtered = b"filterColumn" in source
    for kind, written in _HIDDEN.findall(source) if b"hidden=" in source else ():
        given = {name: int(n) for name, n in re.findall(rb'\b(\w+)="(\d{1,9})"', written)}
        if given.get(b"outlineLevel"):
            continue
        if kind == b"col":
            columns.update(range(given.get(b"min", 1), min(given.get(b"max", 0), _WIDEST) + 1))
        elif not is_filtered:
            rows.add(given.get(b"r", 0))
    return rows, columns


def _in_the_margins(source: bytes) -> Iterator[str]:
    """Its headers and footers, without the codes for fonts and page numbers."""
    for written in dict.fromkeys(_MARGIN.findall(source, max(source.rfind(b"sheetData"), 0))):
        text = _MARGIN_CODE.sub(lambda code: code[1] or " ", unescape(written.decode()))
        yield from filter(None, [one_line(text)])


def _rows_of(sheet: Any, written: Any, doubt: Doubt) -> Iterator[list[str]]:
    """`written` is the same sheet with its formulas, for those that have no saved value."""
    if not hasattr(sheet, "iter_rows"):  # it is a chart
        return
    for each in filter(None, (sheet, written)):
        each.reset_dimensions()  # some writers give wrong ones, which would cut the sheet
    uncalculated, formulas = 0, written.iter_rows(values_only=True) if written else repeat(())
    for row, as_written in zip(sheet.iter_rows(), formulas, strict=False):
        cells = ["" if cell is EMPTY_CELL else _text_of(cell, doubt) for cell in row]
        for place, formula in enumerate(as_written):
            if formula is not None and row[place].value is None and row[place].data_type != "str":
                cells[place] = str(getattr(formula, "text", formula))
                uncalculated += 1
        yield cells
    if uncalculated:
        doubt(f"{uncalculated:,} of its formulas have no saved value, and stand as written")


def _text_of(cell: Any, doubt: Doubt) -> str:
    if (value := cell.value) is None:
        return ""
    if isinstance(value, CellRichText):
        return run_together(_with_style(str(run), getattr(run, "font", cell.font)) for run in value)
    try:
        if cell.style_array.numFmtId in _EAST_ASIAN_DATES and isinstance(value, int | float):
            value = from_excel(value, cell.parent.parent.epoch)
        text = as_shown(value, cell.number_format)
    except (ValueError, OverflowError):
        doubt(f"cells of the format {cell.number_format} stand as they are stored")
        text = as_shown(value, "General")
    return run_together([_with_style(text, cell.font)])


def _with_style(text: str, font: Any) -> str:
    is_raised, is_lowered = font.vertAlign == "superscript", font.vertAlign == "subscript"
    return styled(text, struck=bool(font.strike), raised=is_raised, lowered=is_lowered)


def _beside_the_cells(package: Package, sheet: str) -> Iterator[str]:
    threads = package.linked(sheet, "threadedComment")
    for name in threads or package.linked(sheet, "comments"):
        for comment in package.part(name).iter("{*}comment", "{*}threadedComment"):
            yield f"Comment on {comment.get('ref')}: {' '.join(lines_in(comment))}"
    for drawing in package.linked(sheet, "drawing"):
        yield from (*lines_in(package.part(drawing)), *package.drawn_in(drawing))
