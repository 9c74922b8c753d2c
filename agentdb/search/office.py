"""The text of Word, Excel and PowerPoint files."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import datetime, time
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

from agentdb.base.text import one_line
from agentdb.search.chunking import joined

Doubt = Callable[[str], None]
_LIKE_MARKDOWN = re.compile(r" *(?:#|```|~~~|<|[-=+]{2})")  # would change how later lines are read


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_docx(path: Path, _: Doubt) -> str:
    """As Markdown, with its notes and comments at the end."""
    import mammoth

    with path.open("rb") as file:
        html = mammoth.convert_to_html(
            file,
            style_map="comment-reference => sup\np.Title => h1:fresh",
            convert_image=mammoth.images.img_element(lambda _: {}),
            include_embedded_style_map=False,
        ).value
    writer = _MarkdownWriter()
    writer.feed(html)
    writer.close()
    return writer.text()


def read_xlsx(path: Path, doubt: Doubt) -> str:
    import openpyxl

    def rows_of(sheet: Any) -> list[tuple[Any, ...]]:
        sheet.reset_dimensions()  # some writers give wrong ones, which would cut the sheet
        return list(sheet.iter_rows(values_only=True))

    parts, uncalculated = [], 0
    with (
        warnings.catch_warnings(action="ignore"),  # of styles and extensions, which hold no text
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
        closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
    ):
        for sheet, written in zip(values.worksheets, formulas.worksheets, strict=True):
            rows = []
            for row, as_written in zip(rows_of(sheet), rows_of(written), strict=True):
                cells = [w if v is None else v for v, w in zip(row, as_written, strict=True)]
                uncalculated += row.count(None) - cells.count(None)
                rows.append(_row(map(_cell, cells)))
            parts.append((f"sheet {sheet.title}", "\n".join(filter(None, rows))))
    if uncalculated:
        doubt(f"{uncalculated:,} of its formulas have no saved value, and stand as written")
    return joined(parts)


def read_pptx(path: Path, doubt: Doubt) -> str:
    import pptx

    parts, empty = [], []
    for number, slide in enumerate(pptx.Presentation(str(path)).slides, 1):
        lines = list(_texts_of(slide.shapes, doubt))
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) is not None:
            lines.append(notes.text)
        if not (text := "\n".join(filter(str.strip, lines)).replace("\v", "\n")):
            empty.append(str(number))
        parts.append((f"slide {number}", text))
    if empty and len(empty) < len(parts):
        doubt(f"these slides hold no text: {', '.join(empty)}")
    return joined(parts)


def _texts_of(shapes: Iterable[Any], doubt: Doubt) -> Iterator[str]:
    for shape in shapes:
        if shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield from (_row(cell.text for cell in row.cells) for row in shape.table.rows)
        elif getattr(shape, "has_chart", False):
            try:
                yield from _chart(shape.chart)
            except (ValueError, NotImplementedError):
                doubt(f'the chart "{shape.name}" is of a kind that cannot be read')
        else:
            yield from _texts_of(getattr(shape, "shapes", ()), doubt)  # a group


def _chart(chart: Any) -> Iterator[str]:
    if chart.has_title:
        yield chart.chart_title.text_frame.text
    for plot in chart.plots:
        yield _row(["", *plot.categories])
        yield from (_row(map(_cell, (series.name, *series.values))) for series in plot.series)


def _cell(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(getattr(value, "text", value))  # an array formula has one


def _row(cells: Iterable[str]) -> str:
    return " | ".join(map(one_line, cells)).rstrip(" |")


class _MarkdownWriter(HTMLParser):
    """For the few tags that mammoth writes."""

    def __init__(self) -> None:
        super().__init__()
        self._parts: list[str] = []
        self._tables = 0  # that are open. One within another runs on in its cell
        self._rows = 0
        self._is_item_new = False
        self._column = 0
        self._merged: dict[int, int] = {}  # by column: the last row that a merged cell covers

    def text(self) -> str:
        return "\n".join(line.rstrip() for line in "".join(self._parts).strip().split("\n"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self._tables += 1
        if tag == "img":
            self._parts.append(dict(attrs).get("alt") or "")
        elif self._tables == 1 and tag == "table":
            self._parts.append("\n")
            self._rows, self._merged = 0, {}
        elif self._tables == 1 and tag == "tr":
            self._parts.append("\n|---|\n|" if self._rows == 1 else "\n|")
            self._rows, self._column = self._rows + 1, 0
        elif self._tables == 1 and tag in ("td", "th"):
            self._begin_cell(dict(attrs))
        elif tag == "sup":
            self._parts.append("^")
        elif self._tables or self._is_item_new:
            self._parts.append(" " if self._tables and tag in ("p", "br", "li") else "")
        elif tag in ("h1", "h2", "h3", "h4", "h5", "h6"):
            self._parts.append(f"\n\n{'#' * int(tag[1])} ")
        else:
            self._parts.append({"p": "\n\n", "dt": "\n\n", "li": "\n- ", "br": "\n"}.get(tag, ""))
            self._is_item_new = tag == "li"

    def handle_endtag(self, tag: str) -> None:
        if self._tables == 1 and tag in ("td", "th"):
            self._parts.append(" |")
            self._column += 1
        elif tag == "table":
            self._tables -= 1

    def handle_data(self, data: str) -> None:
        starts_a_line = next(filter(None, reversed(self._parts)), "\n").endswith("\n")
        self._parts.append(f"\\{data}" if starts_a_line and _LIKE_MARKDOWN.match(data) else data)
        self._is_item_new = False

    def _begin_cell(self, attributes: dict[str, str | None]) -> None:
        """The places that merged cells cover stay empty, so each value is under its own header."""
        while self._merged.get(self._column, 0) >= self._rows:
            self._parts.append(" |")
            self._column += 1
        width, height = (
            min(int(attributes.get(name) or 1), 1000) for name in ("colspan", "rowspan")
        )
        for column in range(self._column, self._column + width):
            self._merged[column] = self._rows + height - 1
