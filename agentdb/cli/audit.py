"""verify, sql, snapshot and merge."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.base.text import counted, one_line
from agentdb.cli.common import PATH, App, command, text_or_stdin
from agentdb.cli.output import err, out, print_csv, print_json, print_table
from agentdb.errors import AlteredSchemaError, UsageError

if TYPE_CHECKING:
    from agentdb.journal.verify import Verification

_MAX_QUERY_BYTES = 1_000_000


@command(takes_user=False)
@click.argument("file", required=False, type=PATH)
@click.option("--head", metavar="HASH", help="Also prove that the file extends this earlier head.")
@click.option(
    "--strict", is_flag=True, help="Fail if any text was removed (since --head, if given)."
)
@click.option(
    "--signer",
    type=PATH,
    metavar="FILE",
    help="Require a signature by this public key, or these allowed signers.",
)
@click.option(
    "--against", type=PATH, metavar="FILE", help="Check shared or merged runs against their origin."
)
def verify(app: App, file: Path | None, **demands: Any) -> int:
    """Check that nothing in the file was changed. Exits 1 if it was.

    \b
      agentdb verify copy.db
      agentdb verify one-run.db --against original.db
      agentdb verify folder-of-files
    """
    from agentdb.journal.verify import Verification

    app.db_path = file or app.db_path
    if app.path.is_dir():
        return _verify_folder(app, **demands)
    try:
        result = app.read().verify(**demands)
    except AlteredSchemaError as error:
        result = Verification(False, 0, None, reason=str(error).rstrip("."))
    app.show(result, lambda: out(_verdict(result)))
    return int(not result.valid)


@command(takes_user=False)
@click.argument("query")
@click.option(
    "--format",
    type=click.Choice(["table", "json", "csv"]),
    default="table",
    help="How to print the rows (table).",
)
@click.option("--csv", "as_csv", is_flag=True, help="Short for --format csv.")
def sql(app: App, query: str, format: str, as_csv: bool) -> None:
    """Run one read-only SQL statement. QUERY may be - for standard input.

    \b
      agentdb sql "SELECT tool, status, count(*) FROM tool_calls GROUP BY 1, 2"
    """
    query = text_or_stdin(query, _MAX_QUERY_BYTES)
    run_query = app.folder().table if app.path.is_dir() else app.core(app.read()).query
    columns, found = run_query(query)
    rows = [[value.hex() if isinstance(value, bytes) else value for value in row] for row in found]
    if app.json or format == "json":
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif as_csv or format == "csv":
        print_csv(columns, rows)
    else:
        print_table(columns, rows)


@command()
@click.argument("target", metavar="OUT", type=PATH)
@click.option("--run", metavar="RUN", help="Write a new file with only this run.")
@click.option("--sign", type=PATH, metavar="KEY", help="Sign the copy with this private SSH key.")
def snapshot(app: App, target: Path, **options: Any) -> int:
    """Write a copy of the file or of one run, safely even while it is in use.

    \b
      agentdb snapshot for-review.db --run last --sign ~/.ssh/id_ed25519
    """
    result = app.read().snapshot(target, **{k: v for k, v in options.items() if v is not None})
    lines = [f"Wrote {target}. {_verdict(result)}"]
    lines += ["It also shows text of these, from elsewhere:"] * bool(result.included)
    for item in result.included:
        origin = f" of run {item.run_id[:8]}" if item.run_id and item.kind != "run" else ""
        lines.append(f"  {item.kind} {(item.id or '')[:8]}{origin}  {item.preview}")
    app.show(result, lambda: out("\n".join(lines)))
    return int(not result.valid)


@command(takes_user=False)
@click.argument("files", nargs=-1, required=True, type=PATH, metavar="FILE...")
@click.option(
    "--knowledge",
    is_flag=True,
    help="Also take their current memories, messages, documents and LangGraph threads.",
)
def merge(app: App, files: tuple[Path, ...], knowledge: bool) -> int:
    """Copy in the runs of other files that this one lacks. A folder stands for its files.

    Exits 1 if a run or a thread was left out, because it has gone another way in this file.

    \b
      agentdb merge laptop.db from-ci.db
    """
    from agentdb.integrations.folder import files_in

    if missing := next((path for path in files if not path.exists()), None):
        raise UsageError(f"There is no file or folder {missing}.")
    db = app.write()
    found = (f for path in files for f in files_in(path) if f == path or not f.samefile(db.path))
    results = {str(file): db.merge(file, knowledge) for file in found}
    lines = []
    for name, result in results.items():
        threads = f"{counted(len(result.threads), 'thread')}, " if result.threads else ""
        added = f"{counted(len(result.runs), 'run')}, {threads}{counted(result.entries, 'entry')}"
        lines.append(f"{name}: {f'merged {added}' if result.entries else 'nothing new'}.")
        for why, ids in (
            ("Left out, since they have gone another way in this file", result.diverged),
            ("Came without text that was erased in this file", result.kept_out),
        ):
            lines += [f"  {why}: {', '.join(id[:8] for id in ids)}"] if ids else []
        if names := ", ".join(map(one_line, result.diverged_threads)):
            lines.append(f"  Threads left out, since they went on or lost text here: {names}")
    app.show(results, lambda: out("\n".join(lines)))
    return int(any(result.diverged or result.diverged_threads for result in results.values()))


def _verify_folder(
    app: App, head: str | None, strict: bool, signer: Path | None, against: Path | None
) -> int:
    if head or against:
        raise UsageError("--head and --against are for one file. Name that file with --db.")
    result = app.folder().verify(strict=strict, signer=signer)
    broken = [
        f"{name}: BROKEN: {file.reason}." for name, file in result.files.items() if not file.valid
    ]
    said = (
        f"{len(result.files) - len(broken):,} of {len(result.files):,} files are valid: "
        f"{counted(result.entries, 'entry')}."
    )
    if result.missing_shards:
        err(f"Recorded shards that were not checked here: {', '.join(result.missing_shards)}")
    app.show(result, lambda: out("\n".join([*broken, said])))
    return int(not result.valid)


def _verdict(result: "Verification") -> str:
    notes = [
        f"\n{r.recorded_at[:19]}: entry {r.entry} {r.how} {counted(r.count, 'payload')}"
        for r in result.removals
    ]
    notes += [f"\nSigned by {result.signer}"] if result.signer else []
    if result.compared_runs is not None:
        notes += [f"\nAs the original has them: {counted(result.compared_runs, 'run')}"]
    if not result.valid:
        return f"BROKEN: {result.reason}." + "".join(notes)
    removed = "".join(
        f", {n:,} {how}" for how in ("erased", "pruned", "withheld") if (n := getattr(result, how))
    )
    return (
        f"Valid: {counted(result.entries, 'entry')}{removed}.\nHead: {result.head or 'none yet'}"
        + "".join(notes)
    )


COMMANDS = [verify, sql, snapshot, merge]
