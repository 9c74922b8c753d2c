"""Documents and memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from agentdb.api.base import OpenFile, PathLike
from agentdb.base.times import Duration, Moment
from agentdb.errors import ModelUnavailableError, UsageError
from agentdb.host.settings import Chunking

if TYPE_CHECKING:
    from agentdb.documents.hit import Hit
    from agentdb.documents.indexer import Indexer, IndexStats
    from agentdb.memory.conversations import StoredMessage
    from agentdb.memory.decisions import Decisions
    from agentdb.memory.facade import Memory
    from agentdb.memory.graph import Graph
    from agentdb.memory.recall import Recollection
    from agentdb.memory.tiers import Item
    from agentdb.memory.why import Reason
    from agentdb.models.scorer import Scorer


class Knowledge(OpenFile):
    @property
    def memory(self) -> "Memory":
        return self._parts.memory

    @property
    def graph(self) -> "Graph":
        return self._parts.graph

    @property
    def decisions(self) -> "Decisions":
        return self._parts.decisions

    @property
    def scorer(self) -> "Scorer | None":
        """The reranker, or None if it is off or could not be loaded."""
        return self._parts.models.scorer

    def index(
        self,
        *paths: PathLike | Iterable[PathLike],
        collection: str = "default",
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        chunking: Mapping[str, Any] | None = None,
    ) -> "IndexStats":
        """Index files and folders. Unchanged files are skipped, and vanished ones removed."""
        files = [real_path(path) for group in paths for path in as_list(group)]
        with self._writing():
            return self._indexer(collection, chunking).index_paths(
                files, as_list(include), as_list(exclude)
            )

    def add_documents(
        self,
        documents: Iterable[Mapping[str, Any] | str],
        *,
        collection: str = "default",
        chunking: Mapping[str, Any] | None = None,
    ) -> "IndexStats":
        """Each is a string, or has `text` and perhaps `id`, `title` and `metadata`."""
        records = [documents] if isinstance(documents, str | Mapping) else documents
        with self._writing():
            return self._indexer(collection, chunking).index_records(records)

    def remove_documents(self, *sources: str, collection: str = "default") -> int:
        """Take documents out of search. Their text stays in the file's history."""
        library = self._parts.library
        with self._writing():
            where = "source = ? AND collection = ?"
            entries = [
                entry
                for source in sources
                for entry in library.current((where, [source, collection]))
            ]
            library.remove(entries)
        return len(entries)

    def reindex(self) -> int:
        """Rebuild the search caches for today's embedder. Returns how many entries it embedded."""
        from agentdb.index.embedder_pin import drop_vectors, stored_pin

        parts = self._parts
        with self._writing():
            embedder, pin = parts.models.load_embedder(), stored_pin(self._store)
            indexes = (parts.library.index, parts.shelf.index)
            is_same = pin and embedder and pin.identity == embedder.identity
            with self._store.transaction():
                if pin and is_same and any(index.pending() for index in indexes):
                    for index in indexes:  # an earlier go was stopped: keep what it embedded
                        index.vectors.remove_damaged(pin.dimensions)
                else:
                    drop_vectors(self._store)
                parts.library.rebuild_caches(queue=True)
                parts.shelf.rebuild_caches(queue=True)
            embedded = sum(index.embed_pending() for index in indexes)
        if embedder and (left := sum(index.pending() for index in indexes)):
            raise ModelUnavailableError(
                f"{left:,} texts still lack vectors. Run it again to go on."
            )
        return embedded

    def search(
        self,
        query: str,
        top_k: int = 10,
        *,
        min_score: float = 0,
        where: Mapping[str, Any] | None = None,
        collection: str | None = None,
        rerank: bool = True,
        neighbours: bool = False,
    ) -> list["Hit"]:
        """The best passages, best first. With `neighbours`, each carries its node in the graph."""
        from agentdb.memory.strategy import with_node

        hits = self._parts.search(
            query, _positive(top_k), where=where, collection=collection, rerank=rerank
        )
        hits = [hit for hit in hits if hit.score >= min_score]
        return [with_node(hit, self.graph) for hit in hits] if neighbours else hits

    def remember(
        self,
        text: str,
        *,
        key: str | None = None,
        tier: str | None = None,
        namespace: str = "default",
        ttl: Duration | None = None,
        source: str | None = "user",
        metadata: Mapping[str, Any] | None = None,
    ) -> "Item":
        """Store a fact: long-term by default, short-term if it has a `ttl`."""
        chosen = self.memory.tier(tier or ("long_term" if ttl is None else "short_term"))
        return chosen.set(key, text, namespace=namespace, source=source, metadata=metadata, ttl=ttl)

    def add_messages(
        self, conversation: str, messages: Iterable[Mapping[str, Any]]
    ) -> list["StoredMessage"]:
        """Each has `content`, and perhaps `role`, `speaker`, `at` and `metadata`."""
        with self._writing():
            added = self._parts.conversations.add(conversation, messages)
            self._parts.shelf.index.embed_pending()
        return added

    def import_messages(self, path: PathLike, conversation: str | None = None) -> dict[str, int]:
        """Add a JSON or JSON-lines history, all or nothing. Returns the count by conversation."""
        from agentdb.memory.histories import read_history

        file, conversations = Path(path), self._parts.conversations
        found = read_history(file, conversation or file.stem, self._host.config.limits.file_bytes)
        with self._writing():
            with self._store.transaction():
                counts = {name: len(conversations.add(name, some)) for name, some in found.items()}
            self._parts.shelf.index.embed_pending()
        return counts

    def recall(
        self,
        query: str,
        top_k: int = 10,
        *,
        as_of: Moment | None = None,
        tiers: Sequence[str] | None = None,
        namespace: str | None = None,
        agent: str | None = None,
        conversation: str | None = None,
        min_score: float = 0,
    ) -> list["Recollection"]:
        """Facts, episodes and messages, ranked together.

        `namespace` narrows the facts, `agent` the episodes, and `conversation` the messages.
        """
        from agentdb.memory.recall import FACTS, Scope, recall

        names = as_list(tiers or Scope().tiers)
        names = [n if n in ("message", "decision") else self.memory.tier(n).name for n in names]
        narrowed = {**dict.fromkeys(FACTS, namespace), "episodic": agent, "message": conversation}
        scope = Scope(names, {tier: name for tier, name in narrowed.items() if name is not None})
        hits = recall(self._parts.shelf, query, _positive(top_k), scope, as_of)
        return [hit for hit in hits if hit.score >= min_score]

    def why(self, id: str) -> "Reason":
        """The sources, memories and decisions behind a run, a decision or a memory."""
        from agentdb.memory.why import explain

        return explain(self._journal, self.decisions, id)

    def _indexer(self, collection: str, chunking: Mapping[str, Any] | None) -> "Indexer":
        from agentdb.documents.indexer import Indexer

        settings = msgspec.structs.asdict(self._host.config.chunking)
        given = {name: value for name, value in (chunking or {}).items() if value is not None}
        if unknown := given.keys() - settings.keys():
            raise UsageError(f"Chunking has no {', '.join(unknown)}. It has {', '.join(settings)}.")
        try:
            if "size" in given and "overlap" not in given:  # keep its share of a chunk
                given["overlap"] = settings["overlap"] * given["size"] // settings["size"]
            chosen = msgspec.convert(settings | given, Chunking)
        except (msgspec.ValidationError, TypeError) as error:
            raise UsageError(
                f"The chunking is not valid: {str(error).replace('`$.', '`')}."
            ) from None
        return Indexer(self._parts.library, self._store, self._host, collection, chosen)


def as_list(value: Any) -> list[Any]:
    """One string is one item, not a list of its letters."""
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def real_path(path: PathLike) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))


def _positive(top_k: int) -> int:
    if not isinstance(top_k, int) or top_k < 1:
        raise UsageError(f"top_k must be a whole number of at least 1, not {top_k!r}.")
    return min(top_k, 10**9)
