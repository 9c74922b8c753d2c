"""Choose which of another file's LangGraph threads can go on in this one."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from agentdb.custody.keeping_out import KeepingOut
from agentdb.custody.lookups import Originals
from agentdb.custody.parcel import Parcel
from agentdb.journal import Entry
from agentdb.journal.kinds.threads import ThreadEntry
from agentdb.journal.threads import entries_of_thread
from agentdb.memory.knowledge import Knowledge

Packed = Callable[[list[Entry]], Parcel]  # under this file's key, by which its users are known


class Thread(NamedTuple):
    name: str
    user: str | None
    entries: list[ThreadEntry]


def threads_in(source: Knowledge) -> Iterator[Thread]:
    journal = source.journal
    for user, name in journal.store.rows("SELECT DISTINCT user_id, thread FROM thread_entries"):
        yield Thread(name, journal.user_name(user), entries_of_thread(journal, name, user))


def lacking_in(
    target: Knowledge, source: Knowledge, thread: Thread, packed: Packed
) -> list[ThreadEntry] | None:
    """None if they do not follow on from this file's. Call it in the transaction that adds them.

    A checkpoint is built on earlier ones, so it can neither be read without what was removed from
    them here, nor be trusted not to repeat that.
    """
    journal = target.journal
    here = {entry.id: entry for entry in journal.with_ids(entry.id for entry in thread.entries)}
    if not (new := [entry for entry in thread.entries if entry.id not in here]):
        return []
    ours = entries_of_thread(journal, thread.name, journal.for_user(thread.user).user_id)
    has_gone_on = ours and not source.journal.with_ids([ours[-1].id])
    has_lost_text = any(
        own.body is None and journal.revised(own).body != entry.body
        for entry in thread.entries
        if (own := here.get(entry.id))
    )
    return None if has_gone_on or has_lost_text or _user_was_erased(target, packed, new[0]) else new


def _user_was_erased(target: Knowledge, packed: Packed, entry: Entry) -> bool:
    if not target.journal.marks.exist():
        return False
    return KeepingOut(target, packed([entry]), Originals(target.journal)).knows(entry)
