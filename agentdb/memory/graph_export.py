"""A graph as Mermaid or DOT. Labels stay text, whatever they hold."""

import re

from agentdb.memory.graph_tables import Subgraph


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
