"""SQL, the chain, and any one entry with the lines that were cited from it."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any

from agentdb.base.passages import Passage
from agentdb.base.records import Json
from agentdb.base.text import formula_guard
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Entry
from agentdb.journal.kinds.knowledge import Recallable, Version
from agentdb.journal.verify import first_altered
from agentdb.observe import listings
from agentdb.search.chunking import place_of
from agentdb.store.query import Row
from agentdb.web.request import ApiCall

_ROWS, _ENTRIES, _LINES, _READERS = 1000, 25, 400, 25
_SQL_SECONDS, _CSV_SECONDS = 10, 300
_CSV_ROWS, _MEGABYTES = 1_000_000, 64


def sql(request: ApiCall) -> Json:
    """Numbers come as text, since JavaScript would round the large ones."""
    seconds = request.number("seconds") or _SQL_SECONDS
    columns, shown, more = _query(request, request.number("start") or 0, _ROWS, seconds)
    rows = [[None if value is None else str(_cell(value)) for value in row] for row in shown]
    return {"columns": columns, "rows": rows, "more": more}


def sql_as_csv(request: ApiCall) -> Json:
    """A query's whole result as CSV."""
    columns, found, more = _query(request, 0, _CSV_ROWS, _CSV_SECONDS)
    if more:
        raise UsageError(
            f"The result has over {_CSV_ROWS:,} rows or {_MEGABYTES} MB, which is too much for a "
            "browser. Add a LIMIT, or use `agentdb sql --csv`."
        )
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [formula_guard(value) + value if isinstance(value, str) else _cell(value) for value in row]
        for row in (columns, *found)
    )
    return {"csv": text.getvalue(), "rows": len(found)}


def entries(request: ApiCall) -> Json:
    return {
        "file_id": request.journal.file_id(),
        "length": request.journal.length(),
        "entries": listings.stored_rows(request.journal, request.number("before"), _ENTRIES),
    }


def entry(request: ApiCall) -> Json:
    journal = request.journal
    seq = (
        request.number("seq") or journal.with_ids([journal.resolve(request.required("id"))])[0].seq
    )
    rows = listings.stored_rows(journal, seq + 1, 1)
    if not rows or rows[0]["seq"] != seq:
        raise NotFoundError(f"There is no entry {seq}. The chain has {journal.length():,}.")
    page = {
        "row": rows[0],
        "payload": listings.stored_payload(journal, seq),
        "is_intact": first_altered(journal.store, [seq]) is None,
    }
    if not page["is_intact"]:  # nothing else about it can be trusted, or perhaps even be read
        return page
    found, start = journal.get(seq, Entry), request.number("readers") or 0
    readers = request.tallies.readers(journal, seq)
    shown = listings.rows_at(journal, "runs", readers[start : start + _READERS])
    marks = listings.marks_of(journal, [seq, *found.reads, *(run["entry"] for run in shown)])
    passage = _passage(journal.revised(found))
    return page | {
        "payload": None if isinstance(found.body, Version) else page["payload"],
        "about": _about(found),
        "user": journal.users.name_of(found.user),
        "passage": passage and _window(request, passage),
        "reads": found.reads,
        "readers": [run | {"answer": None} for run in shown],
        "reader_count": len(readers),
        "marks": marks,
    }


def _query(
    request: ApiCall, start: int, most: int, seconds: int
) -> tuple[list[str], list[Row], bool]:
    """The columns, as many rows from `start` on as the limits allow, and whether more follow."""
    more = False

    def keep(rows: Iterator[Row]) -> Iterator[Row]:
        nonlocal more
        size = 0
        for held, row in enumerate(islice(rows, start, None)):
            size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
            if more := held == most or (held > 0 and size > _MEGABYTES * 10**6):
                return
            yield row

    columns, rows = request.core.query(
        request.required("query"), keep=keep, seconds=seconds, is_abandoned=request.is_abandoned
    )
    return columns, rows, more


def _cell(value: Any) -> Any:
    return value.hex() if isinstance(value, bytes) else value


def _about(found: Entry) -> Json:
    names = ("source", "origin", "title", "collection", "namespace", "key", "conversation")
    fields = {name: getattr(found.body, name, None) for name in (*names, "speaker", "metadata")}
    return {name: value for name, value in fields.items() if value}


def _passage(found: Entry) -> Passage | None:
    if isinstance(found.body, Version):
        return Passage(found.body.source, 1, found.body.text)
    return Passage("", 1, found.text) if found.body and isinstance(found, Recallable) else None


def _window(request: ApiCall, passage: Passage) -> Json:
    """Some of its lines: from `start` on, or else around the cited ones."""
    lines, cited = passage.text.removesuffix("\n").split("\n"), request.number("from")
    first, last = passage.start_line, passage.start_line + len(lines) - 1
    start = max(request.number("start") or (cited or 0) - _LINES // 4, first)
    if start > last:
        raise UsageError(f"It has only {last:,} lines.")
    return {
        "source": passage.source,
        "place": place_of(passage.text, cited) if cited else "",
        "lines": lines[start - first :][:_LINES],
        "start": start,
        "first": first,
        "last": last,
    }
