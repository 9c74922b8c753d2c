"""Answer a query from short-term memory, the graph, search, or both. In doubt, search."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from agentdb.base.passages import GRAPH_PATH, Passage
from agentdb.base.records import as_json
from agentdb.base.text import one_line
from agentdb.journal.kinds.knowledge import Edge, Node
from agentdb.memory.graph import Graph, GraphTables, Subgraph
from agentdb.memory.tiers import DEFAULT_NAMESPACE, TierStore
from agentdb.search.library import Hit

_BETWEEN = (
    r"(?:connects?|links?|relates?|(?:connection|relation(?:ship)?|path|link)s? between) "
    r"(.+?) (?:and|to|with) (.+)",
    r"how (?:is|are|does|do) (.+?) (?:relate|connect|link)(?:e?d)? (?:to|with) (.+)",
    r"how (?:are|do) (.+?) and (.+?) (?:relate|connect|link)(?:e?d)?$",
)
_RELATION = r"(?:references?|supersed(?:es|ed|e)|depends? on|links? to|(?:related|connected) to)"
_AROUND = (
    rf"(?:what|which|who)\b.*? (?:{_RELATION}|neighbou?rs of) (?:by )?(.+)",
    rf"(?:what|which|who)\b.*? does (.+?) {_RELATION}$",
)
_MAX_QUERY_CHARS = 300
_MAX_EDGES = 30


def retrieve(
    query: str,
    top_k: int,
    short_term: TierStore | None,
    tables: GraphTables,
    search: Callable[[], list[Hit]],
) -> list[Hit]:
    graph, question = Graph(lambda: tables), one_line(query).rstrip("?.!")
    if not 0 < len(question) <= _MAX_QUERY_CHARS:
        return search()
    keys = (query.strip(), question.lower()) if short_term and short_term.has_any() else ()
    items = (short_term and short_term.use(key, DEFAULT_NAMESPACE) for key in keys)
    if item := next(filter(None, items), None):
        passage = Passage(f"memory/{item.id[:8]}", 1, item.content, str(item.key))
        return [replace(_hit(passage, item.entry), id=item.id, strategy="short_term")]
    for ends in _named_nodes(_BETWEEN, question, tables):
        if (path := graph.path(ends[0].id, ends[1].id)) and path.edges:
            return [_graph_hit(GRAPH_PATH, path, len(path.edges))]
    for (node,) in _named_nodes(_AROUND, question, tables):
        if (near := graph.neighbours(node.id)).edges:
            asked = sorted(near.edges, key=lambda edge: edge.relation[:8] not in question.lower())
            around = Subgraph([node, *near.nodes], asked[:_MAX_EDGES])
            hits = [_graph_hit("graph/neighbours", around, 1), *search()]
            return [replace(hit, strategy="hybrid") for hit in hits[:top_k]]
    return search()


def with_node(hit: Hit, tables: GraphTables) -> Hit:
    if (node := tables.of_file(tables.versions.host.redactor.text(hit.source))) is None:
        return hit
    near = Graph(lambda: tables).neighbours(node.id)
    fields = as_json(node) | as_json({"neighbours": near.nodes, "edges": near.edges})
    return replace(hit, node=fields, graph_hops=1 if near.edges else 0)


def sentences(graph: Subgraph) -> str:
    """One line for each edge, such as "ADR-008 (its title) supersedes ADR-006"."""
    labels = {node.id: node.label.removeprefix(node.id).strip(" :-") for node in graph.nodes}

    def name(id: str) -> str:
        return f"{id} ({labels[id]})" if labels.get(id) else id

    def sentence(edge: Edge) -> str:
        where = f", says {edge.path} in line {edge.line}" if edge.path else ""
        return " ".join(f"{name(edge.source)} {edge.relation} {name(edge.target)}{where}".split())

    return "\n".join(map(sentence, graph.edges))


def _named_nodes(patterns: tuple[str, ...], question: str, tables: GraphTables) -> list[list[Node]]:
    matches = filter(None, (re.search(pattern, question, re.IGNORECASE) for pattern in patterns))
    found = [[tables.find(name.strip("\"'`")) for name in match.groups()] for match in matches]
    return [[node for node in nodes if node] for nodes in found if all(nodes)]


def _graph_hit(source: str, graph: Subgraph, hops: int) -> Hit:
    return replace(
        _hit(Passage(source, 1, sentences(graph)), graph.edges[0].entry or 0),
        strategy="graph",
        graph_hops=hops,
        source_paths=list(dict.fromkeys(edge.path for edge in graph.edges if edge.path)),
        metadata=as_json({"nodes": [n.id for n in graph.nodes], "edges": graph.edges}),
    )


def _hit(passage: Passage, entry: int) -> Hit:
    return Hit(
        id=passage.source,
        content=passage.text,
        score=1.0,
        source=passage.source,
        end_line=passage.span.end_line,
        heading=passage.heading,
        entry=entry,
        match=passage,
    )
