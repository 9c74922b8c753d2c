"""A keyword index and a vector index over the same pieces of text, kept in step and fused.

The file is pinned to the embedder that made its vectors, and takes none from another.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
from msgspec import Meta

from agentdb.base.compat import lazy
from agentdb.base.threads import on_threads
from agentdb.errors import AgentDBError, ModelUnavailableError, UsageError
from agentdb.host import Host
from agentdb.journal import json_list
from agentdb.journal.users import owner_of
from agentdb.search.backlog import Backlog, Piece, delaying_forks
from agentdb.search.items import Searcher, item_of, parts_of
from agentdb.search.keywords import KeywordIndex
from agentdb.search.models import Models
from agentdb.search.ranking import Candidate, best_first
from agentdb.store import Store
from agentdb.store.faults import damaged_cache

if TYPE_CHECKING:
    from agentdb.search.embeddings import Embedder, Floats
    from agentdb.search.vectors import VectorIndex


PIN_KEY = "embedder"
_UNRELATED = (
    "The invoice is due at the end of the month.",
    "Glaciers carve deep valleys over thousands of years.",
    "Restart the server after you change the port.",
    "She won the final in three sets.",
    "Simmer the lentils until they are soft.",
    "The enzyme binds to a receptor on the cell's surface.",
)

_ANY_PENDING = "SELECT 1 FROM unembedded WHERE space = ? LIMIT 1"
_BATCH = 64  # pieces embedded between two commits
MOST_ON_DEMAND = 500  # entries that were put off, and that a search embeds for itself
_DELAY_SECONDS = 0.05  # before the thread begins, so that it takes several runs' entries at once
_STORE_SECONDS = 1.0  # between two commits of what it has made
_USERS_SPACES = 2
_POOL = 100  # candidates taken from each index


class EmbedderPin(msgspec.Struct, frozen=True):
    name: str
    identity: str
    dimensions: Annotated[int, Meta(ge=1)]
    # The cosine of unrelated texts: near 0 for some models, 0.7 for others.
    baseline: Annotated[float, Meta(ge=0, lt=1)]


def stored_pin(store: Store) -> EmbedderPin | None:
    return store.cached_as(PIN_KEY, EmbedderPin)


def check_pin(store: Store, embedder: "Embedder") -> EmbedderPin | None:
    pin = stored_pin(store)
    # Asked again, because another process may have pinned its embedder in between.
    if pin is None and store.value("SELECT 1 FROM vectors") and not (pin := stored_pin(store)):
        raise damaged_cache(store.path)
    if pin and pin.identity != embedder.identity:
        other = "other weights or settings of it" if pin.name == embedder.name else embedder.name
        raise UsageError(
            f"The vectors in {store.path} were made by {pin.name}, and cannot be mixed with those "
            f"of {other}. Restore the `embedder` setting, or run `agentdb reindex`; it can be "
            "stopped and resumed."
        )
    return pin


def pin_embedder(store: Store, embedder: "Embedder") -> EmbedderPin:
    if pin := check_pin(store, embedder):
        return pin
    pin = _measured_pin(embedder)
    with store.transaction():
        check_pin(store, embedder)
        store.cache(PIN_KEY, pin)
    return pin


@lru_cache(maxsize=4)
def _measured_pin(embedder: "Embedder") -> EmbedderPin:
    vectors = [matrix[0] for matrix in embedder.embed_documents(_UNRELATED)]
    cosines = [float(a @ b) for i, a in enumerate(vectors) for b in vectors[:i]]
    usable = [cosine for cosine in cosines if abs(cosine) < 0.95] or [0.0]
    return EmbedderPin(
        embedder.name, embedder.identity, len(vectors[0]), max(sum(usable) / len(usable), 0)
    )


def drop_vectors(store: Store) -> None:
    """Forget every vector, and which embedder made them."""
    store.write("DELETE FROM vectors; DELETE FROM vector_blocks; DELETE FROM unembedded")
    store.cache(PIN_KEY, None)


class Embeddable(NamedTuple):
    name: str  # of the entry, for people
    pieces: list[list[str]]  # for each piece, the texts whose vectors stand for it


Pieces = Callable[[int], Embeddable]


class HybridIndex:
    def __init__(
        self, store: Store, host: Host, models: Models, space: int, table: str, pieces: Pieces
    ) -> None:
        self._store = store
        self._host = host
        self._models = models
        self._space = space
        self._pieces = pieces
        self.keywords = KeywordIndex(store, table)
        self._backlog = Backlog(self._make_pending, self.finish)
        self._owes_vectors = False  # for entries that this handle has put off
        self._stored_at = 0.0

    @lazy
    def vectors(self) -> "VectorIndex":
        from agentdb.search.vectors import VectorIndex  # it loads numpy

        return VectorIndex(self._store, self._space)

    @lazy
    def users_vectors(self) -> "VectorIndex":
        """The vectors of users' own entries. They are looked up by entry, and never scanned."""
        from agentdb.search.vectors import VectorIndex

        return VectorIndex(self._store, self._space + _USERS_SPACES)

    def close(self) -> None:
        """Free the vectors' codes, which can take hundreds of megabytes."""
        self.__dict__.pop("vectors", None)

    def finish(self) -> None:
        """Before closing: end the thread, and store the vectors of all that was put off."""
        self._backlog.stop()
        is_owed, self._owes_vectors = self._owes_vectors, False
        if is_owed:
            try:
                with self._store.call():
                    self.embed_pending()
            except AgentDBError as error:
                self._host.notice_once(f"The latest texts were left without vectors. {error}")

    def add(self, entry: int, pieces: Sequence[str]) -> None:
        """Call in the entry's transaction. Keywords work at once, vectors after `embed_pending`."""
        self.keywords.add(entry, pieces)
        self._store.write("REPLACE INTO unembedded VALUES (?, ?)", (entry, self._space))

    def remove(self, pieces: Mapping[int, Sequence[str]]) -> None:
        """Remove entries from both indexes. `pieces` has, by entry, the texts that were added."""
        if pieces:
            self.keywords.remove(pieces)
            self.vectors.remove(pieces)
            self._store.write_many("DELETE FROM unembedded WHERE entry = ?", zip(pieces))

    def require_current_terms(self, entries: Callable[[], Iterable[tuple[int, list[str]]]]) -> None:
        """Rebuild an index whose terms another version made, before anything is taken out of it."""
        if self.keywords.is_of_this_version() or self.keywords.is_empty():
            return
        if self._store.readonly:
            self._store.notice(
                f"Another version of agentdb indexed {self._store.path}, so a search may miss "
                "keywords. Run `agentdb reindex`."
            )
            return
        with self._store.transaction():
            self.rebuild(entries(), queue=False)

    def rebuild(self, entries: Iterable[tuple[int, list[str]]], *, queue: bool) -> None:
        """Index the keywords of exactly these entries; with `queue`, have them embedded too."""
        self.keywords.clear()
        if queue:
            self._store.write("DELETE FROM unembedded WHERE space = ?", (self._space,))
        for entry, pieces in entries:
            if pieces:
                (self.add if queue else self.keywords.add)(entry, pieces)

    def pending(self) -> int:
        sql = "SELECT count(*) FROM unembedded WHERE space = ?"
        return int(self._store.value(sql, (self._space,)))

    def embed_pending(self) -> int:
        """Returns how many entries got their vectors. It commits as it goes, so it can resume."""
        done = embedded = 0
        if self._store.value(_ANY_PENDING, (self._space,)) and (embedder := self._models.embedder):
            total = self.pending()
            try:
                pin = pin_embedder(self._store, embedder)
                last = 0
                while batch := self._next_batch(last):
                    self._host.listener.progress("Embedding", done, max(total, done + 1))
                    embedded += self._embed(embedder, pin, batch)
                    done, last = done + len(batch), max(batch)
            except ModelUnavailableError as error:
                self._models.lose_embedder(error)
            self._host.listener.progress("Embedding", done, done)
            self.vectors.seal()
        return embedded

    def embed_later(self) -> None:
        """Leave what is pending to the thread, and store what that has made meanwhile."""
        if not self._models.may_embed:
            return
        self._owes_vectors = True
        if time.monotonic() - self._stored_at > _STORE_SECONDS:
            self.store_held()
        self._backlog.start(_DELAY_SECONDS)

    def store_held(self) -> None:
        """Store the vectors that the thread and searches have made. It makes none."""
        if not (items := self._backlog.items()) or not (embedder := self._models.embedder):
            return
        self._stored_at = time.monotonic()
        pin = pin_embedder(self._store, embedder)
        with self._store.transaction():
            entries = self._pending_among(list({parts_of(item)[0] for item in items}))
            self._embed(embedder, pin, {e: self._pieces(e) for e in entries}, only_held=True)
        self._backlog.drop(items)
        self.vectors.seal()

    def search(
        self,
        query: str,
        wanted: int,
        entries: Sequence[int] | None,
        rephrase: Callable[[list[int]], str] | None = None,
        reader: Searcher | None = None,
        favoured: Sequence[int] = (),
    ) -> list[Candidate]:
        """Candidates among `entries`, best first, before any reranking.

        `rephrase` sees the items that keywords found, and gives the text to embed.
        The best of the `favoured` entries are candidates, however many others are better.
        """
        pool = max(_POOL, wanted)
        search = partial(self.keywords.search_as, reader) if reader else self.keywords.search
        embedder = self._embedder_for(query)
        beside = [partial(embedder.embed_query, query)] if embedder and not rephrase else []
        with on_threads(beside, 1) as early:  # the model and SQLite each take a core
            bm25 = search(query, 2 * pool, entries)
            wait(early)
        matched = list(bm25)[:pool]
        if favoured:
            bm25 |= (extra := search(query, pool, favoured))
            matched = list(dict.fromkeys([*matched, *extra]))
        text, closeness = rephrase(matched) if rephrase else query, {}
        if embedder:
            try:
                unstored = self._on_demand(embedder, entries, reader)
                pin = check_pin(self._store, embedder) or _measured_pin(embedder)
                vector = early[0].result() if early else embedder.embed_query(text)
                _require_usable(vector[None], pin, f"{embedder.name} gave the query")
            except ModelUnavailableError as error:
                self._models.lose_embedder(error)
            else:
                cosines = self._cosines(vector, pool, entries, matched, reader, favoured)
                cosines |= {
                    item: float((matrix @ vector).max())
                    for item, matrix in unstored.items()
                    if _is_usable(matrix, pin)
                }
                closeness = {i: (c - pin.baseline) / (1 - pin.baseline) for i, c in cosines.items()}
        best = max(bm25.values(), default=1.0)
        if bm25 and not closeness:  # the best of poor matches must not count as a full one
            best /= max(self.keywords.coverage(query, next(iter(bm25))), 0.01)
        items = {*matched, *closeness}
        return best_first([Candidate(i, bm25.get(i, 0) / best, closeness.get(i)) for i in items])

    def _embedder_for(self, query: str) -> "Embedder | None":
        if not (embedder := self._models.embedder) or not self._models.is_readable(embedder, query):
            return None
        has_texts = check_pin(self._store, embedder) or self.pending()
        return embedder if has_texts else None

    def _on_demand(
        self, embedder: "Embedder", entries: Sequence[int] | None, reader: Searcher | None
    ) -> "dict[int, Floats]":
        """By item, the vectors that a search needs and the file still lacks."""
        with self._store.transaction(write=False):
            waiting = self._pending_among(entries, reader.user if reader else None)
            is_few = self._space and len(waiting) <= MOST_ON_DEMAND
            pieces = self._lacking({e: self._pieces(e) for e in waiting}) if is_few else []
        if waiting and not is_few:
            self._host.notice_once(
                f"{len(waiting):,} indexed texts have no vectors yet, so only keywords find them. "
                "Run `agentdb reindex`."
            )
        matrices = self._backlog.vectors(embedder, pieces)
        return {piece.item: matrix for piece, matrix in zip(pieces, matrices, strict=True)}

    def _pending_among(self, entries: Sequence[int] | None, user: str | None = None) -> list[int]:
        """With `user`, only theirs and the shared ones."""
        sql = "SELECT entry FROM unembedded WHERE space = :space"
        if entries is not None:
            sql += " AND entry IN (SELECT value FROM json_each(:entries))"
        given = {"space": self._space, "entries": json_list(entries or ())}
        found = self._store.column(sql, given)
        if user is None or entries is not None:
            return found
        return [entry for entry in found if owner_of(self._store, entry) in ("", user)]

    def _lacking(self, batch: Mapping[int, Embeddable]) -> list[Piece]:
        return [
            Piece(item_of(entry, ordinal), tuple(texts))
            for entry in batch
            for ordinal, texts in enumerate(batch[entry].pieces)
            if not self._has_vector(entry, ordinal)
        ]

    def _make_pending(self) -> Iterator[None]:
        """The thread's work, in steps."""
        done, last = {parts_of(item)[0] for item in self._backlog.items()}, 0
        if not self._store.value(_ANY_PENDING, (self._space,)):
            return
        with delaying_forks:
            embedder = self._models.embedder
        if embedder is None:
            return
        if not check_pin(self._store, embedder):
            with delaying_forks:
                _measured_pin(embedder)  # so that storing needs no model
        while batch := self._next_batch(last, done):
            last, pieces = max(batch), self._lacking(batch)
            for start in range(0, len(pieces), embedder.batch_size):
                yield
                if self._backlog.is_full:
                    return
                with delaying_forks:
                    self._backlog.vectors(embedder, pieces[start : start + embedder.batch_size])

    def _cosines(
        self,
        vector: "Floats",
        limit: int,
        entries: Sequence[int] | None,
        also: list[int],
        reader: Searcher | None,
        favoured: Sequence[int],
    ) -> dict[int, float]:
        cosines = self.vectors.nearest(vector, limit, entries)
        if reader and reader.own:
            cosines |= self.vectors.nearest_among(vector, limit, reader.own)
            cosines = dict(sorted(cosines.items(), key=lambda pair: -pair[1])[:limit])
        if favoured:
            cosines |= self.vectors.nearest_among(vector, limit, favoured)
        return cosines | self.vectors.cosines(vector, [i for i in also if i not in cosines])

    def _next_batch(self, after: int, without: Iterable[int] = ()) -> dict[int, Embeddable]:
        sql = (
            "SELECT entry FROM unembedded WHERE entry > ? AND space = ? "
            "AND entry NOT IN (SELECT value FROM json_each(?)) ORDER BY entry LIMIT ?"
        )
        batch, size = {}, 0
        with self._store.transaction(write=False):  # or another may erase one in between
            for entry in self._store.column(sql, (after, self._space, json_list(without), _BATCH)):
                batch[entry] = self._pieces(entry)
                if (size := size + len(batch[entry].pieces)) >= _BATCH:
                    break
        return batch

    def _embed(
        self,
        embedder: "Embedder",
        pin: EmbedderPin,
        batch: dict[int, Embeddable],
        *,
        only_held: bool = False,
    ) -> int:
        """A long entry commits in parts, and leaves the queue with its last one."""
        pieces, unfinished, embedded = [], set[int](), set[int]()
        for piece in self._lacking(batch):
            if only_held and self._backlog.held(piece) is None:
                unfinished.add(parts_of(piece.item)[0])
            else:
                self._models.is_readable(embedder, piece.texts[0])
                pieces.append(piece)
        for start in range(0, len(pieces), 2 * _BATCH):
            part = pieces[start : start + 2 * _BATCH]
            matrices = self._backlog.vectors(embedder, part)
            rows: list[tuple[int, Floats]] = []
            with self._store.transaction():
                check_pin(self._store, embedder)  # another process may have begun a reindex
                for (item, _), matrix in zip(part, matrices, strict=True):
                    entry, ordinal = parts_of(item)
                    try:
                        _require_usable(matrix, pin, f"{embedder.name} gave {batch[entry].name}")
                    except ModelUnavailableError as error:
                        self._host.notice_once(
                            f"Refused a vector: {error}. Keywords still find it."
                        )
                        unfinished.add(entry)
                        continue
                    if self._is_pending(entry) and not self._has_vector(entry, ordinal):
                        rows += [(item, row) for row in matrix]
                        embedded.add(entry)
                self._add_vectors(rows)
            self._backlog.drop(piece.item for piece in part)
        finished = [(entry,) for entry in batch if entry not in unfinished]
        self._store.write_many("DELETE FROM unembedded WHERE entry = ?", finished)
        return len(embedded - unfinished)

    def _add_vectors(self, rows: list[tuple[int, "Floats"]]) -> None:
        import numpy as np

        is_users = cache(lambda entry: bool(owner_of(self._store, entry)))
        for index, wanted in ((self.vectors, False), (self.users_vectors, True)):
            if some := [row for row in rows if is_users(parts_of(row[0])[0]) is wanted]:
                index.add([item for item, _ in some], np.array([vector for _, vector in some]))

    def _is_pending(self, entry: int) -> bool:
        return bool(self._store.value("SELECT 1 FROM unembedded WHERE entry = ?", (entry,)))

    def _has_vector(self, entry: int, ordinal: int) -> bool:
        sql = "SELECT 1 FROM vectors WHERE item = ?"
        return bool(self._store.value(sql, (item_of(entry, ordinal),)))


def _is_usable(matrix: "Floats", pin: EmbedderPin) -> bool:
    from agentdb.search.embeddings import are_unit_length

    return matrix.shape[1] == pin.dimensions and bool(are_unit_length(matrix).all())


def _require_usable(matrix: "Floats", pin: EmbedderPin, who: str) -> None:
    if matrix.shape[1] != pin.dimensions:
        raise ModelUnavailableError(f"{who} {matrix.shape[1]} dimensions, not {pin.dimensions}")
    if not _is_usable(matrix, pin):
        raise ModelUnavailableError(f"{who} a vector of zeros or NaN")
