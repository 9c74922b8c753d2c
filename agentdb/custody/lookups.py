"""Look entries up by where they came from, and by what has become of their payloads."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.kinds.entry import DamagedEntryError, Origin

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
        seqs = [own for own in journal.users.entries_of(*journal.user_ids) if own > seq]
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


class Originals:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._store = journal.store
        self._written_at = lru_cache(1024)(self._hashes_at)

    def origins_of(self, seqs: Iterable[int]) -> dict[int, Origin]:
        """Where each of this file's entries was first written."""
        file, origins = str(self._journal.file_id()), {}
        for seq, hash, at, origin in self._store.rows(
            "SELECT seq, hash, recorded_at, facts -> 'origin' FROM entries "
            "WHERE seq IN (SELECT value FROM json_each(?))",
            (json_list(seqs),),
        ):
            try:
                origins[seq] = (
                    msgspec.json.decode(origin, type=Origin) if origin else Origin(file, hash, at)
                )
            except msgspec.DecodeError as error:
                raise DamagedEntryError(seq) from error
        return origins

    def find(self, origin: Origin, hint: int = 0) -> int | None:
        """The entry itself. `hint` is its number elsewhere, which a plain copy of a file shares."""
        sql = (
            "SELECT seq FROM entries WHERE facts ->> '$.origin.hash' = ?1 "
            "AND facts ->> '$.origin.excerpt' IS NULL "
            "UNION ALL SELECT seq FROM entries WHERE seq = ?2 AND hash = ?1"
        )
        if seq := self._store.value(sql, (origin.hash, hint)):
            return int(seq)
        is_ours = origin.file == self._journal.file_id()
        return self._written_at(origin.at).get(origin.hash) if is_ours else None

    def excerpts(self, origin: Origin) -> list[int]:
        sql = (
            "SELECT seq FROM entries WHERE facts ->> '$.origin.hash' = ? "
            "AND facts ->> '$.origin.excerpt'"
        )
        return self._store.column(sql, (origin.hash,))

    def _hashes_at(self, time: str) -> dict[str, int]:
        """Hashes have no index, but times never decrease along the chain."""
        first, after = self._journal.first_at(time), self._journal.first_at(f"{time}~")
        sql = "SELECT hash, seq FROM entries WHERE seq >= ? AND seq < ?"
        return dict(self._store.rows(sql, (first, after)))
