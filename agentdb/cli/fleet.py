"""batch, mirror and mcp."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import COUNT, DOLLARS, PATH, App, command
from agentdb.cli.output import dollars, err, print_table
from agentdb.cli.run_options import (
    grant_options,
    only_set,
    provider_options,
    source_option,
    unknown_option,
)
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.fleet.batch import Batch

_UNLIMITED = 10**15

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
@click.option(
    "--budget-usd",
    "usd",
    type=DOLLARS,
    metavar="USD",
    help="For all tasks together (1).",
)
@click.option(
    "--budget-tokens",
    "tokens",
    type=COUNT,
    default=_UNLIMITED,
    metavar="N",
    help="For all tasks together.",
)
@click.option(
    "--budget-turns",
    "turns",
    type=COUNT,
    default=_UNLIMITED,
    metavar="N",
    help="For all tasks together.",
)
@cluster_option
def batch(
    app: App,
    tasks: Path,
    jobs: int | None,
    name: str | None,
    sources: tuple[Path, ...],
    no_memory: bool,
    usd: float | None,
    tokens: int,
    turns: int,
    scheduler: str | None,
    **given: Any,
) -> int:
    """Run many tasks under one budget. Run it again to do what is left.

    Each line is an object with "task", and perhaps "id", "agent" and "user".

    \b
      agentdb batch tasks.jsonl --jobs 8 --budget-usd 5 --source docs
    """
    import hashlib

    from agentdb.fleet.batch import Setting, load_batch, run_here
    from agentdb.host.authority import ceilings_of
    from agentdb.memory.knowledge import existing_paths
    from agentdb.runs.locks import run_lock

    if scheduler:
        prepare_for_cluster(given)
    total = ceilings_of(app.host.config.budget, usd, tokens, turns)
    app.terminal.mute()
    db, name = app.write(), name or tasks.stem
    core = app.core(db).shared
    lock = hashlib.sha256(repr(name).encode()).hexdigest()
    app.cleanup.enter_context(run_lock(core.store, lock, f'The batch "{name}"'))
    work = load_batch(core, tasks, name, total, app.user)
    authority: Any = only_set(given) | {"on_denied": given["on_denied"] or "deny"}
    scope = app.core(db).knowledge.refresh(existing_paths(sources), memory=not no_memory)
    setting = Setting(scope, not no_memory, authority)
    try:
        if scheduler and work.left:
            from agentdb.fleet.cluster import connected
            from agentdb.fleet.remote import RemoteBatch

            with connected(core, scheduler, name) as cluster:
                RemoteBatch(work, setting, cluster).run(jobs)
        else:
            run_here(work, setting, jobs or 4)
    except KeyboardInterrupt:
        _summarise(app, work)
        return 130
    return _summarise(app, work)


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
    from agentdb.fleet.folder import files_in
    from agentdb.host.extras import require_extra

    if url.startswith("qdrant"):
        require_extra("qdrant")
        from agentdb.fleet.qdrant import mirror
    else:
        require_extra("postgres")
        from agentdb.fleet.mirror import mirror

    if missing := next((path for path in paths or [app.path] if not path.exists()), None):
        raise UsageError(f"There is no file or folder {missing}.")
    files = [file for path in paths or [app.path] for file in files_in(path)]
    results = mirror(url, files, app.terminal, accept_rewritten=accept_rewritten)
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
    from agentdb.host.extras import require_extra

    require_extra("mcp")
    from agentdb.integrations.mcp_server import build_server

    if not (read_only or app.path.exists()):  # a slip in a client's settings is easy to miss
        if app.db_path and not app.path.parent.is_dir():
            raise UsageError(f"There is no folder {app.path.parent}.")
        err(f"Starting an empty file at {app.path}")
    db = app.read() if read_only else app.write()
    with suppress(KeyboardInterrupt):
        build_server(db).run("stdio")


def prepare_for_cluster(given: dict[str, Any]) -> None:
    from agentdb.host.extras import require_extra

    require_extra("dask")
    if given["grants"]:
        raise UsageError("A worker has its own grants: set AGENTDB_GRANTS=TOOL,TOOL where it runs.")


def _summarise(app: App, work: "Batch") -> int:
    results, spent = work.results(), work.budget.spent
    counts = Counter(result.status for result in results)
    rows = (
        (r.line, r.id, r.status, r.run_id and r.run_id[:8], r.answer or r.error) for r in results
    )
    totals = {
        name: counts[name]
        for name in ("completed", "erased", "failed", "paused", "invalid", "waiting")
    }
    app.show(
        totals | {"spent": spent, "tasks": results},
        lambda: print_table(("line", "id", "status", "run", "answer"), rows, widest=80),
    )
    earlier = sum(result.earlier for result in results)
    said = ", ".join(f"{count:,} {name}" for name, count in totals.items() if count)
    said += f"; {earlier:,} had been done before" if earlier else ""
    err(f"{said}. {spent.tokens:,} tokens, {dollars(spent.usd)} of known cost")
    if work.budget.was_met:
        err("The batch has met its budget. To go on, run it again with a higher --budget flag.")
    return (
        3
        if counts["paused"] or counts["waiting"]
        else int(counts["failed"] + counts["invalid"] > 0)
    )


COMMANDS = [batch, mirror, mcp]
