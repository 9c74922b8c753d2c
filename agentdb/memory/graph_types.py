"""Nodes and edges."""

import msgspec

from agentdb.base.records import Json, Record

MENTION = "mention"  # the type of a node that only an edge names


class Node(msgspec.Struct, frozen=True):
    id: str
    type: str
    label: str
    properties: Json = {}


class Edge(Record, frozen=True):
    source: str
    relation: str
    target: str
    path: str | None = None  # with `line`: where a document states it
    line: int | None = None
    entry: int | None = None


class Subgraph(msgspec.Struct, frozen=True):
    nodes: list[Node]
    edges: list[Edge]
