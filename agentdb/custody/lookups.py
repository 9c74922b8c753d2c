"""Look entries up by what has become of their payloads: stored, copied or removed."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from agentdb.journal import Entry, Journal, json_list

_IN = "IN (SELECT value FROM json_each(?))"
_PAGE = 500


class Loss(NamedTuple):
    how: str  # erased, pruned or withheld
    hash: str  # of the entry that says so
    is_copied: bool  # it was so already when it came from another file


def stored_since(journal: Journal, seq: int, wanted: Callable[[str], bool]) -> Iterator[Entry]:
    """The entries after `seq` whose unparsed payload `wanted` accepts.

    For a user, only their own. Never a user's name, without which their data is out of reach.
    """
    seqs: Sequence[int] = range(seq + 1, journal.length() + 1)
    if journal.user is not None:
        seqs = [own for own in journal.users.entries_of(journal.user_id) if own > seq]
    sql = (
        "SELECT seq, CAST(body AS BLOB) FROM payloads CROSS JOIN entries USING (seq) "
        f"WHERE seq {_IN} AND kind != 'user'"
    )
    for start in range(0, len(seqs), _PAGE):
        page = journal.store.rows(sql, (json_list(seqs[start : start + _PAGE]),))
        found = [seq for seq, body in page if wanted(body.decode(errors="replace"))]
        yield from (entry for entry in journal.fetch(found) if entry.body is not None)


def excerpts_of(journal: Journal, seqs: Iterable[int]) -> dict[int, list[int]]:
    """For each of these, the other entries that were copied from the same original."""
    found: dict[int, list[int]] = {}
    for seq, other in journal.store.rows(
        "SELECT e.seq, other.seq FROM entries AS e CROSS JOIN entries AS other "
        "ON other.facts ->> '$.origin.hash' = +coalesce(e.facts ->> '$.origin.hash', e.hash) "
        f"WHERE e.seq {_IN} AND other.seq != e.seq",
        (json_list(seqs),),
    ):
        found.setdefault(seq, []).append(other)
    return found


def removals_among(journal: Journal, seqs: Iterable[int]) -> dict[int, Loss]:
    """For each of these that has lost its payload."""
    gone = journal.store.column(
        f"SELECT seq FROM entries LEFT JOIN payloads USING (seq) WHERE seq {_IN} "
        "AND salt IS NULL AND digest != '' ORDER BY seq",
        (json_list(seqs),),
    )
    sql = (
        "SELECT first_entry, last_entry, how, hash, facts ->> 'copied' "
        "FROM removals JOIN entries ON seq = entry WHERE entry > ?"
    )
    return {
        seq: Loss(how, hash, bool(copied))
        for first, last, how, hash, copied in (journal.store.rows(sql, gone[:1]) if gone else ())
        for seq in gone[bisect_left(gone, first) : bisect_right(gone, last)]
    }
