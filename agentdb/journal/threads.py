"""Find the entries of LangGraph's threads. Nobody sees another's, and none is shared."""

from typing import Any

from msgspec.structs import replace

from agentdb.journal.journal import Journal
from agentdb.journal.kinds.threads import CheckpointEntry, ThreadEntry, ThreadFacts, WritesEntry


def entries_of_thread(journal: Journal, thread: str, user: str) -> list[ThreadEntry]:
    sql = "SELECT entry FROM thread_entries WHERE user_id = ? AND thread = ?"
    return _in_order(journal, journal.store.column(sql, (user, thread)))


def entries_at(journal: Journal, thread: str, namespace: str, id: str) -> list[ThreadEntry]:
    """A checkpoint and its writes."""
    seqs = journal.store.column(
        "SELECT entry FROM thread_entries "
        "WHERE user_id = ? AND thread = ? AND namespace = ? AND checkpoint = ?",
        (journal.user_id, thread, namespace, id),
    )
    return _in_order(journal, seqs)


def checkpoints_in(
    journal: Journal, where: dict[str, Any], before: str | None = None, limit: int = -1
) -> list[tuple[str, str, str]]:
    """Each one's thread, namespace and id, newest first. `where` may give any of those columns."""
    given = {name: value for name, value in where.items() if value is not None}
    clauses = "".join(f" AND {name} = :{name}" for name in given)
    return journal.store.rows(
        "SELECT DISTINCT thread, namespace, checkpoint FROM thread_entries "
        f"WHERE user_id = :user AND is_checkpoint{clauses} "
        "AND (:before IS NULL OR checkpoint < :before) ORDER BY checkpoint DESC LIMIT :limit",
        given | {"user": journal.user_id, "before": before, "limit": limit},
    )


def was_erased_since(journal: Journal, thread: str, seq: int) -> bool:
    """Whether an erasure after that entry has revised the thread, or taken all of it."""
    sql = "SELECT 1 FROM entries WHERE kind = 'removal' AND step IS NULL AND seq > ? AND status = ?"
    if not journal.store.value(sql, (seq, "erased")):
        return False
    entries = entries_of_thread(journal, thread, journal.user_id)
    return not entries or any(entry.facts.revises and entry.seq > seq for entry in entries)


def add_revision(journal: Journal, entry: ThreadEntry, body: Any) -> None:
    """Others refer to the entry by its id, and find this in its place once its payload is gone."""
    journal.append(replace(entry, ends=entry.position, facts=ThreadFacts(entry.id), body=body))


def _in_order(journal: Journal, seqs: list[int]) -> list[ThreadEntry]:
    entries = (e for e in journal.fetch(seqs) if isinstance(e, CheckpointEntry | WritesEntry))
    return sorted(entries, key=lambda entry: entry.position)
