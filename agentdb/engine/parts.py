"""The parts of an open file that a run works with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentdb.documents.filters import is_under
from agentdb.documents.hit import Hit
from agentdb.documents.library import Library
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.memory.conversations import Conversations
from agentdb.memory.decisions import Decisions
from agentdb.memory.facade import Memory
from agentdb.memory.graph import Graph
from agentdb.memory.strategy import retrieve
from agentdb.memory.versions import Shelf
from agentdb.models.loading import Models
from agentdb.tools.mcp_servers import McpServers


@dataclass(frozen=True)
class Parts:
    host: Host
    journal: Journal
    models: Models
    library: Library
    shelf: Shelf
    memory: Memory
    conversations: Conversations
    decisions: Decisions
    graph: Graph
    mcp: McpServers

    def close(self) -> None:
        for part in (self.mcp, self.models, self.library.index, self.shelf.index):
            part.close()

    def purge_caches(self) -> None:
        """Leave in the search caches no trace of any text that the file no longer holds."""
        for part in (self.library, self.shelf):
            part.rebuild_caches(queue=False)
            part.index.vectors.remove_orphans()
            part.index.vectors.seal()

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
            return self.library.search(
                query, top_k, where=where, collection=collection, paths=paths, use_reranker=rerank
            )

        if where or collection is not None:
            return documents()
        short_term = self.memory.short_term if use_memory else None
        hits = retrieve(query, top_k, short_term, self.graph, documents)
        stated_in = (path for hit in hits if hit.graph_hops for path in hit.source_paths)
        if paths and not all(is_under(path, paths) for path in stated_in):
            return documents()
        return hits
