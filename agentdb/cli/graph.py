"""The `graph` commands."""

from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import COUNT, App, as_of_option, command, limit_option
from agentdb.cli.output import err, out, print_table
from agentdb.errors import NotFoundError

if TYPE_CHECKING:
    from agentdb.memory.graph import Subgraph

_direction = click.option(
    "--direction",
    type=click.Choice(["both", "out", "in"]),
    default="both",
    help="Which way to follow edges (both).",
)


@click.group()
def graph() -> None:
    """Walk, change and export the knowledge graph.

    \b
      agentdb graph path ADR-010 ADR-001
    """


@command(group=graph)
@click.argument("node")
@click.option("--depth", type=COUNT, default=1, metavar="N", help="How many edges away (1).")
@click.option("--relation", help="Only edges of this relation.")
@_direction
@as_of_option
def neighbours(app: App, node: str, **options: Any) -> None:
    """Show a node's edges.

    \b
      agentdb graph neighbours ADR-002 --depth 2
    """
    found = app.read().graph.neighbours(node, **options)
    app.show(found, lambda: _print_edges(found))


@command(group=graph)
@click.argument("start")
@click.argument("end")
@_direction
@as_of_option
def path(app: App, start: str, end: str, **options: Any) -> None:
    """Show a shortest path between two nodes.

    \b
      agentdb graph path ADR-003 ADR-001
    """
    found = app.read().graph.path(start, end, **options)
    app.show(found, lambda: _print_edges(found) if found else err("No path connects them."))


@command(group=graph)
@click.argument("text", default="")
@click.option("--type", help="Only nodes of this type, such as adr.")
@limit_option
@as_of_option
def search(app: App, text: str, **options: Any) -> None:
    """Find nodes by the words of their id or label.

    \b
      agentdb graph search queue --type adr
    """
    nodes = app.read().graph.search(text, **options)
    app.show(
        nodes,
        lambda: print_table(("id", "type", "label"), ((n.id, n.type, n.label) for n in nodes)),
    )


@command(group=graph)
@click.option(
    "--format",
    type=click.Choice(["mermaid", "dot"]),
    default="mermaid",
    help="The language (mermaid).",
)
@as_of_option
def export(app: App, format: str, as_of: str | None) -> None:
    """Print the whole graph as Mermaid or DOT.

    \b
      agentdb graph export --format dot
    """
    graph = app.read().graph
    app.show(
        graph.whole(as_of=as_of) if app.json else None,
        lambda: out(graph.export(format, as_of=as_of)),
    )


@command(group=graph)
@click.argument("id")
@click.option("--type", default="thing", help="What kind of node it is (thing).")
@click.option("--label", help="What to show in place of its id.")
def add(app: App, id: str, type: str, label: str | None) -> None:
    """Add a node, or describe one anew.

    \b
      agentdb graph add api --type service --label "Public API"
    """
    node = app.write().graph.add_node(id, type, label)
    app.show(node, lambda: out(f"{node.id} is a {node.type}."))


@command(group=graph)
@click.argument("edge", nargs=3, metavar="SOURCE RELATION TARGET")
def link(app: App, edge: tuple[str, str, str]) -> None:
    """Add an edge.

    \b
      agentdb graph link api calls billing
    """
    app.write().graph.add_edge(*edge)
    app.show({"linked": edge}, lambda: out(" ".join(edge)))


@command(group=graph)
@click.argument("edge", nargs=3, metavar="SOURCE RELATION TARGET")
def unlink(app: App, edge: tuple[str, str, str]) -> None:
    """Remove an edge.

    \b
      agentdb graph unlink api calls billing
    """
    if not app.write(create=False).graph.remove_edge(*edge):
        raise NotFoundError(f"There is no edge {' '.join(edge)}.")
    app.show({"unlinked": edge}, lambda: out("Removed."))


def _print_edges(found: "Subgraph") -> None:
    rows = ((e.source, e.relation, e.target, e.path and f"{e.path}:{e.line}") for e in found.edges)
    print_table(("source", "relation", "target", "stated in"), rows)


COMMANDS = [graph]
