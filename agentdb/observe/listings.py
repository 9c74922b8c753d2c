"""Pages of runs, decisions, memories, messages and documents, newest first, under one filter."""

from typing import Literal, NamedTuple

import msgspec

from agentdb.base.records import Json
from agentdb.errors import NotFoundError
from agentdb.journal import Journal, json_list
from agentdb.journal.users import NOBODY

Listed = Literal["runs", "decisions", "memories", "messages", "documents"]
_COUNTED_UP_TO = 2000  # unless all are asked for, so that a page's time is bounded


class Filters(msgspec.Struct, frozen=True):
    words: str | None = None  # all of them occur in its text, or they are the start of its id
    user: str | None = None
    agent: str | None = None
    since: str | None = None  # times as the file stores them
    until: str | None = None
    as_of: str | None = None  # for memories
    equal: Json = {}  # columns of its view, with the values that they must have


class Page(NamedTuple):
    rows: list[Json]
    more: bool  # there are older ones
    total: int
    is_total_exact: bool  # else there are more still


class _Source(NamedTuple):
    kind: str
    view: str
    text: tuple[str, ...]
    agent: str = "(SELECT name FROM entries WHERE id = e.run_id)"
    columns: str = "*"
    is_one_to_one: bool = False  # each entry of that kind has a row in the view


_SOURCES = {
    "runs": _Source("run", "runs", ("task", "answer"), "e.name", is_one_to_one=True),
    "decisions": _Source(
        "decision", "decisions", ("task", "decision", "rationale", "tags"), "e.name"
    ),
    "memories": _Source("memory", "memory_history", ("key", "content")),
    "messages": _Source("message", "messages", ("speaker", "content")),
    "documents": _Source(
        "document",
        "documents",
        ("source", "title", "text"),
        columns="id, source, collection, title, chunks, recorded_at, entry, user",
    ),
}
_HELD_THEN = (
    "valid_from <= :then AND coalesce(valid_to > :then, 1) AND coalesce(expires_at > :then, 1)"
)


def page_of(
    journal: Journal,
    listed: Listed,
    filters: Filters,
    size: int,
    *,
    before: int | None = None,
    count_all: bool = False,
) -> Page:
    source, store = _SOURCES[listed], journal.store
    where, values = _conditions(journal, source, filters)
    chosen = f"SELECT seq FROM entries AS e WHERE kind = '{source.kind}' AND {where}"
    most = -1 if count_all else _COUNTED_UP_TO + 1
    with store.transaction(write=False):
        sql = f"{chosen} AND seq < :before ORDER BY seq DESC LIMIT :most"
        matches = store.column(sql, values | {"before": 2**62, "most": most})
        seqs = [seq for seq in matches if before is None or seq < before][: size + 1]
        if len(seqs) <= size and len(matches) == most:
            seqs = store.column(sql, values | {"before": before, "most": size + 1})
        rows = store.records(
            f"SELECT {source.columns} FROM {source.view} "
            "WHERE entry IN (SELECT value FROM json_each(?)) ORDER BY entry DESC",
            (json_list(seqs[:size]),),
        )
    is_exact = len(matches) != most
    return Page(rows, len(seqs) > size, len(matches) if is_exact else _COUNTED_UP_TO, is_exact)


def user_id_of(journal: Journal, name: str) -> str:
    if (id := journal.users.id_of(name)) == NOBODY:
        raise NotFoundError(f'There is no user "{name}". The view `users` lists them.')
    return id


def _conditions(journal: Journal, source: _Source, filters: Filters) -> tuple[str, Json]:
    of_entry = ["step IS NULL", "seq >= :first AND seq < :end"]
    values: Json = {
        "first": journal.first_at(filters.since) if filters.since else 0,
        "end": journal.first_at(filters.until) if filters.until else 2**62,
        "agent": filters.agent,
        "then": filters.as_of,
    }
    if filters.user:
        of_entry.append("facts ->> 'user' = :user")
        values["user"] = user_id_of(journal, filters.user)
    if filters.agent:
        of_entry.append(f"{source.agent} = :agent")
    in_view = [_HELD_THEN] if filters.as_of else []
    for column, value in filters.equal.items():
        if value is not None:
            in_view.append(f"{column} = :is_{column}")
            values[f"is_{column}"] = value
    if words := (filters.words or "").casefold().split():
        text = " || ' ' || ".join(f"coalesce({column}, '')" for column in source.text)
        named = {f"word{n}": word for n, word in enumerate(words)}
        has_all = " AND ".join(f"instr(casefold({text}), :{name})" for name in named)
        in_view.append(f"((v.id >= :start AND v.id < :start || 'g') OR ({has_all}))")
        values |= named | {"start": words[0] if _is_an_id(words) else None}
    if in_view or not source.is_one_to_one:
        tests = " AND ".join(["v.entry = e.seq", *in_view])
        of_entry.append(f"EXISTS (SELECT 1 FROM {source.view} AS v WHERE {tests})")
    return " AND ".join(of_entry), values


def _is_an_id(words: list[str]) -> bool:
    return len(words) == 1 and len(words[0]) >= 4
