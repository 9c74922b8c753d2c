"""Commands on what a run did to the project's files: changes, undo."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from agentdb.base.text import counted, one_line
from agentdb.cli.common import App, command
from agentdb.cli.output import err, out
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.database import AgentDB
    from agentdb.workspace.changes import FileChange

_MOST_LISTED = 20


@command()
@click.argument("run_id", metavar="RUN", default="last")
def changes(app: App, run_id: str) -> None:
    """Show the files that a run changed, as a diff.

    \b
      agentdb changes last
    """
    found = app.read().changes(run_id)
    diff = "".join(c.diff or f"{c.status} {c.path}, which is empty\n" for c in found)
    app.show(found, lambda: out(diff[:-1]) if found else err("That run changed no file."))


@command()
@click.argument("run_id", metavar="RUN")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def undo(app: App, run_id: str, yes: bool) -> None:
    """Put back the files that a run changed. Refuses if one has changed since.

    A command may have moved a file in, so what commands left is kept in .agentdb/undone.

    \b
      agentdb undo last
    """
    app.show(undo_if_agreed(app, app.read(), run_id, is_agreed=yes), lambda: None)


def undo_if_agreed(app: App, db: "AgentDB", run: str, *, is_agreed: bool) -> list["FileChange"]:
    if not is_agreed and (found := db.undo(run, dry_run=True)):
        list_changes(found, "The run changed")
        if app.terminal.ask("Put them back?", ("no", "yes")) != "yes":
            raise UsageError("Nothing was undone. To undo without being asked, add --yes.")
    if undone := db.undo(run):
        list_changes(undone, "Undid the changes to")
        for folder in {change.kept_in for change in undone if change.kept_in}:
            err(f"What its commands had left is in {folder}. Delete that once you do not need it.")
    else:
        err("There is nothing to undo.")
    return undone


def list_changes(found: Sequence["FileChange"], lead: str) -> None:
    lines = [f"  {c.status:<8} {one_line(c.path)}" for c in found[:_MOST_LISTED]]
    more = [f"  and {len(found) - _MOST_LISTED:,} more"] if len(found) > _MOST_LISTED else []
    err("\n".join([f"{lead} {counted(len(found), 'file')}:", *lines, *more]))


COMMANDS = [changes, undo]
