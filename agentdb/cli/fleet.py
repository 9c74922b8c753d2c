"""batch, mirror and mcp."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import COUNT, PATH, App, command
from agentdb.cli.options import (
    budget_flags,
    grant_options,
    only_set,
    provider_options,
    source_option,
    unknown_option,
)
from agentdb.cli.output import dollars, err, print_table
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.batch.local import BatchResult

cluster_option = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")


@command()
@click.argument("tasks", type=PATH, metavar="TASKS.jsonl")
@click.option(
    "--jobs",
    "-j",
    type=COUNT,
    metavar="N",
    help="How many at once (4, or all of a cluster's threads).",
)
@click.option(
    "--name", metavar="NAME", help="Tasks that are done under this name are skipped (the file's)."
)
@source_option
@click.option("--no-memory", is_flag=True, help="Recall nothing, and leave no episodes.")
@provider_options
@grant_options
@unknown_option
@budget_flags("For all tasks together (1).", "For all tasks together.", "For all tasks together.")
@cluster_option
def batch(app: App, tasks: Path, no_memory: bool, **given: Any) -> int:
    """Run many tasks under one budget. Run it again to do what is left.

    Each line is an object with "task", and perhaps "id", "agent" and "user".

    \b
      agentdb batch tasks.jsonl --jobs 8 --budget-usd 5 --source docs
    """
    from agentdb.batch.local import BatchInterrupted

    app.terminal.mute()
    try:
        result = app.write().batch(tasks, memory=not no_memory, **only_set(given))
    except BatchInterrupted as interrupted:
        _summarise(app, interrupted.result)
        return 130
    return _summarise(app, result)


@command(takes_user=False)
@click.argument("paths", nargs=-1, type=PATH, metavar="[FILE|FOLDER]...")
@click.option(
    "--to",
    "url",
    required=True,
    envvar="AGENTDB_MIRROR_URL",
    metavar="URL",
    help="postgresql://... or qdrant+https://... (AGENTDB_MIRROR_URL).",
)
@click.option(
    "--accept-rewritten", is_flag=True, help="Take a file that lacks its last mirrored head."
)
def mirror(app: App, paths: tuple[Path, ...], url: str, accept_rewritten: bool) -> int:
    """Copy files' public tables into Postgres, or their chunks into Qdrant.

    \b
      agentdb mirror --to postgresql://audit@db.internal/fleet .agentdb received.db
      agentdb mirror --to qdrant+file:qdrant
    """
    from agentdb import operations

    results = operations.mirror(
        url, *(paths or [app.path]), accept_rewritten=accept_rewritten, listener=app.terminal
    )
    rows = (
        (
            r.file,
            r.status,
            r.entries,
            r.rows,
            r.reason or (r.diverged_at and f"diverged from another copy at entry {r.diverged_at}"),
        )
        for r in results
    )
    app.show(results, lambda: print_table(("file", "status", "new entries", "rows", "note"), rows))
    return int(any(result.reason for result in results))


@command()
@click.option("--read-only", is_flag=True, help="Leave out `remember`.")
def mcp(app: App, read_only: bool) -> None:
    """Serve the file to an MCP client, over standard input and output.

    \b
      agentdb mcp --db /path/to/agent.db --read-only
    """
    from agentdb import operations
    from agentdb.host.extras import require_extra

    require_extra("mcp")  # before a file is made
    if not (read_only or app.path.exists()):  # a slip in a client's settings is easy to miss
        if app.db_path and not app.path.parent.is_dir():
            raise UsageError(f"There is no folder {app.path.parent}.")
        err(f"Starting an empty file at {app.path}")
    db = app.read() if read_only else app.write()
    with suppress(KeyboardInterrupt):
        operations.mcp_server(db).run("stdio")


def _summarise(app: App, result: "BatchResult") -> int:
    results, spent = result.tasks, result.spent
    counts = Counter(outcome.status for outcome in results)
    rows = (
        (r.line, r.id, r.status, r.run_id and r.run_id[:8], r.answer or r.error) for r in results
    )
    app.show(
        result, lambda: print_table(("line", "id", "status", "run", "answer"), rows, widest=80)
    )
    earlier = sum(result.earlier for result in results)
    said = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    said += f"; {earlier:,} had been done before" if earlier else ""
    err(f"{said}. {spent.tokens:,} tokens, {dollars(spent.usd)} of known cost")
    if result.met_budget:
        err("The batch has met its budget. To go on, run it again with a higher --budget flag.")
    return (
        3
        if counts["paused"] or counts["waiting"]
        else int(counts["failed"] + counts["invalid"] > 0)
    )


COMMANDS = [batch, mirror, mcp]
