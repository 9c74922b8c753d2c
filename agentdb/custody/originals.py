"""Know an entry in any file that it was copied to, by the hash that it first had."""

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from agentdb.journal import Journal, json_list
from agentdb.journal.kinds.entry import DamagedEntryError, Origin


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
