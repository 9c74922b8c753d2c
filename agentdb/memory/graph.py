"""The knowledge graph: typed nodes and relations, walked both ways."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from msgspec.structs import replace

from agentdb.base.records import json_object
from agentdb.base.times import Moment
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.knowledge import Edge, GraphEntry, Node
from agentdb.memory.graph_export import to_dot, to_mermaid
from agentdb.memory.graph_tables import Direction, GraphTables, Subgraph
from agentdb.memory.versions import Versions
from agentdb.redact.placeholders import placeholders_in

_EDGES_PER_ENTRY = 1000


class Graph:
    """`db.graph`."""

    def __init__(self, tables: Callable[[], GraphTables]) -> None:
        """`tables` is asked each time, since the caller may be inside a user's run by then."""
        self._get_tables = tables
        self._store = tables().versions.store

    @property
    def _tables(self) -> GraphTables:
        return self._get_tables()

    @property
    def _versions(self) -> Versions:
        return self._tables.versions

    @property
    def _journal(self) -> Journal:
        return self._versions.journal

    def add_node(
        self,
        id: str,
        type: str = "thing",
        label: str | None = None,
        properties: Mapping[str, Any] | None = None,
    ) -> Node:
        """Adding a node again describes it anew."""
        accept = self._versions.host.accept_text
        node = Node(
            accept(id, "node's id"),
            accept(type, "node's type"),
            accept(label or id, "node's label"),
            json_object(properties, "properties"),
        )
        vault = self._journal.vaults.current()
        stored = vault.sealing().record(node)
        stored = replace(stored, properties=vault.value(stored.properties))
        if [stored] != self._tables.called(stored.id):
            self._tables.put(None, [stored], [], vault.seals_for(stored))
        self._versions.settle()
        return node

    def add_edge(self, source: str, relation: str, target: str) -> None:
        self.add_edges([(source, relation, target)])

    def add_edges(self, edges: Iterable[tuple[str, str, str]]) -> None:
        """Each is (source, relation, target). Nodes that are not there yet are made."""
        accept, redacted = self._versions.host.accept_text, self._versions.host.redactor.record
        checked = (
            Edge(accept(a, "source"), accept(r, "relation"), accept(b, "target"))
            for a, r, b in edges
        )
        while batch := list(dict.fromkeys(islice(checked, _EDGES_PER_ENTRY))):
            with self._store.transaction():
                new = [e for e in batch if not self._tables.holders(redacted(e), manual=True)]
                self._tables.put(None, [], new)
        self._versions.settle()

    def remove_edge(self, source: str, relation: str, target: str) -> bool:
        """An edge that a document states comes back when that document changes."""
        gone = self._versions.host.redactor.record(Edge(source, relation, target))
        with self._store.transaction():
            holders = self._journal.fetch(self._tables.holders(gone, manual=False), GraphEntry)
            for entry in holders:
                part = entry.payload
                kept = [e for e in part.edges if Edge(e.source, e.relation, e.target) != gone]
                rest = replace(part, edges=kept)
                self._journal.append(GraphEntry(ends=entry.seq, body=rest, seals=entry.seals))
        self._versions.settle()
        return bool(holders)

    def node(self, name: str, *, as_of: Moment | None = None) -> Node:
        node = self._stored_node(name, as_of)
        return self._journal.vaults.opened(node, self._tables.entries_of([node], as_of))

    def search(
        self,
        text: str = "",
        *,
        type: str | None = None,
        limit: int = 20,
        as_of: Moment | None = None,
    ) -> list[Node]:
        """Nodes whose id or label holds every word of `text`, shortest first."""
        chosen = [node for node in self._tables.holding(text, as_of) if type in (None, node.type)]
        chosen = sorted(chosen, key=lambda node: (len(node.label), node.id))[:limit]
        return self._journal.hand_out(chosen, self._tables.entries_of(chosen, as_of))

    def neighbours(
        self,
        name: str,
        *,
        depth: int = 1,
        relation: str | None = None,
        direction: Direction = "both",
        as_of: Moment | None = None,
    ) -> Subgraph:
        """The nodes within `depth` edges, nearest first, and the edges that lead to them."""
        start = self._stored_node(name, as_of).id
        seen, frontier = {start: None}, [start]
        edges: dict[Edge, None] = {}
        while frontier and depth > 0:
            found = self._tables.edges_at(frontier, direction, as_of)
            found = [edge for edge in found if relation in (None, edge.relation)]
            edges |= dict.fromkeys(found)
            ends = (end for edge in found for end in (edge.source, edge.target))
            frontier = [end for end in dict.fromkeys(ends) if end not in seen]
            seen |= dict.fromkeys(frontier)
            depth -= 1
        nodes = self._tables.described(list(seen)[1:], as_of)
        return self._handed_out(Subgraph(nodes, list(edges)), as_of)

    def path(
        self, start: str, end: str, *, direction: Direction = "both", as_of: Moment | None = None
    ) -> Subgraph | None:
        """A shortest path, its nodes in order; None if there is none."""
        first, last = self._stored_node(start, as_of).id, self._stored_node(end, as_of).id
        reached_by: dict[str, Edge | None] = {first: None}
        frontier = [first]
        while frontier and last not in reached_by:
            edges, frontier = self._tables.edges_at(frontier, direction, as_of), []
            for edge in edges:
                for node in (edge.source, edge.target):
                    if node not in reached_by:
                        reached_by[node] = edge
                        frontier.append(node)
        if last not in reached_by:
            return None
        ids, edges = [last], []
        while step := reached_by[ids[-1]]:
            edges.append(step)
            ids.append(step.source if step.target == ids[-1] else step.target)
        nodes = self._tables.described(ids[::-1], as_of)
        return self._handed_out(Subgraph(nodes, edges[::-1]), as_of)

    def whole(self, *, as_of: Moment | None = None) -> Subgraph:
        return self._handed_out(self._tables.whole(as_of), as_of)

    def export(self, format: str = "mermaid", *, as_of: Moment | None = None) -> str:
        if format not in ("mermaid", "dot"):
            raise UsageError(f'A graph exports as "mermaid" or "dot", not "{format}".')
        with self._journal.vaults.left_sealed():
            return (to_mermaid if format == "mermaid" else to_dot)(self.whole(as_of=as_of))

    def _stored_node(self, name: str, as_of: Moment | None) -> Node:
        if node := self._tables.find(name, as_of):
            self._journal.note_reads(self._tables.entries_of([node], as_of))
            return node
        raise NotFoundError(f'No one node is called "{name}". Try `agentdb graph search`.')

    def _handed_out(self, found: Subgraph, as_of: Moment | None) -> Subgraph:
        edges, nodes = self._journal.handed_out(found.edges), found.nodes
        if placeholders_in(nodes):
            nodes = self._journal.vaults.opened(nodes, self._tables.entries_of(nodes, as_of))
        return Subgraph(nodes, edges)
