"""The bytes of attachments. Each is stored once, for as long as some payload names its digest."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha3_256
from typing import Any

from agentdb.base.records import Attached
from agentdb.errors import StoreError
from agentdb.journal.kinds.steps import ModelStep, ToolStep
from agentdb.journal.rows import json_list
from agentdb.store import Store

Blobs = Mapping[str, bytes]  # by digest


def attachments_of(payload: Any) -> tuple[Attached, ...]:
    holder = payload.output if isinstance(payload, ToolStep) else payload
    holder = payload.exchange if isinstance(payload, ModelStep) else holder
    return tuple(getattr(holder, "attachments", ()))


class AttachmentBytes:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, blobs: Blobs) -> None:
        """Call it in the transaction that appends the entry which names them."""
        if blobs:
            sql = "INSERT OR IGNORE INTO attachment_bytes VALUES (?, ?)"
            self._store.write_many(sql, blobs.items())

    def read(self, digest: str) -> bytes:
        data = self._store.value("SELECT data FROM attachment_bytes WHERE digest = ?", (digest,))
        if not isinstance(data, bytes) or sha3_256(data).hexdigest() != digest:
            raise StoreError("An attachment was removed or changed. Run `agentdb verify`.")
        return data

    def named_by(self, payloads: Iterable[Any]) -> dict[str, bytes]:
        digests = {item.digest for payload in payloads for item in attachments_of(payload)}
        return {digest: self.read(digest) for digest in digests if digest}

    def used_since(self, seq: int) -> Iterator[tuple[str, bytes]]:
        """With their digests, one at a time."""
        sql = "SELECT DISTINCT digest FROM attachment_uses WHERE entry > ?"
        for digest in self._store.column(sql, (seq,)):
            yield from self._store.rows(
                "SELECT * FROM attachment_bytes WHERE digest = ?", (digest,)
            )

    def count(self) -> int:
        return int(self._store.value("SELECT count(*) FROM attachment_bytes"))

    def used_by(self, seqs: Iterable[int]) -> list[str]:
        sql = "SELECT digest FROM attachment_uses WHERE entry IN (SELECT value FROM json_each(?))"
        return self._store.column(sql, (json_list(seqs),))

    def remove_unused(self, digests: Iterable[str]) -> None:
        self._store.write(
            "DELETE FROM attachment_bytes WHERE digest IN (SELECT value FROM json_each(?)) "
            "AND NOT EXISTS (SELECT 1 FROM attachment_uses WHERE digest = attachment_bytes.digest)",
            (json_list(digests),),
        )
