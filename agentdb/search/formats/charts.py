"""A chart's series, as rows: its categories, and each value under its own."""

from collections.abc import Iterator
from typing import Any

from agentdb.search.formats.shown import row_of

_MOST_POINTS = 32_000


def rows_of_series(series: Any) -> Iterator[str]:
    name = "".join(value.text or "" for value in series.iterfind("{*}tx//{*}v"))
    for lead, kinds in (("", ("cat", "xVal")), (name, ("val", "yVal", "bubbleSize"))):
        points = (point for kind in kinds for point in series.iterfind(f"{{*}}{kind}//{{*}}pt"))
        for row in dict.fromkeys(point.getparent() for point in points):
            yield row_of([lead, *_cells_of(row)])


def _cells_of(row: Any) -> list[str]:
    """A point without a value is not stored, so each says where it stands."""
    code = row.findtext("{*}formatCode")
    cells = {
        int(point.get("idx", place)): _as_shown(point.findtext("{*}v") or "", code)
        for place, point in enumerate(row.iterfind("{*}pt"))
    }
    if max(cells) > len(cells) + _MOST_POINTS:
        raise ValueError("a chart has too many points")
    return [cells.get(place, "") for place in range(max(cells) + 1)]


def _as_shown(stored: str, code: str | None) -> str:
    if not code:
        return stored
    from openpyxl.styles.numbers import is_date_format
    from openpyxl.utils.datetime import from_excel

    from agentdb.search.formats.cell_formats import as_shown

    try:
        return as_shown(from_excel(float(stored)) if is_date_format(code) else float(stored), code)
    except (ValueError, OverflowError):
        return stored
