"""Look-ups for the viewer, across the public views. Each takes a bound."""

from collections.abc import Iterable

from agentdb.base.records import Json
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.verify import removal_reason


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
    """What has become of those of these entries that no longer stand as they were written."""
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
    """The latest, oldest first."""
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
    """Of `entries`, as they are stored, so that even a damaged one can be shown."""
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
