"""The documents in the file: add and remove versions, read them, search them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal

import msgspec
from msgspec.structs import astuple, replace

from agentdb.base.passages import Passage
from agentdb.base.records import Json, each_string, new_id
from agentdb.base.text import one_line, outside_placeholders
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.host.settings import Chunking
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.kinds.knowledge import Chunk, DocumentEntry, DocumentFacts, Version
from agentdb.journal.kinds.steps import DocumentFilter, Setup
from agentdb.journal.users import SHARED
from agentdb.redact import TextSource
from agentdb.search import filters
from agentdb.search.chunking import cut, has_same_words
from agentdb.search.hybrid import HybridIndex
from agentdb.search.items import MAX_PIECES, ORDINAL_BITS, Searcher, parts_of
from agentdb.search.keywords import MOST_CHARS_SCRUBBED
from agentdb.search.models import Models
from agentdb.search.ranking import Candidate, lead_and_text, parent_of, reranked
from agentdb.search.readers import Document
from agentdb.search.vector_queue import DOCUMENTS, Embeddable

Strategy = Literal["short_term", "vector", "graph", "hybrid"]

Change = Literal["added", "updated", "unchanged", "invalidated", "erased"]

_POOL = 40  # candidates that each index gives, at least
_CURRENT = "document_versions AS d WHERE NOT EXISTS (SELECT 1 FROM entries WHERE ends = d.entry)"
# A user's document hides a shared one of the same name.
_NOT_HIDDEN = (
    "NOT EXISTS (SELECT 1 FROM document_versions AS own WHERE own.user_id = ? "
    "AND own.source = d.source AND own.collection = d.collection "
    "AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = own.entry))"
)


class Hit(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    content: str
    score: float  # 0 to 1, comparable between queries
    logit: float | None = None  # the reranker's own score, if it read this hit
    source: str
    start_line: int = 1
    end_line: int = 1
    chunk_index: int = 0
    heading: str = ""  # it starts with the page, slide or sheet, and ends with a table's header
    collection: str | None = None
    metadata: Json = {}
    entry: int
    match: Passage  # the part of `content` that matched
    strategy: Strategy = "vector"
    vector_matches: int = 0
    graph_hops: int = 0
    source_paths: list[str] = []
    node: Json | None = None  # with `neighbours=True`: the source's node and its edges

    @property
    def passage(self) -> Passage:
        return Passage(self.source, self.start_line, self.content, self.heading)


def _pieces_of(version: Version) -> list[str]:
    return ["".join(lead_and_text(version, ordinal)) for ordinal in range(len(version.chunks))]


def _passage_of(version: Version, start: int, end: int, heading: str) -> Passage:
    line = version.text.count("\n", 0, start) + 1
    if not heading.startswith(version.title):
        heading = f"{version.title} > {heading}" if heading else version.title
    return Passage(version.source, line, version.text[start:end], heading)


# Called in the transaction that makes a version current (True) or removes its document (False).
OnChange = Callable[[DocumentEntry, bool], None]


class Library:
    """One user's documents. It also finds the shared ones, but never changes those."""

    def __init__(
        self,
        journal: Journal,
        host: Host,
        models: Models,
        on_change: OnChange,
        index: HybridIndex | None = None,
    ) -> None:
        """A user's library is given the file's `index`, since all users share one."""
        self._on_change = on_change
        self._journal = journal
        self._store = journal.store
        self._host = host
        self._models = models
        self.index = index or HybridIndex(
            self._store, host, models, DOCUMENTS, "document_terms", self._pieces
        )
        if index is None:
            self.index.require_current_terms(self.all_pieces)

    def put(
        self, documents: Iterable[Document], collection: str, chunking: Chunking
    ) -> list[tuple[int, Change]]:
        """Each document's current entry, and what became of it. They commit together."""
        prepared = [self._prepare(document, collection, chunking) for document in documents]
        size = sum(len(new.payload.text) for new in prepared if isinstance(new, DocumentEntry))
        with self._store.transaction(), self.index.keywords.in_bulk(size > MOST_CHARS_SCRUBBED):
            return [
                self._commit(new) if isinstance(new, DocumentEntry) else (new, "unchanged")
                for new in prepared
            ]

    def remove(self, entries: Iterable[int], status: str = "deleted") -> None:
        with self._store.transaction():
            documents = self._journal.fetch(entries, DocumentEntry)
            self.unindex(documents)
            for document in documents:
                if not self._journal.how_ended(document.seq):
                    self._journal.end(document.seq, status)
                    self._on_change(document, False)

    def revise(self, entry: DocumentEntry, document: Document, collection: str) -> None:
        """Add a version that takes the id of one which has ended, or whose text is gone."""
        new = self._prepare(document, collection, self._host.config.chunking)
        if isinstance(new, DocumentEntry):
            facts, seals = replace(new.facts, revises=entry.id), {**entry.seals, **new.seals}
            self._add(replace(new, ends=entry.position, facts=facts, seals=seals))

    def make_findable(self, entry: DocumentEntry) -> None:
        self.index.add(entry.seq, _pieces_of(entry.payload))

    def unindex(self, entries: Iterable[Entry]) -> None:
        """Take documents out of the indexes. Call it before they end or lose their payloads."""
        documents = (entry for entry in entries if isinstance(entry, DocumentEntry))
        current = (entry for entry in documents if not self._journal.how_ended(entry.seq))
        self.index.remove({entry.seq: _pieces_of(entry.payload) for entry in current})

    def all_pieces(self) -> Iterator[tuple[int, list[str]]]:
        return ((entry, _pieces_of(self.version(entry))) for entry in self._current())

    def is_empty(self) -> bool:
        return not self._current(self._visible(), limit=1)

    def collections(self) -> list[str]:
        sql, values = self._visible()
        return self._store.column(f"SELECT DISTINCT collection FROM {_CURRENT} AND {sql}", values)

    def named(self, source: str, collection: str | None = None) -> list[int]:
        """The current versions of a source."""
        return self._current(self._own(), *self._conditions(source=source, collection=collection))

    def read_from(self, origin: str, collection: str) -> list[int]:
        """The current versions of the documents in a file."""
        return self._current(self._own(), *self._conditions(origin=origin, collection=collection))

    def holds_any(self, where: Mapping[str, Any] | None, collection: str | None) -> bool:
        conditions = self._conditions((), where, collection=collection)
        return bool(self._current(self._visible(), *conditions, limit=1))

    def latest_in_scope(self, source: str, setup: Setup) -> int | None:
        """The current version of a source, if a run that is set up so may find it."""
        only = setup.only or DocumentFilter()
        allowed = self._conditions(
            setup.scope, only.where, source=source, collection=only.collection
        )
        return max(self._current(self._visible(), *allowed), default=None)

    def every_version(
        self, name: str, collection: str | None = None, *, shared: bool = False
    ) -> list[int]:
        """Of a source, or of all the sources in a file. Those that have ended are among them."""
        sql = (
            "SELECT entry FROM document_versions "
            "WHERE ((user_id = ?3 AND source IN (SELECT value FROM json_each(?1))) "
            "OR (user_id = ?3 AND origin IN (SELECT value FROM json_each(?1)) AND ?2 IS NULL)) "
            "AND coalesce(collection = ?2, 1)"
        )
        names = json_list(self._host.redactor.forms_of(name))
        users = [SHARED] if shared else self._journal.user_ids
        return [seq for id in users for seq in self._store.column(sql, (names, collection, id))]

    def _own(self) -> filters.Condition:
        return "user_id = ?", [self._journal.user_id]

    def _visible(self) -> filters.Condition:
        if not (user := self._journal.user_id):
            return self._own()
        return f"user_id IN ('', ?) AND (user_id != '' OR {_NOT_HIDDEN})", [user, user]

    def _reader(self, conditions: list[filters.Condition]) -> Searcher | None:
        if not self._journal.users.exist():
            return None
        user, (sql, values) = self._journal.user_id, self._visible()
        chunks = "(SELECT facts ->> 'chunks' FROM entries WHERE seq = d.entry)"
        pieces = self._store.value(f"SELECT total({chunks}) FROM {_CURRENT} AND {sql}", values)
        return Searcher(user, self._current(self._own(), *conditions) if user else (), int(pieces))

    def _conditions(
        self, paths: Sequence[str] = (), where: Mapping[str, Any] | None = None, **names: str | None
    ) -> list[filters.Condition]:
        """SQL for a search's scope and filter. Names are redacted first, as the file's are."""
        redact = self._host.redactor.text
        given = [(f"{key} = ?", [redact(name)]) for key, name in names.items() if name is not None]
        given += [filters.matching(each_string(where, redact))] if where else []
        return [*given, *([filters.under_paths(list(map(redact, paths)))] if paths else [])]

    def _current(self, *conditions: filters.Condition, limit: int = -1) -> list[int]:
        where = "".join(f" AND {sql}" for sql, _ in conditions)
        values = [value for _, bound in conditions for value in bound]
        return self._store.column(f"SELECT entry FROM {_CURRENT}{where} LIMIT ?", (*values, limit))

    def origins(self, collection: str, paths: Sequence[str]) -> dict[str, str]:
        """The files that were read from there: each one's real name, by its name as stored."""
        sql, values = filters.under_paths(paths)
        rows = self._store.rows(
            f"SELECT origin, entry FROM {_CURRENT} AND user_id = ? AND collection = ? AND {sql}",
            (self._journal.user_id, collection, *values),
        )
        vaults = self._journal.vaults
        return {
            name: vaults.new(vaults.seals_in([entry], name)).restored(name)
            if "[REDACTED:" in name
            else name
            for name, entry in dict(rows).items()
        }

    def retraction_of(self, source: str) -> tuple[int, str] | None:
        """The entry of the source's latest version and why it was invalidated, if it was."""
        rows = self._store.rows(
            "SELECT retracted_entry, coalesce(reason, '') FROM retractions WHERE retracted_entry = "
            "(SELECT max(entry) FROM document_versions WHERE user_id IN ('', ?) AND source = ?)",
            (self._journal.user_id, source),
        )
        return (rows[0][0], one_line(rows[0][1])) if rows else None

    def chunk_count(self, entries: Sequence[int]) -> int:
        sql = "SELECT total(facts ->> 'chunks') FROM entries, json_each(?) WHERE seq = value"
        return int(self._store.value(sql, (json_list(entries),)))

    def chunks_without_vectors(self) -> int:
        """Of the documents that wait for the embedder, if there is one."""
        sql = (
            "SELECT total(facts ->> 'chunks') - total((SELECT count(DISTINCT item) FROM vectors "
            f"WHERE item >= seq << {ORDINAL_BITS} AND item < (seq + 1) << {ORDINAL_BITS})) "
            "FROM unembedded CROSS JOIN entries ON seq = entry WHERE space = ?"
        )
        return int(self._store.value(sql, (DOCUMENTS,))) if self._models.may_embed else 0

    def version(self, entry: int) -> Version:
        return self._journal.get(entry, DocumentEntry).payload

    def has_text(self, entry: int, text: str) -> bool:
        version = self._journal.get(entry, DocumentEntry).body
        return version is not None and version.text.rstrip() == text.rstrip()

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
        conditions = self._conditions(paths, where, collection=collection)
        entries = self._current(self._visible(), *conditions) if conditions else None
        if not query or entries == [] or self.is_empty():
            return []
        version, reader = cache(self.version), self._reader(conditions)
        pool = max(_POOL, 2 * top_k + 20)
        while True:  # many children may share few parents
            found = self.index.search(query, pool, entries, reader=reader)
            current = self._still_current(found[:pool])
            parents: set[tuple[int, int]] = set()
            for candidate in current:
                parents.add(parent_of(candidate, version))
                if len(parents) == top_k:
                    break
            if len(parents) == top_k or len(found) < pool:
                return self._hits(query, current, top_k, use_reranker, version)
            pool *= 4

    def _still_current(self, candidates: list[Candidate]) -> list[Candidate]:
        """Drop candidates that the journal does not back. `verify` does not cover the indexes."""
        visible, values = self._visible()
        rows = self._store.rows(
            "SELECT entry, (SELECT facts ->> 'chunks' FROM entries WHERE seq = d.entry) "
            f"FROM {_CURRENT} AND +{visible} AND entry IN (SELECT value FROM json_each(?))",
            (*values, json_list({parts_of(candidate.item)[0] for candidate in candidates})),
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
        if use_reranker and candidates and (scorer := self._models.scorer_for(query)):
            candidates = reranked(scorer, query, candidates, top_k, version)
        hits: dict[tuple[int, int], Hit] = {}
        for candidate in candidates:
            if (parent := parent_of(candidate, version)) not in hits:
                hits[parent] = self._hit(candidate, version(parent[0]))
            if len(hits) == top_k:
                break
        return list(hits.values())

    def _hit(self, candidate: Candidate, version: Version) -> Hit:
        entry, ordinal = parts_of(candidate.item)
        chunk = version.chunks[ordinal]
        parent = _passage_of(version, chunk.parent_start, chunk.parent_end, chunk.heading)
        sql = "SELECT coalesce(id, facts ->> 'revises') FROM entries WHERE seq = ?"
        return Hit(
            id=f"{self._store.value(sql, (entry,))}:{ordinal}",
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
            match=_passage_of(version, chunk.start, chunk.end, chunk.heading),
            source_paths=[version.origin or version.source],
            vector_matches=int(candidate.closeness is not None),
        )

    def _pieces(self, entry: int) -> Embeddable:
        if not self._current(("entry = ?", [entry])):  # only a damaged queue names such an entry
            return Embeddable("", [])
        version = self.version(entry)
        return Embeddable(version.source, [[piece] for piece in _pieces_of(version)])

    def _prepare(
        self, document: Document, collection: str, chunking: Chunking
    ) -> DocumentEntry | int:
        """The new version, or the current entry if it says the same. Redacts before it cuts."""
        fields = [collection, document.source, document.origin, document.title, document.metadata]
        vault = self._journal.vaults.new()
        *fields, text = vault.sealing(TextSource.DOCUMENT).value([*fields, document.text])
        if vault:  # the other fields are looked up, so they keep a repeat
            fields[3], text = vault.value([fields[3], text], TextSource.DOCUMENT)
        digest = hashlib.sha256(msgspec.json.encode((fields, text, chunking), order="sorted"))
        digest.update(b"sealed" if vault else b"")  # formats 1 and 2 kept no values
        entry, known_hash = self._latest(*fields[:3])
        if entry and known_hash == digest.hexdigest():
            return entry
        chunks = cut(document.source, text, chunking)
        if vault:
            moved = partial(outside_placeholders, text)
            chunks = [
                Chunk(moved(start), moved(end), moved(parent_start), moved(parent_end), heading)
                for start, end, parent_start, parent_end, heading in map(astuple, chunks)
            ]
        if len(chunks) > MAX_PIECES:
            raise UsageError(f"{fields[1]} has over {MAX_PIECES:,} chunks. Raise the chunk size.")
        collection, source, origin, title, metadata = fields
        version = Version(
            collection, source, origin, title, metadata, digest.hexdigest(), text, chunks
        )
        facts = DocumentFacts(len(chunks))
        return DocumentEntry(facts=facts, body=version, seals=vault.seals_for(version))

    def retraction_of_text(self, version: Version) -> int | None:
        """The entry with the same words of the same source, if that was invalidated."""
        retracted = self._store.column(
            "SELECT entry FROM document_versions JOIN entries ON ends = entry "
            "WHERE user_id IN ('', ?) AND source = ? AND collection = ? AND +kind = 'tombstone'",
            (self._journal.user_id, version.source, version.collection),
        )
        return next(
            (s for s in retracted if has_same_words(self.version(s).text, version.text)), None
        )

    def _commit(self, new: DocumentEntry) -> tuple[int, Change]:
        version = new.payload
        if retracted := self.retraction_of_text(version):
            return retracted, "invalidated"
        # Looked up again: another process, or this batch, may have written it meanwhile.
        previous, known_hash = self._latest(version.collection, version.source, version.origin)
        if previous and known_hash == version.content_hash:
            return previous, "unchanged"
        marks = self._journal.marks
        if marks.exist() and marks.counts([marks.of_source(version, self._journal.user)]):
            is_revised = previous and self._journal.get(previous, DocumentEntry).is_revision
            return (previous, "unchanged") if previous and is_revised else (0, "erased")
        if previous:
            self.index.remove({previous: _pieces_of(self.version(previous))})
        entry = self._add(replace(new, id=new_id(), ends=previous))
        return entry.seq, "updated" if previous else "added"

    def _add(self, entry: DocumentEntry) -> DocumentEntry:
        entry = self._journal.append(entry)
        self.make_findable(entry)
        self._on_change(entry, True)
        return entry

    def _latest(self, collection: str, source: str, origin: str | None) -> tuple[int | None, str]:
        rows = self._store.rows(
            f"SELECT entry, content_hash FROM {_CURRENT} "
            "AND user_id = ? AND source = ? AND collection = ? AND +origin IS ?",
            (self._journal.user_id, source, collection, origin),
        )
        return (rows[0][0], rows[0][1]) if rows else (None, "")
