"""Build the parts of an open file, and connect those that do not know each other."""

from agentdb.documents.library import Library, Version
from agentdb.documents.readers import is_markdown
from agentdb.engine.parts import Parts
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.memory.conversations import Conversations
from agentdb.memory.decisions import Decisions
from agentdb.memory.facade import Memory
from agentdb.memory.graph import Graph
from agentdb.memory.links import describe
from agentdb.memory.versions import Shelf
from agentdb.models.loading import Models
from agentdb.tools.mcp_servers import McpServers


def wire(host: Host, journal: Journal) -> Parts:
    models = Models(host)
    shelf = Shelf(journal, host, models)

    def settle() -> None:
        """After a caller's own write: embed what is new, and make a plain copy whole."""
        try:
            shelf.index.embed_pending()
        finally:
            journal.store.checkpoint()

    graph = Graph(shelf, settle)

    def update_links(version: Version, is_current: bool) -> None:
        if is_markdown(version.source):
            node, edges = describe(version.source, version.text)
            graph._put(version.source, [node] if is_current else [], edges if is_current else [])

    return Parts(
        host,
        journal,
        models,
        Library(journal, host, models, update_links),
        shelf,
        Memory(shelf, settle),
        Conversations(shelf),
        Decisions(shelf, settle),
        graph,
        McpServers(host),
    )
