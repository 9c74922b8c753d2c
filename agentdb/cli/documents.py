"""index, search and reindex."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import PATH, App, command, min_score_option, top_k_option
from agentdb.cli.options import filter_options
from agentdb.cli.output import err, out

if TYPE_CHECKING:
    from agentdb.search.library import Hit

_PREVIEW_LINES = 8


@command()
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@click.option("--collection", default="default", metavar="NAME", help="A name to search them by.")
@click.option("--include", multiple=True, metavar="GLOB", help="Only files that match; repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Not files that match; repeatable.")
@click.option(
    "--chunking",
    "strategy",
    type=click.Choice(["auto", "fixed", "markdown"]),
    help="auto: by section, row or definition, else fixed.",
)
@click.option(
    "--chunk-size", "size", type=int, metavar="TOKENS", help="Of four characters each (512)."
)
@click.option(
    "--chunk-overlap", "overlap", type=int, metavar="TOKENS", help="How much chunks overlap (64)."
)
def index(
    app: App,
    paths: tuple[Path, ...],
    collection: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    **chunking: Any,
) -> None:
    """Index files and folders. Only what has changed is read again.

    \b
      agentdb index docs src --exclude '*.lock'
    """
    stats = app.write().index(
        paths, collection=collection, include=include, exclude=exclude, chunking=chunking
    )
    kinds = ", ".join(f"{count:,} {extension}" for extension, count in stats.extensions.items())
    app.show(stats, lambda: out(f"{stats.summary}\n{kinds}".strip()))


@command()
@click.argument("query")
@top_k_option(10)
@min_score_option
@filter_options
@click.option(
    "--source",
    "sources",
    multiple=True,
    type=PATH,
    help="Only what was indexed from there; repeatable.",
)
@click.option("--rerank/--no-rerank", default=True, help="Use the cross-encoder (default).")
@click.option("--neighbours", is_flag=True, help="Add each hit's neighbours in the graph.")
def search(app: App, query: str, **options: Any) -> None:
    """Search the indexed documents by keyword and meaning.

    \b
      agentdb search "how does failover work?" --where team=infra
      agentdb search "what connects ADR-010 and ADR-001?"
    """
    db = app.read()
    hits = db.search(query, **options)
    if not hits and options["collection"]:
        names = app.core(db).knowledge.library.collections()
        err(f"Collections: {', '.join(names) or 'none'}")
    if not hits and options["sources"]:
        err("--source looks only in what is indexed. To index it, run `agentdb index PATH`.")
    app.show(hits, lambda: out("\n\n".join(map(_preview, hits))) if hits else err("Nothing found."))


@command(takes_user=False)
def reindex(app: App) -> None:
    """Rebuild keywords and vectors, as for a new embedder. It can be resumed.

    \b
      agentdb reindex
    """
    embedded = app.write(create=False).reindex()
    app.show({"embedded": embedded}, lambda: out(f"Embedded {embedded:,} documents and memories."))


def _preview(hit: "Hit") -> str:
    lines = [line[:200] for line in hit.match.text.split("\n") if line.strip()]
    body = lines[:_PREVIEW_LINES] + ["..."] * (len(lines) > _PREVIEW_LINES)
    if hit.node:
        body.append(
            f"Neighbours: {', '.join(node['id'] for node in hit.node['neighbours']) or 'none'}"
        )
    place = f"{hit.source}:{hit.start_line}-{hit.end_line}"
    return (
        f"{hit.score:.2f}  {place}  {hit.heading}".rstrip()
        + "\n"
        + textwrap.indent("\n".join(body), " " * 6)
    )


COMMANDS = [index, search, reindex]
