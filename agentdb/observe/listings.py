"""What the viewer looks up: pages of runs, decisions, memories, messages, documents and entries."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from agentdb.base.records import Json
from agentdb.errors import NotFoundError
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.users import NOBODY
from agentdb.journal.verify import removal_reason
from agentdb.runs.result import may_have_status

Listed = Literal["runs", "decisions", "memories", "messages", "documents"]
_COUNTED_UP_TO = 2000  # unless all are asked for, so that a page's time is bounded
_MOST_CANDIDATES = 5000  # a word that more payloads hold soon fills a page by itself


class Filters(msgspec.Struct, frozen=True):
    words: str | None = None  # all of them occur in its text, or they are the start of its id
    user: str | None = None
    agent: str | None = None
    since: str | None = None  # times as the file stores them
    until: str | None = None
    as_of: str | None = None  # for memories
    equal: Json = {}  # columns of its view, with the values that they must have


class RowPage(NamedTuple):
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
    more_kinds: tuple[str, ...] = ()  # of its run's other entries that the view takes text from


_SOURCES = {
    "runs": _Source(
        "run",
        "runs",
        ("task", "answer"),
        "e.name",
        is_one_to_one=True,
        more_kinds=("outcome", "remainder"),
    ),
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
) -> RowPage:
    source, store = _SOURCES[listed], journal.store
    most = -1 if count_all else _COUNTED_UP_TO + 1
    with store.transaction(write=False):
        where, values = _conditions(journal, source, filters)
        chosen = f"SELECT seq FROM entries AS e WHERE kind = '{source.kind}' AND {where}"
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
    return RowPage(rows, len(seqs) > size, len(matches) if is_exact else _COUNTED_UP_TO, is_exact)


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
    of_entry.append(may_have_status(filters.equal.get("status"), "seq"))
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
        if (among := _candidates(journal, source, words, values)) is not None:
            of_entry.append("seq IN (SELECT value FROM json_each(:among))")
            values["among"] = json_list(among)
    if in_view or not source.is_one_to_one:
        tests = " AND ".join(["v.entry = e.seq", *in_view])
        of_entry.append(f"EXISTS (SELECT 1 FROM {source.view} AS v WHERE {tests})")
    return " AND ".join(of_entry), values


def _candidates(
    journal: Journal, source: _Source, words: list[str], values: Json
) -> set[int] | None:
    """The entries that may match, or None if they are many. It is far quicker than the view."""
    clue = max(re.split(r'["\\\x00-\x20]', " ".join(words)), key=len)  # JSON escapes those
    found = journal.store.column(
        "SELECT seq FROM entries WHERE id >= :start AND id < :start || 'g'", values
    )
    for kind in (source.kind, *source.more_kinds):
        found += journal.store.column(
            "SELECT seq FROM entries CROSS JOIN payloads USING (seq) WHERE kind = :kind "
            "AND step IS NULL AND seq >= :first AND instr(casefold(body), :clue) LIMIT :most",
            values | {"kind": kind, "clue": clue, "most": _MOST_CANDIDATES},
        )
        if len(found) >= _MOST_CANDIDATES:
            return None
    # The row of a revision may be its original's, and it answers to that one's id.
    rows = journal.store.rows(
        "SELECT e.seq, e.ends, (SELECT seq FROM entries WHERE id = e.run_id), later.seq "
        "FROM json_each(?) CROSS JOIN entries AS e ON e.seq = value "
        "LEFT JOIN entries AS later ON later.ends = e.seq",
        (json_list(found),),
    )
    return {seq for row in rows for seq in row if seq}


def _is_an_id(words: list[str]) -> bool:
    return len(words) == 1 and len(words[0]) >= 4


def graph_page(journal: Journal, user: str | None, start: int, size: int) -> Json:
    """Edges in the order of their sources, and then the nodes that have none."""
    store, whose = journal.store, "(user IS NULL OR user = ?1)"
    edges = store.records(
        "SELECT source, relation, target, path, line, entry "
        f"FROM graph_edges WHERE {whose} ORDER BY 1, 2, 3 LIMIT ?2 OFFSET ?3",
        (user, size, start),
    )
    total = store.value(f"SELECT count(*) FROM graph_edges WHERE {whose}", (user,))
    lone = store.column(
        f"SELECT id FROM graph_nodes WHERE {whose} EXCEPT SELECT source FROM graph_edges "
        f"WHERE {whose} EXCEPT SELECT target FROM graph_edges WHERE {whose} ORDER BY 1",
        (user,),
    )
    first = max(start - total, 0)
    shown = lone[first : first + size - len(edges)]
    return {"edges": edges, "lone": shown, "edge_count": total, "lone_count": len(lone)}


def nodes_with_ids(journal: Journal, user: str | None, ids: Iterable[str]) -> list[Json]:
    sql = (
        "SELECT id, type, label, entry FROM graph_nodes "
        "WHERE (user IS NULL OR user = ?) AND id IN (SELECT value FROM json_each(?))"
    )
    return journal.store.records(sql, (user, json_list(ids)))


def node_names(journal: Journal, user: str | None) -> dict[str, str]:
    """From each id and label to the id."""
    rows = journal.store.rows(
        "SELECT id, label FROM graph_nodes WHERE user IS NULL OR user = ?", (user,)
    )
    return {name: id for id, label in rows for name in (label, id)}


def rows_at(journal: Journal, view: str, seqs: Iterable[int]) -> list[Json]:
    sql = (
        f"SELECT * FROM {view} WHERE entry IN (SELECT value FROM json_each(?)) ORDER BY entry DESC"
    )
    return journal.store.records(sql, (json_list(seqs),))


def marks_of(journal: Journal, seqs: Iterable[int | None]) -> dict[int, Json]:
    """By entry: how it was erased, retracted or superseded. Unchanged entries are left out."""
    rows = journal.store.rows(
        "SELECT e.seq, e.digest IS NOT NULL AND p.seq IS NULL, e.facts ->> 'revises', last.seq, "
        "iif(last.kind IN ('end', 'tombstone'), last.status, iif(last.seq, 'superseded', NULL)), "
        "grounds.body ->> 'by', grounds.body ->> 'reason' "
        "FROM json_each(?) CROSS JOIN entries AS e ON e.seq = value "
        "LEFT JOIN payloads AS p ON p.seq = e.seq "
        "LEFT JOIN entries AS last ON last.seq = (SELECT seq FROM entries WHERE ends = e.seq "
        "ORDER BY kind = 'tombstone' DESC, seq DESC) "
        "LEFT JOIN payloads AS grounds ON grounds.seq = last.seq AND last.kind = 'tombstone'",
        (json_list(set(seqs)),),
    )
    marks = {}
    for seq, is_removed, revises, ending, how, by, reason in rows:
        if is_removed:
            was_revised = how == "superseded" and bool(
                journal.revised(journal.get(seq, Entry)).body
            )
            how = "partly erased" if was_revised else removal_reason(journal.store, seq)
        if how := how or (revises and "partly erased"):
            how = "retracted" if how == "invalidated" else how
            marks[seq] = {"how": how, "entry": ending, "by": by, "reason": reason}
    return marks


def times_of_memory_changes(journal: Journal, limit: int) -> list[str]:
    """The times of the latest changes to memory, oldest first."""
    latest = (
        "SELECT * FROM (SELECT recorded_at FROM entries WHERE kind = '{}' AND step IS NULL "
        "ORDER BY seq DESC LIMIT ?1)"
    )
    return journal.store.column(
        f"{' UNION '.join(map(latest.format, ('memory', 'end', 'tombstone')))} "
        "ORDER BY 1 DESC LIMIT ?1",
        (limit,),
    )[::-1]


def stored_rows(journal: Journal, before: int | None, limit: int) -> list[Json]:
    """Rows of `entries` as they are stored, so that even a damaged one can be shown."""
    texts: tuple[str, ...] = ("kind", "id", "run_id", "recorded_at", "status", "name", "facts")
    texts += ("digest", "prev_hash", "hash")
    rows = journal.store.records(
        f"SELECT seq, step, ends, {', '.join(f'CAST({c} AS BLOB) AS {c}' for c in texts)} "
        "FROM entries WHERE seq < ? ORDER BY seq DESC LIMIT ?",
        (before or 2**62, limit),
    )
    return [row | {name: _as_text(row[name]) for name in texts} for row in rows]


def stored_payload(journal: Journal, seq: int) -> str | None:
    sql = "SELECT CAST(body AS BLOB) FROM payloads WHERE seq = ?"
    return _as_text(journal.store.value(sql, (seq,)))


def _as_text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode(errors="replace")
