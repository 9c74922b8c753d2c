"""An Excel file: each sheet's cells as they are shown, and then its comments and drawings."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import repeat
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.cell.rich_text import CellRichText

from agentdb.search.chunking import joined
from agentdb.search.formats.cell_formats import as_shown
from agentdb.search.formats.package import Package, attribute, lines_in
from agentdb.search.formats.shown import Doubt, row_of, run_together, styled, too_large

_NO_VALUE = re.compile(rb"(?:</(?:\w+:)?f>|<(?:\w+:)?f [^<>]*/>)\s*(?!<(?:\w+:)?v>[^<])")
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
            if lacks_values := _NO_VALUE.search(package.archive.read(file)):
                formulas = formulas or opened()
            written = formulas[name] if lacks_values and formulas else None
            for cells in _rows_of(sheet, written, doubt):
                if (size := size + sum(map(len, cells)) + _BETWEEN_CELLS * len(cells)) > most_bytes:
                    raise too_large(most_bytes)
                lines += [row_of(cells)] if any(cells) else []
            parts.append((f"sheet {name}", "\n".join([*lines, *_beside_the_cells(package, file)])))
    return joined(parts)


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
                cells[place], uncalculated = (
                    str(getattr(formula, "text", formula)),
                    uncalculated + 1,
                )
        yield cells
    if uncalculated:
        doubt(f"{uncalculated:,} of its formulas have no saved value, and stand as written")


def _text_of(cell: Any, doubt: Doubt) -> str:
    if (value := cell.value) is None:
        return ""
    if isinstance(value, CellRichText):
        return run_together(_with_style(str(run), getattr(run, "font", cell.font)) for run in value)
    try:
        text = as_shown(value, cell.number_format)
    except ValueError:
        doubt(f"cells of the format {cell.number_format} stand as they are stored")
        text = as_shown(value, "General")
    return _with_style(text, cell.font)


def _with_style(text: str, font: Any) -> str:
    return styled(text, struck=bool(font.strike), raised=font.vertAlign == "superscript")


def _beside_the_cells(package: Package, sheet: str) -> Iterator[str]:
    threads = package.linked(sheet, "threadedComment")
    for name in threads or package.linked(sheet, "comments"):
        for comment in package.part(name).iter("{*}comment", "{*}threadedComment"):
            yield f"Comment on {comment.get('ref')}: {' '.join(lines_in(comment))}"
    for drawing in package.linked(sheet, "drawing"):
        yield from (*lines_in(package.part(drawing)), *package.drawn_in(drawing))
