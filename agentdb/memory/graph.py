"""The knowledge graph: typed nodes and relations, walked both ways."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import msgspec

from agentdb.base.records import json_object
from agentdb.base.times import Moment
from agentdb.base.words import content_words
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import json_list
from agentdb.memory.graph_export import to_dot, to_mermaid
from agentdb.memory.graph_types import MENTION, Edge, Node, Subgraph
from agentdb.memory.versions import KNOWN, Shelf

Direction = Literal["both", "out", "in"]
_EDGES_PER_ENTRY = 1000


class Graph:
    def __init__(self, shelf: Shelf, settle: Callable[[], None]) -> None:
        self._shelf = shelf
        self._store = shelf.store
        self._settle = settle

    def add_node(
        self,
        id: str,
        type: str = "thing",
        label: str | None = None,
        properties: Mapping[str, Any] | None = None,
    ) -> Node:
        """Adding a node again describes it anew."""
        accept = self._shelf.host.accept_text
        node = Node(
            accept(id, "node's id"),
            accept(type, "node's type"),
            accept(label or id, "node's label"),
            json_object(properties, "properties"),
        )
        if [node] != self._nodes("node = :id COLLATE NOCASE", {"id": node.id}, None):
            self._put(None, [node], [])
        self._settle()
        return node

    def add_edge(self, source: str, relation: str, target: str) -> None:
        self.add_edges([(source, relation, target)])

    def add_edges(self, edges: Iterable[tuple[str, str, str]]) -> None:
        """Each is (source, relation, target). Nodes that are not there yet are made."""
        accept = self._shelf.host.accept_text
        checked = (
            Edge(accept(a, "source"), accept(r, "relation"), accept(b, "target"))
            for a, r, b in edges
        )
        while batch := list(dict.fromkeys(islice(checked, _EDGES_PER_ENTRY))):
            with self._store.transaction():
                self._put(
                    None, [], [edge for edge in batch if not self._holders(edge, manual=True)]
                )
        self._settle()

    def remove_edge(self, source: str, relation: str, target: str) -> bool:
        """An edge that a document states comes back when that document changes."""
        gone = Edge(source, relation, target)
        with self._store.transaction():
            holders = self._shelf.journal.fetch(self._holders(gone, manual=False))
            for entry in holders:
                part = msgspec.convert(entry.body, Subgraph)
                kept = [e for e in part.edges if Edge(e.source, e.relation, e.target) != gone]
                self._shelf.journal.append("graph", entry.body | {"edges": kept}, ends=entry.seq)
        self._settle()
        return bool(holders)

    def node(self, name: str, *, as_of: Moment | None = None) -> Node:
        if node := self._find(name, as_of):
            return node
        raise NotFoundError(f'No one node is called "{name}". Try `agentdb graph search`.')

    def search(
        self,
        text: str = "",
        *,
        type: str | None = None,
        limit: int = 20,
        as_of: Moment | None = None,
    ) -> list[Node]:
        """Nodes whose id or label holds every word of `text`, shortest first."""
        text = self._shelf.host.redactor.text(text)
        nodes = self._nodes(
            "NOT EXISTS (SELECT 1 FROM json_each(:words) "
            "WHERE NOT instr(casefold(m.node || ' ' || m.label), value))",
            {"words": json_list(word.casefold() for word in content_words(text) or text.split())},
            as_of,
        )
        nodes = self._described([node.id for node in nodes], as_of)
        chosen = [node for node in nodes if type in (None, node.type)]
        return sorted(chosen, key=lambda node: (len(node.label), node.id))[:limit]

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
        start = self.node(name, as_of=as_of).id
        seen, frontier = {start: None}, [start]
        edges: dict[Edge, None] = {}
        while frontier and depth > 0:
            found = self._edges_at(frontier, direction, as_of)
            found = [edge for edge in found if relation in (None, edge.relation)]
            edges |= dict.fromkeys(found)
            ends = (end for edge in found for end in (edge.source, edge.target))
            frontier = [end for end in dict.fromkeys(ends) if end not in seen]
            seen |= dict.fromkeys(frontier)
            depth -= 1
        return Subgraph(self._described(list(seen)[1:], as_of), list(edges))

    def path(
        self, start: str, end: str, *, direction: Direction = "both", as_of: Moment | None = None
    ) -> Subgraph | None:
        """A shortest path, its nodes in order; None if there is none."""
        first, last = self.node(start, as_of=as_of).id, self.node(end, as_of=as_of).id
        reached_by: dict[str, Edge | None] = {first: None}
        frontier = [first]
        while frontier and last not in reached_by:
            edges, frontier = self._edges_at(frontier, direction, as_of), []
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
        return Subgraph(self._described(ids[::-1], as_of), edges[::-1])

    def whole(self, *, as_of: Moment | None = None) -> Subgraph:
        return Subgraph(self._nodes("1", {}, as_of), self._edges("1", {}, as_of))

    def export(self, format: str = "mermaid", *, as_of: Moment | None = None) -> str:
        if format not in ("mermaid", "dot"):
            raise UsageError(f'A graph exports as "mermaid" or "dot", not "{format}".')
        return (to_mermaid if format == "mermaid" else to_dot)(self.whole(as_of=as_of))

    def _find(self, name: str, as_of: Moment | None = None) -> Node | None:
        """The node with this id, label or file; else the only one whose name holds these words."""
        name = self._shelf.host.redactor.text(name).strip()
        for where in ("node = :name COLLATE NOCASE", "label = :name COLLATE NOCASE"):
            if nodes := self._nodes(where, {"name": name}, as_of):
                chosen = next((node for node in nodes if node.id == name), nodes[0])
                return self._described([chosen.id], as_of)[0]
        if node := self._of_file(name, as_of):
            return node
        nodes = self.search(name, limit=2, as_of=as_of) if name else []
        return nodes[0] if len(nodes) == 1 else None

    def _of_file(self, path: str, as_of: Moment | None = None) -> Node | None:
        nodes = self._nodes(f"owner = :path AND type != '{MENTION}'", {"path": path}, as_of)
        return nodes[0] if nodes else None

    def _put(self, owner: str | None, nodes: Sequence[Node], edges: Sequence[Edge]) -> None:
        """Replace what the file `owner` contributes or, without an owner, add to the graph."""
        named = {end: None for edge in edges for end in (edge.source, edge.target)}
        described = {node.id for node in nodes}
        mentions = [Node(id, MENTION, id) for id in named if id not in described]
        body = msgspec.to_builtins(
            {"owner": owner, "nodes": [*nodes, *mentions], "edges": list(edges)}
        )
        with self._store.transaction():
            previous = self._store.value(
                f"SELECT entry FROM node_versions AS m WHERE owner = :owner AND {KNOWN}",
                {"owner": owner} | self._shelf.times(),
            )
            if not body["nodes"]:
                if previous:
                    self._shelf.journal.end(previous, "deleted")
            elif not previous or self._shelf.journal.fetch([previous])[0].body != body:
                self._shelf.journal.append("graph", body, ends=previous)

    def _holders(self, edge: Edge, *, manual: bool) -> list[int]:
        rows = self._store.rows(
            "SELECT entry FROM edge_versions AS m WHERE source = :source AND target = :target "
            f"AND relation = :relation AND {KNOWN} {'AND path IS NULL' if manual else ''}",
            msgspec.structs.asdict(edge) | self._shelf.times(),
        )
        return [entry for (entry,) in rows]

    def _edges_at(self, nodes: list[str], direction: Direction, as_of: Moment | None) -> list[Edge]:
        if direction not in ("both", "out", "in"):
            raise UsageError(f'The direction is "both", "out" or "in", not "{direction}".')
        ends = {"both": ("source", "target"), "out": ("source",), "in": ("target",)}[direction]
        where = " OR ".join(f"{end} IN (SELECT value FROM json_each(:nodes))" for end in ends)
        return self._edges(where, {"nodes": json_list(nodes)}, as_of)

    def _edges(self, where: str, parameters: dict[str, Any], as_of: Moment | None) -> list[Edge]:
        rows = self._store.rows(
            "SELECT source, relation, target, path, line, entry FROM edge_versions AS m "
            f"WHERE ({where}) AND {KNOWN} ORDER BY +id",
            parameters | self._shelf.times(as_of),
        )
        return list({row[:3]: Edge(*row) for row in rows}.values())

    def _described(self, ids: list[str], as_of: Moment | None) -> list[Node]:
        where = "node COLLATE NOCASE IN (SELECT value FROM json_each(:ids))"
        by_id = {node.id: node for node in self._nodes(where, {"ids": json_list(ids)}, as_of)}
        return [by_id.get(id) or Node(id, MENTION, id) for id in ids]

    def _nodes(self, where: str, parameters: dict[str, Any], as_of: Moment | None) -> list[Node]:
        rows = self._store.rows(
            f"SELECT node, type, label, properties FROM node_versions AS m WHERE {where} "
            f"AND {KNOWN} ORDER BY type != '{MENTION}', +id",
            parameters | self._shelf.times(as_of),
        )
        latest = {row[0]: row for row in rows}.values()
        return [
            Node(id, type, label, msgspec.json.decode(fields)) for id, type, label, fields in latest
        ]
