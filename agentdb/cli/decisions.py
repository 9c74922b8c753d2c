"""decisions and why."""

from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import App, agent_option, as_of_option, command, limit_option, top_k_option
from agentdb.cli.output import out, print_table

if TYPE_CHECKING:
    from agentdb.memory.decisions import Decision, Reason


@click.group()
def decisions() -> None:
    """Record and search decisions, and follow their causes.

    An ID is a decision's or its run's.

    \b
      agentdb decisions chain last
    """


@command("list", decisions)
@agent_option
@limit_option
@as_of_option
def list_decisions(app: App, **options: Any) -> None:
    """List decisions, newest first.

    \b
      agentdb decisions list --agent architect --as-of 7d
    """
    _show(app, app.read().decisions.latest(**options))


@command(group=decisions)
@click.argument("id")
def show(app: App, id: str) -> None:
    """Show one decision and its edges.

    \b
      agentdb decisions show last
    """
    import msgspec

    store = app.read().decisions
    edges = store.edges(id)
    fields = msgspec.structs.asdict(store.get(id))
    lines = [f"{name}: {value}" for name, value in fields.items() if value not in (None, "", [])]
    lines += [f"{edge.source[:8]} {edge.relation} {edge.target[:8]}" for edge in edges]
    app.show(fields | {"edges": edges}, lambda: out("\n".join(lines)))


@command(group=decisions)
@click.argument("query")
@top_k_option(5)
@as_of_option
def search(app: App, query: str, **options: Any) -> None:
    """Find precedents by meaning.

    \b
      agentdb decisions search "which queue?"
    """
    _show(app, app.read().decisions.search(query, **options))


@command(group=decisions)
@click.argument("id")
@as_of_option
def chain(app: App, id: str, as_of: str | None) -> None:
    """List a decision's ancestors, roots first.

    \b
      agentdb decisions chain last
    """
    _show(app, app.read().decisions.chain(id, as_of=as_of))


@command(group=decisions)
@click.argument("id")
@as_of_option
def impact(app: App, id: str, as_of: str | None) -> None:
    """List a decision's descendants.

    \b
      agentdb decisions impact 3f2a
    """
    _show(app, app.read().decisions.impact(id, as_of=as_of))


@command(group=decisions)
@click.argument("task")
@click.argument("decision")
@click.option("--rationale", default="", help="Why it was made.")
@click.option(
    "--alternative", "alternatives", multiple=True, help="An option that was rejected; repeatable."
)
@click.option("--outcome", help="What came of it.")
@click.option("--tag", "tags", multiple=True, help="A word to file it under; repeatable.")
@click.option("--confidence", type=float, help="From 0 to 1.")
@click.option("--caused-by", metavar="ID", help="The decision or run that led to it.")
def record(app: App, task: str, decision: str, **fields: Any) -> None:
    """Record a decision of your own.

    \b
      agentdb decisions record "Which queue?" "Postgres" --alternative Redis
    """
    recorded = app.write().decisions.record(task, decision, **fields)
    app.show(recorded, lambda: out(f"Recorded as {recorded.id[:8]}."))


@command(group=decisions)
@click.argument("source")
@click.argument("target")
@click.option(
    "--relation",
    type=click.Choice(["CAUSED", "INFLUENCED", "PRECEDENT_FOR"], case_sensitive=False),
    default="CAUSED",
    help="The kind of edge (CAUSED).",
)
def link(app: App, source: str, target: str, relation: Any) -> None:
    """Add an edge from an earlier decision to a later one.

    \b
      agentdb decisions link 3f2a 9c1e --relation INFLUENCED
    """
    app.write(create=False).decisions.link(source, target, relation)
    app.show({"source": source, "relation": relation, "target": target}, lambda: out("Linked."))


@command()
@click.argument("id")
def why(app: App, id: str) -> None:
    """Show the sources, memories and decisions behind an answer.

    ID names a run, a decision or a memory.

    \b
      agentdb why last
    """
    root = app.read().why(id)
    app.show(root, lambda: _print_reason(root, "", ""))


def _show(app: App, found: list["Decision"]) -> None:
    rows = ((d.id[:8], d.recorded_at[:19], d.agent, d.outcome, d.task, d.decision) for d in found)
    columns = ("id", "recorded (UTC)", "agent", "outcome", "task", "decision")
    app.show(found, lambda: print_table(columns, rows, widest=50))


def _print_reason(reason: "Reason", branch: str, indent: str) -> None:
    label = " ".join(
        filter(None, (reason.relation, reason.id and f"{reason.kind} {reason.id[:8]}"))
    )
    out(f"{branch}{label}: {reason.text}" + (f" ({reason.ended} since)" if reason.ended else ""))
    for number, child in enumerate(reason.because, 1):
        is_last = number == len(reason.because)
        _print_reason(
            child, indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  ")
        )


COMMANDS = [decisions, why]
