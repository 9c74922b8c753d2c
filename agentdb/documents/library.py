"""The documents in the file: add and remove versions, read them, search them."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import PurePosixPath
from typing import Any, Literal

import msgspec

from agentdb.base.passages import Passage
from agentdb.base.records import Json, new_id
from agentdb.documents import filters
from agentdb.documents.hit import Hit
from agentdb.documents.readers import Document, is_markdown
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.host.settings import Chunking
from agentdb.index.chunking import Chunk, split
from agentdb.index.hybrid import HybridIndex
from agentdb.index.items import MAX_PIECES, parts_of
from agentdb.index.ranking import Candidate, rerank
from agentdb.journal import Journal, json_list
from agentdb.models.loading import Models

Change = Literal["added", "updated", "unchanged", "skipped"]

_SPACE = 0
_CURRENT = "document_versions AS d WHERE NOT EXISTS (SELECT 1 FROM entries WHERE ends = d.entry)"


class Version(msgspec.Struct, frozen=True):
    """The payload of a document's entry."""

    collection: str
    source: str
    origin: str | None
    title: str
    metadata: Json
    content_hash: str
    text: str
    chunks: list[Chunk]

    def piece(self, ordinal: int) -> str:
        """A chunk as it is indexed: after what tells the reader where it stands."""
        chunk = self.chunks[ordinal]
        is_file = self.source == self.origin
        title = self.title or (PurePosixPath(self.source).stem if is_file else "")
        return "\n".join(filter(None, (title, chunk.heading, self.text[chunk.start : chunk.end])))

    def pieces(self) -> list[str]:
        return [self.piece(ordinal) for ordinal in range(len(self.chunks))]

    def passage(self, start: int, end: int, heading: str) -> Passage:
        line = self.text.count("\n", 0, start) + 1
        return Passage(self.source, line, self.text[start:end], heading or self.title)


# Called in the transaction that makes a version current (True) or removes its document (False).
OnChange = Callable[[Version, bool], None]


class Library:
    def __init__(self, journal: Journal, host: Host, models: Models, on_change: OnChange) -> None:
        self._on_change = on_change
        self._journal = journal
        self._store = journal.store
        self._host = host
        self._models = models
        self.index = HybridIndex(self._store, host, models, _SPACE, "document_terms", self._pieces)

    def put(
        self, documents: Iterable[Document], collection: str, chunking: Chunking
    ) -> list[tuple[int, Change]]:
        """Each document's current entry, and what became of it. They commit together."""
        prepared = [self._prepare(document, collection, chunking) for document in documents]
        with self._store.transaction():
            return [
                self._commit(version) if isinstance(version, Version) else (version, "unchanged")
                for version in prepared
            ]

    def remove(self, entries: Iterable[int], status: str = "deleted") -> None:
        with self._store.transaction():
            for entry in entries:
                if not self._store.value("SELECT 1 FROM entries WHERE ends = ?", (entry,)):
                    version = self.version(entry)
                    self.index.remove(entry, version.pieces())
                    self._journal.end(entry, status)
                    self._on_change(version, False)

    def rebuild_caches(self, *, queue: bool) -> None:
        with self._store.transaction():
            self.index.rebuild(((e, self.version(e).pieces()) for e in self.current()), queue=queue)

    def current(self, *conditions: filters.Condition, limit: int = -1) -> list[int]:
        where = "".join(f" AND {sql}" for sql, _ in conditions)
        values = [value for _, bound in conditions for value in bound]
        rows = self._store.rows(f"SELECT entry FROM {_CURRENT}{where} LIMIT ?", (*values, limit))
        return [entry for (entry,) in rows]

    def origins(self, collection: str, paths: Sequence[str]) -> list[str]:
        sql, values = filters.under_paths(paths)
        rows = self._store.rows(
            f"SELECT DISTINCT origin FROM {_CURRENT} AND collection = ? AND {sql}",
            (collection, *values),
        )
        return [origin for (origin,) in rows]

    def retraction_of(self, source: str) -> tuple[int, str] | None:
        """The entry of the source's latest version and why it was invalidated, if it was."""
        rows = self._store.rows(
            "SELECT retracted_entry, coalesce(reason, '') FROM retractions WHERE retracted_entry = "
            "(SELECT max(entry) FROM document_versions WHERE source = ?)",
            (source,),
        )
        return (rows[0][0], " ".join(rows[0][1].split())) if rows else None

    def chunk_count(self, entries: Sequence[int]) -> int:
        sql = "SELECT total(facts ->> 'chunks') FROM entries, json_each(?) WHERE seq = value"
        return int(self._store.value(sql, (json_list(entries),)))

    def version(self, entry: int) -> Version:
        body = self._store.value("SELECT CAST(body AS BLOB) FROM payloads WHERE seq = ?", (entry,))
        try:
            return msgspec.json.decode(body or b"", type=Version)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"Entry {entry} is damaged. Run `agentdb verify`.") from error

    def search(
        self,
        query: str,
        top_k: int,
        *,
        where: Mapping[str, Any] | None = None,
        collection: str | None = None,
        paths: Sequence[str] = (),
        use_reranker: bool = True,
    ) -> list[Hit]:
        query = self._host.redactor.text(query).strip()
        conditions = [filters.under_paths(paths)] if paths else []
        if where:
            conditions.append(filters.matching(self._host.redactor.value(where)))
        if collection is not None:
            conditions.append(("collection = ?", [collection]))
        entries = self.current(*conditions) if conditions else None
        if not query or entries == [] or not self.current(limit=1):
            return []
        version = cache(self.version)
        pool = 3 * top_k
        while True:  # many children may share few parents
            found = self.index.search(query, pool, entries)
            hits = self._hits(query, self._still_current(found), top_k, use_reranker, version)
            if len(hits) == top_k or len(found) < pool:
                return hits
            pool = 4 * len(found)

    def _still_current(self, candidates: list[Candidate]) -> list[Candidate]:
        """The indexes are caches that `verify` does not cover, so the journal has the last word."""
        rows = self._store.rows(
            "SELECT entry, (SELECT facts ->> 'chunks' FROM entries WHERE seq = d.entry) "
            f"FROM {_CURRENT} AND entry IN (SELECT value FROM json_each(?))",
            (json_list({parts_of(candidate.item)[0] for candidate in candidates}),),
        )
        chunks = dict(rows)
        places = ((candidate, *parts_of(candidate.item)) for candidate in candidates)
        return [candidate for candidate, entry, ordinal in places if ordinal < chunks.get(entry, 0)]

    def _hits(
        self,
        query: str,
        candidates: list[Candidate],
        top_k: int,
        use_reranker: bool,
        version: Callable[[int], Version],
    ) -> list[Hit]:
        def piece(candidate: Candidate) -> str:
            entry, ordinal = parts_of(candidate.item)
            return version(entry).piece(ordinal)

        if use_reranker and candidates and (scorer := self._models.scorer):
            candidates = rerank(
                candidates, top_k, lambda some: scorer.relevance(query, list(map(piece, some)))
            )
        hits: dict[tuple[int, int], Hit] = {}
        for candidate in candidates:
            entry, ordinal = parts_of(candidate.item)
            parent = (entry, version(entry).chunks[ordinal].parent_start)
            if parent not in hits:
                hits[parent] = self._hit(candidate, version(entry))
            if len(hits) == top_k:
                break
        return list(hits.values())

    def _hit(self, candidate: Candidate, version: Version) -> Hit:
        entry, ordinal = parts_of(candidate.item)
        chunk = version.chunks[ordinal]
        parent = version.passage(chunk.parent_start, chunk.parent_end, chunk.heading)
        return Hit(
            id=f"{self._store.value('SELECT id FROM entries WHERE seq = ?', (entry,))}:{ordinal}",
            content=parent.text,
            score=round(candidate.score, 6),
            logit=candidate.logit,
            source=version.source,
            start_line=parent.start_line,
            end_line=parent.span.end_line,
            chunk_index=ordinal,
            heading=parent.heading,
            collection=version.collection,
            metadata=version.metadata,
            entry=entry,
            match=version.passage(chunk.start, chunk.end, chunk.heading),
            source_paths=[version.origin or version.source],
            vector_matches=int(candidate.closeness is not None),
        )

    def _pieces(self, entry: int) -> tuple[str, list[str]]:
        if not self.current(("entry = ?", [entry])):  # only a damaged queue names such an entry
            return "", []
        version = self.version(entry)
        return version.source, version.pieces()

    def _prepare(self, document: Document, collection: str, chunking: Chunking) -> Version | int:
        """The new version, or the current entry if it says the same. Redacts before it cuts."""
        fields = [collection, document.source, document.origin, document.title, document.metadata]
        *fields, text = self._host.redactor.value([*fields, document.text])
        digest = hashlib.sha256(msgspec.json.encode((fields, text, chunking), order="sorted"))
        entry, known_hash = self._latest(*fields[:3])
        if entry and known_hash == digest.hexdigest():
            return entry
        chunks = split(text, chunking, markdown=is_markdown(document.source))
        if len(chunks) > MAX_PIECES:
            raise UsageError(f"{fields[1]} has over {MAX_PIECES:,} chunks. Raise the chunk size.")
        collection, source, origin, title, metadata = fields
        return Version(
            collection, source, origin, title, metadata, digest.hexdigest(), text, chunks
        )

    def _commit(self, version: Version) -> tuple[int, Change]:
        if retracted := self._store.value(
            "SELECT entry FROM document_versions JOIN entries ON ends = entry "
            "WHERE source = ? AND content_hash = ? AND +kind = 'tombstone'",
            (version.source, version.content_hash),
        ):
            return retracted, "skipped"
        # Looked up again: another process, or this batch, may have written it meanwhile.
        previous, known_hash = self._latest(version.collection, version.source, version.origin)
        if previous and known_hash == version.content_hash:
            return previous, "unchanged"
        if previous:
            self.index.remove(previous, self.version(previous).pieces())
        facts = {"chunks": len(version.chunks)}
        entry = self._journal.append("document", version, id=new_id(), ends=previous, facts=facts)
        stored = msgspec.convert(entry.body, Version)
        self.index.add(entry.seq, stored.pieces())
        self._on_change(stored, True)
        return entry.seq, "updated" if previous else "added"

    def _latest(self, collection: str, source: str, origin: str | None) -> tuple[int | None, str]:
        rows = self._store.rows(
            f"SELECT entry, content_hash FROM {_CURRENT} "
            "AND source = ? AND collection = ? AND +origin IS ?",
            (source, collection, origin),
        )
        return (rows[0][0], rows[0][1]) if rows else (None, "")
