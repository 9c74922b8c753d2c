"""The knowledge graph: how its nodes and edges are stored, walked and drawn."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from agentdb.base.records import json_object
from agentdb.base.times import Moment
from agentdb.base.words import content_words
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Journal, json_list
from agentdb.journal.kinds.knowledge import MENTION, Edge, GraphEntry, GraphPart, Node
from agentdb.memory.versions import KNOWN, Versions
from agentdb.redact import Seals
from agentdb.redact.placeholders import placeholders_in

Direction = Literal["both", "out", "in"]
_OWN, _VISIBLE = "user_id = :user", "user_id IN ('', :user)"
# A description goes over a mere mention, a user's own over a shared one, a later over an earlier.
_BEST_LAST = f"ORDER BY type != '{MENTION}', user_id != '', +id"

_EDGES_PER_ENTRY = 1000


class Subgraph(msgspec.Struct, frozen=True):
    nodes: list[Node]
    edges: list[Edge]


class GraphTables:
    def __init__(self, versions: Versions) -> None:
        self.versions = versions
        self._store = versions.store

    def whole(self, as_of: Moment | None) -> Subgraph:
        return Subgraph(self._nodes("1", {}, as_of), self._edges(_VISIBLE, {}, as_of))

    def called(self, id: str) -> list[Node]:
        return self._nodes("node = :id COLLATE NOCASE", {"id": id}, None)

    def holding(self, text: str, as_of: Moment | None) -> list[Node]:
        """The nodes whose id or label holds every word of `text`."""
        text = self.versions.host.redactor.text(text)
        nodes = self._nodes(
            "NOT EXISTS (SELECT 1 FROM json_each(:words) "
            "WHERE NOT instr(casefold(m.node || ' ' || m.label), value))",
            {"words": json_list(word.casefold() for word in content_words(text) or text.split())},
            as_of,
        )
        return self.described([node.id for node in nodes], as_of)

    def read_from(self, owner: str) -> list[int]:
        """Every entry that was read from a file, whether or not it has ended."""
        return self._store.column(
            "SELECT DISTINCT entry FROM node_versions WHERE user_id = ? AND owner = ?",
            (self.versions.journal.user_id, owner),
        )

    def find(self, name: str, as_of: Moment | None = None) -> Node | None:
        """The node with this id, label or file; else the only one whose name holds these words."""
        name = self.versions.host.redactor.text(name).strip()
        for where in ("node = :name COLLATE NOCASE", "label = :name COLLATE NOCASE"):
            if nodes := self._nodes(where, {"name": name}, as_of):
                chosen = next((node for node in nodes if node.id == name), nodes[0])
                return self.described([chosen.id], as_of)[0]
        if node := self.of_file(name, as_of):
            return node
        nodes = self.holding(name, as_of) if name else []
        return nodes[0] if len(nodes) == 1 else None

    def of_file(self, path: str, as_of: Moment | None = None) -> Node | None:
        nodes = self._nodes(f"owner = :path AND type != '{MENTION}'", {"path": path}, as_of)
        return nodes[0] if nodes else None

    def put(
        self,
        owner: str | None,
        nodes: Sequence[Node],
        edges: Sequence[Edge],
        seals: Seals | None = None,
    ) -> None:
        """Replace what the file `owner` contributes or, without an owner, add to the graph."""
        named = {end: None for edge in edges for end in (edge.source, edge.target)}
        described = {node.id for node in nodes}
        mentions = [Node(id, MENTION, id) for id in named if id not in described]
        part, journal = GraphPart(owner, [*nodes, *mentions], list(edges)), self.versions.journal
        with self._store.transaction():
            previous = self._store.value(
                f"SELECT entry FROM node_versions AS m WHERE {_OWN} AND owner = :owner AND {KNOWN}",
                {"owner": owner} | self._context(None),
            )
            if not part.nodes:
                if previous:
                    journal.end(previous, "deleted")
            elif not previous or journal.get(previous, GraphEntry).body != part:
                journal.append(GraphEntry(ends=previous, body=part, seals=seals or {}))

    def holders(self, edge: Edge, *, manual: bool) -> list[int]:
        return self._store.column(
            "SELECT entry FROM edge_versions AS m WHERE source = :source AND target = :target "
            f"AND {_OWN} AND relation = :relation AND {KNOWN} "
            f"{'AND path IS NULL' if manual else ''}",
            msgspec.structs.asdict(edge) | self._context(None),
        )

    def edges_at(self, nodes: list[str], direction: Direction, as_of: Moment | None) -> list[Edge]:
        if direction not in ("both", "out", "in"):
            raise UsageError(f'The direction is "both", "out" or "in", not "{direction}".')
        ends = {"both": ("source", "target"), "out": ("source",), "in": ("target",)}[direction]
        where = " OR ".join(
            f"({_VISIBLE} AND {end} IN (SELECT value FROM json_each(:nodes)))" for end in ends
        )
        return self._edges(where, {"nodes": json_list(nodes)}, as_of)

    def _edges(self, where: str, parameters: dict[str, Any], as_of: Moment | None) -> list[Edge]:
        rows = self._store.rows(
            "SELECT source, relation, target, path, line, entry FROM edge_versions AS m "
            f"WHERE ({where}) AND {KNOWN} ORDER BY +id",
            parameters | self._context(as_of),
        )
        return list({row[:3]: Edge(*row) for row in rows}.values())

    def described(self, ids: list[str], as_of: Moment | None) -> list[Node]:
        where = "node COLLATE NOCASE IN (SELECT value FROM json_each(:ids))"
        by_id = {node.id: node for node in self._nodes(where, {"ids": json_list(ids)}, as_of)}
        return [by_id.get(id) or Node(id, MENTION, id) for id in ids]

    def entries_of(self, nodes: list[Node], as_of: Moment | None) -> list[int]:
        """For each node, the entry that describes it."""
        rows = self._store.rows(
            "SELECT node, entry FROM node_versions AS m "
            "WHERE node COLLATE NOCASE IN (SELECT value FROM json_each(:ids)) "
            f"AND {_VISIBLE} AND {KNOWN} {_BEST_LAST}",
            {"ids": json_list(node.id for node in nodes)} | self._context(as_of),
        )
        return list(dict(rows).values())

    def _nodes(self, where: str, parameters: dict[str, Any], as_of: Moment | None) -> list[Node]:
        rows = self._store.rows(
            f"SELECT node, type, label, properties FROM node_versions AS m WHERE {where} "
            f"AND {_VISIBLE} AND {KNOWN} {_BEST_LAST}",
            parameters | self._context(as_of),
        )
        latest = {row[0]: row for row in rows}.values()
        return [
            Node(id, type, label, msgspec.json.decode(fields)) for id, type, label, fields in latest
        ]

    def _context(self, as_of: Moment | None) -> dict[str, str]:
        return self.versions.times(as_of) | {"user": self.versions.journal.user_id}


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
        self._versions.host.require_within_limit({"mapping of properties": node.properties})
        vault = self._journal.vaults.current()
        stored = vault.sealing().record(node)
        stored = replace(stored, properties=vault.value(stored.properties))
        if [stored] != self._tables.called(stored.id):
            self._tables.put(None, [stored], [], vault.seals_for(stored))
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
        with self._store.call():
            while batch := list(dict.fromkeys(islice(checked, _EDGES_PER_ENTRY))):
                with self._store.transaction():
                    new = [e for e in batch if not self._tables.holders(redacted(e), manual=True)]
                    self._tables.put(None, [], new)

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


def to_mermaid(graph: Subgraph) -> str:
    def quote(text: str) -> str:
        return '"' + re.sub(r"[^\w ./:,-]", lambda match: f"#{ord(match[0])};", text) + '"'

    names = {node.id: f"n{number}" for number, node in enumerate(graph.nodes)}
    lines = [f"  {names[node.id]}[{quote(node.label)}]" for node in graph.nodes]
    lines += [
        f"  {names[e.source]} -->|{quote(e.relation)}| {names[e.target]}" for e in graph.edges
    ]
    return "\n".join(["flowchart LR", *lines])


def to_dot(graph: Subgraph) -> str:
    def quote(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'

    lines = [f"  {quote(node.id)} [label={quote(node.label)}];" for node in graph.nodes]
    lines += [
        f"  {quote(edge.source)} -> {quote(edge.target)} [label={quote(edge.relation)}];"
        for edge in graph.edges
    ]
    return "\n".join(["digraph knowledge {", *lines, "}"])
