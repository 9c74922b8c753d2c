"""All that runs can find in a file, wired together: documents, memories, decisions, the graph."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentdb.base.records import json_object
from agentdb.errors import ModelUnavailableError, NotFoundError
from agentdb.host import Host
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import Removal
from agentdb.journal.kinds.knowledge import DocumentEntry, Recollection
from agentdb.journal.kinds.steps import DocumentFilter
from agentdb.memory.conversations import Conversations
from agentdb.memory.decisions import DecisionLog
from agentdb.memory.graph import GraphTables
from agentdb.memory.links import describe
from agentdb.memory.project import refresh_project
from agentdb.memory.recall import Scope, recall
from agentdb.memory.strategy import retrieve
from agentdb.memory.tiers import Tiers
from agentdb.memory.versions import Versions
from agentdb.search.filters import is_under
from agentdb.search.indexer import Indexer, chunking_of, real_path, scope_of
from agentdb.search.library import Hit, Library
from agentdb.search.models import Models
from agentdb.search.pin import drop_vectors, stored_pin
from agentdb.search.readers import is_markdown
from agentdb.search.vector_queue import MOST_ON_DEMAND


class Knowledge:
    """Documents, memories, decisions and the graph, as the journal's user sees them."""

    def __init__(self, host: Host, journal: Journal, shared: "Knowledge | None" = None) -> None:
        """A user's knowledge uses the models and the indexes of the file's own, `shared`."""
        self._shared = shared
        self.host = host
        self.journal = journal
        self.models: Models = shared.models if shared else Models(host)
        self.versions: Versions = Versions(
            journal, host, self.models, shared.versions.index if shared else None
        )
        self.tiers = Tiers(self.versions)
        self.conversations = Conversations(self.versions)
        self.decisions = DecisionLog(self.versions)
        self.graph = GraphTables(self.versions)
        self.library: Library = Library(
            journal, host, self.models, self._update_links, shared.library.index if shared else None
        )
        self.indexes = (self.library.index, self.versions.index)

    def of_owner(self, entry: Entry) -> "Knowledge":
        """The knowledge of the user who owns `entry`."""
        shared = self._shared or self
        name = self.journal.users.name_of(entry.user) if entry.user else None
        return shared if name is None else Knowledge(self.host, self.journal.for_user(name), shared)

    def close(self) -> None:
        for index in self.indexes:
            index.queue.finish()
        for part in (self.models, *self.indexes):
            part.close()

    def indexer(self, collection: str, chunking: Mapping[str, Any] | None = None) -> Indexer:
        chosen = chunking_of(self.host.config.chunking, chunking)
        store = self.journal.store
        return Indexer(self.library, store, self.host, collection, chosen, self.journal.enrol())

    def refresh(
        self,
        sources: Sequence[Path],
        *,
        memory: bool = True,
        collection: str = "default",
        hurried: bool = False,
    ) -> list[str]:
        """Bring the sources and the project's memory up to date. Returns where runs may search.

        hurried: somebody waits for one answer, so a large folder gets its vectors bit by bit.
        """
        if sources:
            stats = self.indexer(collection).index_paths(sources, (), (), hurried=hurried)
            self.host.listener.info(stats.summary)
        if memory:
            shared = self._shared or self
            refresh_project(shared.tiers.project, shared.graph)
        return scope_of(sources, self.host.root)

    def search(
        self,
        query: str,
        top_k: int,
        *,
        paths: Sequence[str] = (),
        where: Mapping[str, Any] | None = None,
        collection: str | None = None,
        rerank: bool = True,
        use_memory: bool = True,
    ) -> list[Hit]:
        """By the strategy that suits the query. A filter asks for documents and nothing else."""

        def documents() -> list[Hit]:
            return self.journal.undisturbed(
                lambda: self.library.search(
                    query,
                    top_k,
                    where=where,
                    collection=collection,
                    paths=paths,
                    use_reranker=rerank,
                )
            )

        if where or collection is not None:
            return documents()
        short_term = self.tiers.short_term if use_memory else None
        hits = retrieve(query, top_k, short_term, self.graph, documents)
        stated_in = (path for hit in hits if hit.graph_hops for path in hit.source_paths)
        if paths and not all(is_under(path, paths) for path in stated_in):
            return documents()
        return hits

    def recall(self, query: str, top_k: int, scope: Scope) -> list[Recollection]:
        """Recall for a run. If too many memories lack vectors for a search, they get them first."""
        if self.versions.index.queue.pending() > MOST_ON_DEMAND:
            self.versions.index.queue.embed_pending()
        return recall(self.versions, query, top_k, scope)

    def remove_payloads(self, entries: Sequence[Entry], why: Removal) -> None:
        """Leave none of their text in the file's tables, nor in its search caches."""
        with self.journal.store.transaction():
            self.library.unindex(entries)
            self.versions.remove_payloads(entries, why)

    def rebuild_keywords(self, *, queue: bool = False) -> None:
        """With `queue`, have every text embedded that has no vector."""
        with self.journal.store.transaction():
            self.library.index.rebuild(self.library.all_pieces(), queue=queue)
            self.versions.index.rebuild(self.versions.all_pieces(), queue=queue)

    def reindex(self) -> int:
        """Rebuild the search caches for today's embedder. Returns how many entries it embedded."""
        store = self.journal.store
        embedder, pin = self.models.load_embedder(), stored_pin(store)
        is_same = pin and embedder and pin.identity == embedder.identity
        with store.transaction():
            if pin and is_same and any(index.queue.pending() for index in self.indexes):
                for index in self.indexes:  # an earlier go was stopped: keep what it embedded
                    index.vectors.remove_damaged(pin.dimensions)
                    index.users_vectors.remove_damaged(pin.dimensions)
            else:
                drop_vectors(store)
            self.rebuild_keywords(queue=True)
        embedded = self.embed_pending()
        if embedder and (left := sum(index.queue.pending() for index in self.indexes)):
            raise ModelUnavailableError(
                f"{left:,} texts still lack vectors. Run it again to go on."
            )
        return embedded

    def embed_pending(self) -> int:
        return sum(index.queue.embed_pending() for index in self.indexes)

    def embed_later(self) -> None:
        """After a run. It stores the vectors that were made for documents meanwhile, too."""
        self.library.index.queue.store_held()
        self.versions.index.queue.embed_later()

    def _update_links(self, entry: DocumentEntry, is_current: bool) -> None:
        if is_markdown((version := entry.payload).source):
            node, edges = describe(version.source, version.text)
            self.graph.put(
                version.source,
                [node] if is_current else [],
                edges if is_current else [],
                entry.seals,
            )


def filter_of_run(
    knowledge: Knowledge, where: Mapping[str, Any] | None, collection: str | None
) -> DocumentFilter | None:
    """Checked before the run starts, since its model could do nothing about a mistake in it."""
    if not where and collection is None:
        return None
    if not knowledge.library.holds_any(where, collection):
        names = ", ".join(knowledge.library.collections()) or "none"
        knowledge.host.listener.notice(f"No document matches the filter. Collections: {names}.")
    return DocumentFilter(json_object(where, "filter"), collection)


def existing_paths(sources: Iterable[str | os.PathLike[str]]) -> list[Path]:
    paths = list(map(real_path, sources))
    if missing := next((path for path in paths if not path.exists()), None):
        raise NotFoundError(f"The source {missing} does not exist.")
    return paths
