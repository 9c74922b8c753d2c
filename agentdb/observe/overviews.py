"""Look-ups for the viewer, across the public views. Each takes a bound."""

from collections.abc import Iterable

from agentdb.base.records import Json
from agentdb.journal import Journal, json_list


def graph_overview(journal: Journal, limit: int) -> tuple[list[Json], list[str]]:
    """Up to `limit` + 1 edges. If those are all, then also the ids of up to `limit` nodes."""
    store = journal.store
    edges = store.records(
        "SELECT source, relation, target FROM graph_edges WHERE user IS NULL LIMIT ?", (limit + 1,)
    )
    if len(edges) > limit:
        return edges, []
    return edges, store.column("SELECT id FROM graph_nodes WHERE user IS NULL LIMIT ?", (limit,))


def nodes_with_ids(journal: Journal, ids: Iterable[str]) -> list[Json]:
    sql = (
        "SELECT id, type, label FROM graph_nodes "
        "WHERE user IS NULL AND id IN (SELECT value FROM json_each(?))"
    )
    return journal.store.records(sql, (json_list(ids),))


def memories_at(journal: Journal, time: str, tier: str | None, limit: int) -> list[Json]:
    return journal.store.records(
        "SELECT * FROM memory_history WHERE valid_from <= ?1 AND coalesce(valid_to > ?1, 1) "
        "AND coalesce(expires_at > ?1, 1) AND coalesce(tier = ?2, 1) ORDER BY entry DESC LIMIT ?3",
        (time, tier, limit),
    )


def times_of_memory_changes(journal: Journal, limit: int) -> list[str]:
    """The latest, oldest first."""
    return journal.store.column(
        "SELECT DISTINCT recorded_at FROM entries WHERE kind IN ('memory', 'end', 'tombstone') "
        "AND step IS NULL ORDER BY seq DESC LIMIT ?",
        (limit,),
    )[::-1]


def latest_rows(journal: Journal, limit: int) -> list[Json]:
    """Of `entries`, as they are stored, so that even a damaged one can be shown."""
    return journal.store.records("SELECT * FROM entries ORDER BY seq DESC LIMIT ?", (limit,))
