"""A keyword index and a vector index over the same pieces of text, kept in step and fused."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import TYPE_CHECKING

from agentdb.base.compat import lazy
from agentdb.base.threads import on_threads
from agentdb.errors import ModelUnavailableError
from agentdb.host import Host
from agentdb.journal.users import SHARED
from agentdb.search.items import Searcher
from agentdb.search.keywords import KeywordIndex
from agentdb.search.models import Models
from agentdb.search.pin import (
    check_pin,
    is_usable,
    measured_pin,
    require_usable,
)
from agentdb.search.ranking import Candidate, best_first, complete_first
from agentdb.search.vector_queue import Pieces, VectorQueue
from agentdb.store import Store

if TYPE_CHECKING:
    from agentdb.search.embeddings import Embedder, Floats
    from agentdb.search.vectors import Guess, VectorIndex


_SCORED = 200  # a near vector counts for its keywords too, if it is among so many best matches
_USERS_SPACES = 2


class HybridIndex:
    def __init__(
        self, store: Store, host: Host, models: Models, space: int, table: str, pieces: Pieces
    ) -> None:
        self._store = store
        self._host = host
        self._models = models
        self._space = space
        self.keywords = KeywordIndex(store, table)
        self.queue = VectorQueue(
            store,
            host,
            models,
            space,
            pieces,
            lambda own: self.users_vectors if own else self.vectors,
        )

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

    def add(self, entry: int, pieces: Sequence[str]) -> None:
        """Call in the entry's transaction. Keywords work at once, vectors through the `queue`."""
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

    def search(
        self,
        query: str,
        pool: int,
        entries: Sequence[int] | None,
        rephrase: Callable[[list[int]], str] | None = None,
        reader: Searcher | None = None,
        favoured: Sequence[int] = (),
    ) -> list[Candidate]:
        """Candidates among `entries`, best first: `pool` from each index, before any reranking.

        `rephrase` sees the items that keywords found, and gives the text to embed.
        The best of the `favoured` entries are candidates, however many others are better.
        """
        search = partial(self.keywords.search_as, reader) if reader else self.keywords.search
        embedder = self._embedder_for(query)

        def by_meaning(embedder: "Embedder", text: str) -> "tuple[Floats, Guess | None]":
            from agentdb.search.embeddings import are_unit_length

            vector = embedder.embed_query(text)
            is_sound = are_unit_length(vector)
            return vector, self.vectors.guess(vector, pool, entries) if is_sound else None

        beside = [partial(by_meaning, embedder, query)] if embedder and not rephrase else []
        with on_threads(beside, 1) as early:  # the model and SQLite each take a core
            bm25 = search(query, max(_SCORED, 2 * pool), entries)
            wait(early)
        matched = list(bm25)[:pool]
        if favoured:
            bm25 |= (extra := search(query, pool, favoured))
            matched = list(dict.fromkeys([*matched, *extra]))
        text, closeness = rephrase(matched) if rephrase else query, {}
        if embedder:
            try:
                user = reader.user if reader else None
                unstored = self.queue.on_demand(embedder, entries, user, matched)
                pin = check_pin(self._store, embedder) or measured_pin(embedder)
                vector, guess = early[0].result() if early else by_meaning(embedder, text)
                require_usable(vector[None], pin, f"{embedder.name} gave the query")
            except ModelUnavailableError as error:
                self._models.lose_embedder(error)
            else:
                nearest = self.vectors.nearest(vector, pool, entries, guess)
                cosines = self._cosines(vector, pool, nearest, matched, reader, favoured)
                cosines |= {
                    item: float((matrix @ vector).max())
                    for item, matrix in unstored.items()
                    if is_usable(matrix, pin)
                }
                closeness = {i: (c - pin.baseline) / (1 - pin.baseline) for i, c in cosines.items()}
        if bm25 and not closeness:
            complete = self.keywords.holding_all(query, entries, reader.user if reader else SHARED)
            bm25 = complete_first(bm25, complete)
            matched = [*list(bm25)[:pool], *(matched if favoured else ())]
        best = max(bm25.values(), default=1.0)
        if bm25 and not closeness:  # the best of poor matches must not count as a full one
            best /= max(self.keywords.coverage(query, next(iter(bm25))), 0.01)
        items = {*matched, *closeness}
        return best_first([Candidate(i, bm25.get(i, 0) / best, closeness.get(i)) for i in items])

    def _embedder_for(self, query: str) -> "Embedder | None":
        if not (embedder := self._models.embedder) or not self._models.is_readable(embedder, query):
            return None
        has_texts = check_pin(self._store, embedder) or self.queue.pending()
        return embedder if has_texts else None

    def _cosines(
        self,
        vector: "Floats",
        limit: int,
        cosines: dict[int, float],
        also: list[int],
        reader: Searcher | None,
        favoured: Sequence[int],
    ) -> dict[int, float]:
        """Add to those of the nearest shared items."""
        if reader and reader.own:
            cosines |= self.vectors.nearest_among(vector, limit, reader.own)
            cosines = dict(sorted(cosines.items(), key=lambda pair: -pair[1])[:limit])
        if favoured:
            cosines |= self.vectors.nearest_among(vector, limit, favoured)
        return cosines | self.vectors.cosines(vector, [i for i in also if i not in cosines])
