"""Copy files' chunks and vectors into Qdrant. The file stays the truth."""

import os
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from qdrant_client import QdrantClient, models
from qdrant_client.http.exceptions import ApiException

from agentdb.base.records import Json
from agentdb.database import AgentDB, core_of
from agentdb.errors import AgentDBError, UsageError
from agentdb.host.listener import Listener
from agentdb.integrations.mirrored import Mirrored, location_of, rewritten
from agentdb.search.items import item_of
from agentdb.search.pin import EmbedderPin, stored_pin

CHUNKS = "agentdb"
NOTES = "agentdb_notes"  # the heads of files, and the entries that are gone for good
_KEY_VARIABLE = "QDRANT_API_KEY"
_PAGE = 256
_DOCUMENTS = """
SELECT seq, hash, EXISTS (SELECT 1 FROM entries WHERE ends = e.seq) OR EXISTS (
         SELECT 1 FROM removals WHERE how != 'withheld' AND seq BETWEEN first_entry AND last_entry
         AND NOT EXISTS (SELECT 1 FROM payloads WHERE seq = e.seq)),
       (SELECT count(DISTINCT item) FROM vectors WHERE item >= seq << 20 AND item < seq + 1 << 20)
FROM entries AS e WHERE kind = 'document' AND step IS NULL
"""


def mirror(
    url: str, files: list[Path], listener: Listener, *, accept_rewritten: bool
) -> list[Mirrored]:
    results = []
    try:
        with closing(_connect(url)) as client:
            if not client.collection_exists(NOTES):
                client.create_collection(NOTES, vectors_config={})
            if client.collection_exists(CHUNKS):
                _index_entry_hashes(client)
            for done, file in enumerate(files):
                listener.progress("Mirroring", done, len(files))
                try:
                    with (
                        AgentDB(file, readonly=True, listener=listener) as db,
                        core_of(db).store.transaction(write=False),
                    ):
                        results.append(_QdrantCopy(client, db, str(file)).run(accept_rewritten))
                except AgentDBError as error:
                    results.append(Mirrored(str(file), "broken", reason=str(error).rstrip(".")))
    except (ApiException, RuntimeError, OSError) as error:  # the last two from a local folder
        raise AgentDBError(f"Qdrant failed: {error}. It is safe to try again.") from error
    listener.progress("Mirroring", len(files), len(files))
    return results


def _connect(url: str) -> QdrantClient:
    parts = urlsplit(url.removeprefix("qdrant+"))
    if parts.scheme == "file" and parts.path:
        return QdrantClient(path=unquote(parts.netloc + parts.path))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise UsageError(
            "--to takes qdrant+https://host:6333 or qdrant+file:///folder. A key goes in "
            f"{_KEY_VARIABLE}."
        )
    key = os.environ.get(_KEY_VARIABLE)
    return QdrantClient(parts.geturl(), api_key=key, timeout=60, check_compatibility=False)


def _index_entry_hashes(client: QdrantClient) -> None:
    """Qdrant Cloud refuses a filter on a field without an index. A local folder has no indexes."""
    is_local = client.init_options.get("path")
    if not is_local and "entry_hash" not in client.get_collection(CHUNKS).payload_schema:
        client.create_payload_index(CHUNKS, "entry_hash", models.PayloadSchemaType.KEYWORD)


class _QdrantCopy:
    """A chunk's id comes from its entry's hash, so copies of a file share their points."""

    def __init__(self, client: QdrantClient, db: AgentDB, name: str) -> None:
        self._client = client
        self._db = db
        self._core = core_of(db)
        self._name = name

    def run(self, accept_rewritten: bool) -> Mirrored:
        if not (found := self._db.verify()).valid:
            return Mirrored(self._name, "broken", reason=found.reason)
        location = location_of(self._db.path)
        for last in self._payloads(NOTES, [location]).values():
            if self._core.journal.hash_at(last["entries"]) != last["head"] and not accept_rewritten:
                return rewritten(self._name, last["head"])
        documents = self._core.store.rows(_DOCUMENTS)
        gone = self._payloads(NOTES, [hash for _, hash, _, _ in documents])
        live = [row for row in documents if row[1] not in gone]
        points = self._remove([hash for _, hash, has_ended, _ in live if has_ended])
        wanted = {hash: (seq, chunks) for seq, hash, has_ended, chunks in live if not has_ended}
        added, written = self._add(wanted)
        if found.head:
            self._note({location: {"head": found.head, "entries": found.entries}})
        status = "updated" if points + written else "unchanged"
        return Mirrored(self._name, status, added, points + written)

    def _remove(self, hashes: list[str]) -> int:
        """The note comes last, so a mirror that was cut short deletes them the next time."""
        count = 0
        for page in _pages(hashes):
            match = models.FieldCondition(key="entry_hash", match=models.MatchAny(any=page))
            if self._client.collection_exists(CHUNKS):
                count += self._client.count(CHUNKS, models.Filter(must=match)).count
                self._client.delete(CHUNKS, models.Filter(must=match))
            self._note({hash: {"gone": hash} for hash in page})
        return count

    def _add(self, wanted: dict[str, tuple[int, int]]) -> tuple[int, int]:
        """Returns how many documents and points it wrote."""
        if waiting := sum(not chunks for _, chunks in wanted.values()):
            self._core.host.listener.notice(
                f"{waiting:,} documents of {self._name} have no vectors, and are left out."
            )
        if (pin := stored_pin(self._core.store)) is None or waiting == len(wanted):
            return 0, 0
        self._require_collection(pin)
        # A document's last chunk is written last, so it tells that the rest are there.
        lasts = {f"{hash} {chunks - 1}": hash for hash, (_, chunks) in wanted.items() if chunks}
        there = self._payloads(CHUNKS, list(lasts), fields=["entry_hash"])
        missing = [hash for key, hash in lasts.items() if key not in there]
        batch, count = [], 0
        for point in (p for hash in missing for p in self._points(hash, wanted[hash][0])):
            batch.append(point)
            count += 1
            if len(batch) == _PAGE:
                self._client.upsert(CHUNKS, batch)
                batch = []
        if batch:
            self._client.upsert(CHUNKS, batch)
        return len(missing), count

    def _require_collection(self, pin: EmbedderPin) -> None:
        embedder = {"name": pin.name, "identity": pin.identity}
        if not self._client.collection_exists(CHUNKS):
            self._note({"embedder": embedder})
            size = models.VectorParams(size=pin.dimensions, distance=models.Distance.COSINE)
            self._client.create_collection(CHUNKS, vectors_config=size)
            _index_entry_hashes(self._client)
        known = self._payloads(NOTES, ["embedder"]).get("embedder")
        if known is None or known["identity"] != pin.identity:
            maker = known["name"] if known else "another program"
            raise UsageError(
                f"its vectors are of {pin.name}, and those in the collection {CHUNKS} are of "
                f"{maker}. To change over, delete that collection and mirror again"
            )

    def _points(self, hash: str, seq: int) -> Iterator[models.PointStruct]:
        """A chunk that has several vectors gets their mean."""
        import numpy as np

        store, version = self._core.store, self._core.knowledge.library.version(seq)
        user = store.value("SELECT user FROM documents WHERE entry = ?", (seq,))
        for index, chunk in enumerate(version.chunks):
            sql = "SELECT embedding FROM vectors WHERE item = ?"
            if blobs := store.column(sql, (item_of(seq, index),)):
                vector = np.mean([np.frombuffer(blob, "<f4") for blob in blobs], axis=0)
                payload = {
                    "text": version.text[chunk.start : chunk.end],
                    "heading": chunk.heading,
                    "chunk_index": index,
                    "source": version.source,
                    "title": version.title,
                    "collection": version.collection,
                    "metadata": version.metadata,
                    "user": user,
                    "file_id": self._core.journal.file_id(),
                    "entry_hash": hash,
                }
                yield models.PointStruct(
                    id=_id_of(f"{hash} {index}"), vector=vector.tolist(), payload=payload
                )

    def _note(self, notes: dict[str, Json]) -> None:
        points = [models.PointStruct(id=_id_of(k), vector={}, payload=v) for k, v in notes.items()]
        self._client.upsert(NOTES, points)

    def _payloads(self, collection: str, keys: list[str], fields: Any = True) -> dict[str, Json]:
        found = {}
        for page in _pages(keys):
            key_of = {_id_of(key): key for key in page}
            for point in self._client.retrieve(collection, list(key_of), with_payload=fields):
                found[key_of[str(point.id)]] = point.payload or {}
        return found


def _id_of(key: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"agentdb:{key}"))


def _pages(values: list[str]) -> Iterator[list[str]]:
    return (values[start : start + _PAGE] for start in range(0, len(values), _PAGE))
