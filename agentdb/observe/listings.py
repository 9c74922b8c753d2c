"""What the viewer looks up: pages of runs, decisions, memories, messages, documents and entries."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple

import msgspec

from agentdb.base.records import Json
from agentdb.base.times import format_time
from agentdb.errors import NotFoundError
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.verify import removal_reason
from agentdb.observe.words import Words
from agentdb.runs.result import may_have_status

Listed = Literal["runs", "decisions", "memories", "messages", "documents"]
_COUNTED_UP_TO = 2000  # unless all are asked for, so that a page's time is bounded
_MOST_CANDIDATES = 5000  # a word that more payloads hold soon fills a page by itself
_END = 2**62
AGENT_OF_RUN = "(SELECT name FROM entries WHERE id = e.run_id)"


class Filters(msgspec.Struct, frozen=True):
    words: Words | None = None
    user: str | None = None
    agent: str | None = None
    since: str | None = None  # with `until`: they bound the time that a row shows
    until: str | None = None
    as_of: str | None = None  # for memories
    equal: Json = {}  # columns of its view, with the values that they must have
    holders: list[int] | None = None  # what `holders_of` gave for the words, if it has been asked


class RowPage(NamedTuple):
    rows: list[Json]  # each has a `position`, which `before` goes by
    more: bool  # there are older ones
    total: int
    is_total_exact: bool  # else there are more still


class _Source(NamedTuple):
    kind: str
    view: str
    text: tuple[str, ...]
    time: str
    agent: str = AGENT_OF_RUN
    columns: str = "*"
    lists_revisions: bool = True  # else each original has a row, with its revision's text
    more_kinds: tuple[str, ...] = ()  # of its run's other entries that the view takes text from


_SOURCES = {
    "runs": _Source(
        "run",
        "runs",
        ("task", "answer", "error", "nullif(correlation_id, v.id)"),
        "started_at",
        "e.name",
        lists_revisions=False,
        more_kinds=("outcome", "remainder"),
    ),
    "decisions": _Source(
        "decision",
        "decisions",
        ("task", "decision", "rationale", "tags", "alternatives"),
        "recorded_at",
        "e.name",
        lists_revisions=False,
    ),
    "memories": _Source("memory", "memory_history", ("key", "content"), "valid_from"),
    "messages": _Source(
        "message", "messages", ("speaker", "content", "conversation_id"), "occurred_at"
    ),
    "documents": _Source(
        "document",
        "documents",
        ("source", "title", "text"),
        "recorded_at",
        columns="id, source, collection, title, chunks, recorded_at, entry, user",
    ),
}
_HELD_THEN = (
    "valid_from <= :then AND coalesce(valid_to > :then, 1) AND coalesce(expires_at > :then, 1)"
)
_NAMED_BY_AGENT = "FROM entries WHERE kind IN ('run', 'decision') AND step IS NULL"
_IS_ORIGINAL = "(e.ends IS NULL OR e.facts ->> 'revises' IS NULL)"
_ITS_FORMS = (
    "SELECT e.seq UNION ALL SELECT seq FROM entries "
    "WHERE ends = e.seq AND facts ->> 'revises' IS NOT NULL"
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
    """Newest first. What is partly erased stands where its original stood."""
    source, store = _SOURCES[listed], journal.store
    with store.transaction(write=False):
        sql, values = _query(journal, source, filters)

        def latest(before: int, most: int) -> list[Any]:
            return store.rows(sql, values | {"before": before, "most": most})

        counted, shown, is_exact = count_and_page(latest, size, before, count_all=count_all)
        positions = {entry: position for position, entry in shown[:size]}
        rows = store.records(
            f"SELECT {source.columns} FROM {source.view} "
            "WHERE entry IN (SELECT value FROM json_each(?))",
            (json_list(positions),),
        )
    if filters.agent and not counted:
        require_agent(journal, filters.agent)
    rows = [row | {"position": positions[row["entry"]]} for row in rows]
    rows.sort(key=lambda row: -row["position"])
    return RowPage(rows, len(shown) > size, len(counted), is_exact)


def count_and_page(
    latest: Callable[[int, int], list[Any]], size: int, before: int | None, *, count_all: bool
) -> tuple[list[Any], list[Any], bool]:
    """The matches that are counted, a page of them and one more, and whether all were counted.

    latest: gives so many matches before that position, each of which starts with its own.
    """
    most = _END if count_all else _COUNTED_UP_TO
    matches, before = latest(_END, most + 1), before or _END
    shown = [match for match in matches if match[0] < before][: size + 1]
    if len(shown) <= size and len(matches) > most:
        shown = latest(before, size + 1)
    return matches[:most], shown, len(matches) <= most


def user_ids_of(journal: Journal, name: str) -> list[str]:
    if not (ids := journal.users.ids_of(name)):
        raise NotFoundError(_no_such("user", name, journal.users.names()))
    return ids


def require_agent(journal: Journal, name: str) -> None:
    if not journal.store.value(f"SELECT 1 {_NAMED_BY_AGENT} AND name = ? LIMIT 1", (name,)):
        raise NotFoundError(_no_such("agent", name, agent_names(journal)))


def agent_names(journal: Journal) -> list[str]:
    return journal.store.column(f"SELECT DISTINCT name {_NAMED_BY_AGENT} AND name IS NOT NULL")


def _no_such(noun: str, name: str, names: list[str]) -> str:
    near = [other for other in names if name.casefold() in other.casefold()][:5]
    near = near or get_close_matches(name, names, 5)
    return f'There is no {noun} "{name}".' + (f" Near matches: {', '.join(near)}." if near else "")


def _query(journal: Journal, source: _Source, filters: Filters) -> tuple[str, Json]:
    """It gives each match's position, and the entry that its row is of."""
    of_entry = [
        f"kind = '{source.kind}' AND step IS NULL",
        "seq >= :first AND seq < min(:before, :end)",
    ]
    in_view = [_HELD_THEN] if filters.as_of else []
    values: Json = {"first": 0, "end": _END, "agent": filters.agent, "then": filters.as_of}
    if (filters.since or filters.until) and _shows_the_chains_times(journal, source):
        values["first"] = journal.first_at(filters.since) if filters.since else 0
        values["end"] = journal.first_at(filters.until) if filters.until else _END
    elif filters.since or filters.until:
        in_view.append(f"v.{source.time} >= :since AND v.{source.time} < :until")
        values |= {"since": filters.since or "", "until": filters.until or "~"}
    if filters.user:
        ids = {f"user{n}": id for n, id in enumerate(user_ids_of(journal, filters.user))}
        of_entry.append(f"facts ->> 'user' IN ({', '.join(f':{name}' for name in ids)})")
        values |= ids
    if filters.agent:
        of_entry.append(f"{source.agent} = :agent")
    of_entry.append(may_have_status(filters.equal.get("status"), "seq"))
    for column, value in filters.equal.items():
        if value is not None:
            in_view.append(f"{column} = :is_{column}")
            values[f"is_{column}"] = value
    if words := filters.words:
        has_all, named = words.in_sql(" || ' ' || ".join(f"coalesce({c}, '')" for c in source.text))
        in_view.append(f"((v.id >= :start AND v.id < :start || 'g') OR {has_all})")
        values |= named | {"start": words.id_start}
        holders = filters.holders
        if holders is None:
            holders = holders_of(journal, words, (source.kind, *source.more_kinds), values["first"])
        if holders is not None:
            of_entry.append("seq IN (SELECT value FROM json_each(:among))")
            values["among"] = json_list(_rows_of(journal, holders + words.entries_by_id(journal)))
    entry, forms = "e.seq", _ITS_FORMS if source.lists_revisions else "e.seq"
    if in_view or source.kind != "run":
        tests = " AND ".join([f"v.entry IN ({forms})", *in_view])
        row = f"(SELECT v.entry FROM {source.view} AS v WHERE {tests})"
        of_entry += [_IS_ORIGINAL, f"{row} IS NOT NULL"]
        entry = row if source.lists_revisions else entry
    where = " AND ".join(of_entry)
    return (
        f"SELECT seq, {entry} FROM entries AS e WHERE {where} ORDER BY seq DESC LIMIT :most",
        values,
    )


def _shows_the_chains_times(journal: Journal, source: _Source) -> bool:
    """Then a span of time is a range of entries. Messages, copies and revisions show others."""
    copy = "SELECT 1 FROM entries WHERE facts ->> '$.origin.hash' IS NOT NULL LIMIT 1"
    erasure = "SELECT 1 FROM entries WHERE kind = 'removal' AND step IS NULL AND status = 'erased'"
    return not (
        source.kind == "message"
        or journal.store.value(copy)
        or (source.lists_revisions and journal.store.value(f"{erasure} LIMIT 1"))
    )


def holders_of(
    journal: Journal, words: Words, kinds: Iterable[str] = (), first: int = 0
) -> list[int] | None:
    """The entries whose payloads may hold the words, or None if they are many.

    It is far quicker than a view. Without kinds, it reads every payload, also those of steps.
    """
    test, values = words.may_be_in_payload()
    of_kind = "entries CROSS JOIN payloads USING (seq) WHERE kind = :kind AND step IS NULL AND"
    found: list[int] = []
    for kind in kinds or [""]:
        found += journal.store.column(
            f"SELECT seq FROM {of_kind if kind else 'payloads WHERE'} seq >= :first AND {test} "
            "LIMIT :most",
            values | {"kind": kind, "first": first, "most": _MOST_CANDIDATES},
        )
        if len(found) >= _MOST_CANDIDATES:
            return None
    return found


def _rows_of(journal: Journal, seqs: list[int]) -> set[int]:
    """The entries under which their text may be listed: themselves, their originals and runs."""
    rows = journal.store.rows(
        "SELECT e.seq, e.ends, (SELECT seq FROM entries WHERE id = e.run_id) "
        "FROM json_each(?) CROSS JOIN entries AS e ON e.seq = value",
        (json_list(seqs),),
    )
    return {seq for row in rows for seq in row if seq}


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
    """By entry: how it ended, expired or was erased. Unchanged entries are left out."""
    rows = journal.store.rows(
        "SELECT e.seq, e.digest IS NOT NULL AND p.seq IS NULL, e.facts ->> 'revises', last.seq, "
        "iif(last.kind IN ('end', 'tombstone'), last.status, iif(last.seq, 'superseded', NULL)), "
        "grounds.body ->> 'by', grounds.body ->> 'reason', e.facts ->> 'expires_at' <= ?2 "
        "FROM json_each(?1) CROSS JOIN entries AS e ON e.seq = value "
        "LEFT JOIN payloads AS p ON p.seq = e.seq "
        "LEFT JOIN entries AS last ON last.seq = (SELECT seq FROM entries WHERE ends = e.seq "
        "ORDER BY kind = 'tombstone' DESC, seq DESC) "
        "LEFT JOIN payloads AS grounds ON grounds.seq = last.seq AND last.kind = 'tombstone'",
        (json_list(set(seqs)), format_time(journal.clock())),
    )
    marks = {}
    for seq, is_removed, revises, ending, how, by, reason, has_expired in rows:
        if is_removed:
            was_revised = how == "superseded" and bool(
                journal.revised(journal.get(seq, Entry)).body
            )
            how = "partly erased" if was_revised else removal_reason(journal.store, seq)
        if how := how or (has_expired and "expired") or (revises and "partly erased"):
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
        (before or _END, limit),
    )
    return [row | {name: _as_text(row[name]) for name in texts} for row in rows]


def stored_payload(journal: Journal, seq: int) -> str | None:
    sql = "SELECT CAST(body AS BLOB) FROM payloads WHERE seq = ?"
    return _as_text(journal.store.value(sql, (seq,)))


def _as_text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode(errors="replace")
