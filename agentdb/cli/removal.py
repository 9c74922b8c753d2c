"""invalidate, forget and prune."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import App, command
from agentdb.cli.output import brief, err, out
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.audit.erasure import Erasure

_SHOWN = 20


@command()
@click.argument("id")
@click.option("--by", required=True, metavar="WHO", help="Who retracts it.")
@click.option("--reason", required=True, metavar="TEXT", help="Why.")
def invalidate(app: App, id: str, by: str, reason: str) -> None:
    """Retract something wrong, and list what depended on it.

    ID names a run, decision, memory or document. A document's path or a memory's key will do.

    \b
      agentdb invalidate docs/prices.md --by finance --reason "Last year's prices"
    """
    db = app.write(create=False)
    result = db.invalidate(id, by=by, reason=reason)
    lines = [f"Invalidated {result.kind} {result.id[:8]}."]
    for title, ids in (("Runs", result.runs), ("Decisions", result.decisions)):
        lines.append(f"{title} that depended on it:{'' if ids else ' none'}")
        tasks = (db._store.value(f"SELECT task FROM {title} WHERE id = ?", (id,)) for id in ids)
        lines += [f"  {id[:8]}  {brief(task, 80)}" for id, task in zip(ids, tasks, strict=True)]
    app.show(result, lambda: out("\n".join(lines)))


@command()
@click.argument("id", required=False)
@click.option("--conversation", metavar="ID", help="A conversation, with its runs.")
@click.option("--matching", metavar="TEXT", help="This text, in any case, wherever it stands.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
def forget(app: App, yes: bool, dry_run: bool, **selection: Any) -> None:
    """Erase something, and its copies, from the file's bytes.

    \b
      agentdb forget --matching "4111 1111"
      agentdb forget --conversation support-17 --yes
    """
    db = app.read() if dry_run else app.write(create=False)
    if dry_run or not yes:
        plan = db.forget(**selection, dry_run=True)
        if dry_run:
            app.show(plan, lambda: _describe(plan, out))
            return
        _describe(plan, err)
        if plan.erased and app.terminal.ask("Erase it for good?", ("no", "yes")) != "yes":
            raise UsageError("Nothing was erased. To erase without being asked, add --yes.")
    result = db.forget(**selection)
    app.show(result, lambda: _describe(result, out))


@command()
def prune(app: App) -> None:
    """Remove old traces, and the text of deleted and expired memories.

    Which traces are old is set by observability.retention in the config.

    \b
      agentdb prune
    """
    result = app.write(create=False).prune()
    settings = app.host.config.observability.retention
    if settings.ttl_days is None and settings.max_entries is None:
        err("Traces are kept: observability.retention sets neither ttlDays nor maxEntries.")
    exported = f" They were exported to {result.exported_to}." if result.exported_to else ""
    said = f"Pruned {result.memories:,} memories and the traces of {result.runs:,} runs.{exported}"
    app.show(result, lambda: out(said))


def _describe(erasure: "Erasure", say: Callable[[str], None]) -> None:
    kinds = ", ".join(f"{kind} ({count:,})" for kind, count in erasure.kinds.items())
    verb = "Erased" if erasure.done else "This would erase"
    say(
        f"{verb} the text of {erasure.erased:,} entries: {kinds}."
        if kinds
        else "Nothing in the file holds that."
    )
    for item in erasure.items[:_SHOWN]:
        kept = " (the rest of its text is kept)" if item.revised else ""
        say(f"  {item.kind} {item.id[:8]}{kept}  {item.preview or ''}".rstrip())
    if len(erasure.items) > _SHOWN:
        say(f"  and {len(erasure.items) - _SHOWN:,} more; --json lists them all")
    for title, names in (
        (
            f"Runs that {'no' if erasure.done else 'would no'} longer replay",
            [id[:8] for id in erasure.unreplayable_runs],
        ),
        ("Files it was read from or written to, which are left as they are", erasure.source_files),
        ("Exports that still hold it", erasure.exports),
        ("Names of agents, tools or models that hold it, and cannot be erased", erasure.names),
    ):
        if names:
            say(f"{title}: {', '.join(names)}")


COMMANDS = [invalidate, forget, prune]
