"""How the graph is stored and looked up. Writes here join the caller's transaction."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from agentdb.base.times import Moment
from agentdb.base.words import content_words
from agentdb.errors import UsageError
from agentdb.journal import json_list
from agentdb.journal.kinds.knowledge import MENTION, Edge, GraphEntry, GraphPart, Node
from agentdb.memory.versions import KNOWN, Versions
from agentdb.redact import Seals

Direction = Literal["both", "out", "in"]
_OWN, _VISIBLE = "user_id = :user", "user_id IN ('', :user)"
# A description goes over a mere mention, a user's own over a shared one, a later over an earlier.
_BEST_LAST = f"ORDER BY type != '{MENTION}', user_id != '', +id"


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
