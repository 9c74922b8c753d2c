"""invalidate, forget and prune."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from agentdb.base.text import brief, counted
from agentdb.cli.common import App, command
from agentdb.cli.output import err, out
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.custody.report import Erasure
    from agentdb.custody.retraction import Retraction
    from agentdb.database import AgentDB

T = TypeVar("T")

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
    lines: list[str] = []

    def retract(db: "AgentDB") -> "Retraction":
        result = db.invalidate(id, by=by, reason=reason)
        lines.append(f"Invalidated {result.kind} {result.id[:8]} in {db.path.name}.")
        for title, ids in (("Runs", result.runs), ("Decisions", result.decisions)):
            lines.append(f"{title} that depended on it:{'' if ids else ' none'}")
            for other in ids:
                task = db.trace(other).task if title == "Runs" else db.decisions.get(other).task
                lines.append(f"  {other[:8]}  {brief(task, 80)}")
        return result

    _show(app, _in_each_file(app, retract, readonly=False), lambda: out("\n".join(lines)))


@command(takes_user=False)
@click.argument("id", required=False)
@click.option("--conversation", metavar="ID", help="A conversation, with its runs.")
@click.option("--matching", metavar="TEXT", help="This text, in any case, wherever it stands.")
@click.option(
    "--user",
    multiple=True,
    metavar="NAME",
    help="All that is theirs; repeatable. With one of the above: look only among theirs.",
)
@click.option(
    "--whole-words/--inside-words",
    default=True,
    help="With --matching: whether it also matches inside longer words (no).",
)
@click.option("--derived", is_flag=True, help="Also what runs wrote after they were shown it.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
def forget(app: App, yes: bool, dry_run: bool, **given: Any) -> int:
    """Erase something, and its copies, from the file's bytes.

    Exits 1 if the text may still be found in the file, and says where.

    \b
      agentdb forget --matching "4111 1111"
      agentdb forget --conversation support-17 --derived --yes
      agentdb forget --user 1042 --user 1077
    """
    selection = {name: value for name, value in given.items() if value not in (None, ())}

    def plan(**more: Any) -> dict[str, "Erasure"]:
        asked = selection | more
        return _in_each_file(app, lambda db: db.forget(**asked, dry_run=True), readonly=True)

    if dry_run:
        plans = plan()
        _show(app, plans, lambda: _describe_all(app, plans, out))
        return 0
    if not yes:
        _describe_all(app, plans := plan(), err)
        if any(each.erased for each in plans.values()) and not _agrees(app, "Erase it for good?"):
            raise UsageError("Nothing was erased. To erase without being asked, add --yes.")
        if any(each.shown_to for each in plans.values()) and not selection["derived"]:
            err("With all that those runs wrote afterwards:")
            _describe_all(app, plan(derived=True), err)
            selection["derived"] = _agrees(app, "Erase that too?")
    results = _in_each_file(app, lambda db: db.forget(**selection), readonly=False)
    _show(app, results, lambda: _describe_all(app, results, out))
    return int(not all(erasure.complete for erasure in results.values()))


@command(takes_user=False)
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
    memories, runs = counted(result.memories, "memory"), counted(result.runs, "run")
    said = f"Pruned {memories} and the traces of {runs}.{exported}"
    app.show(result, lambda: out(said))


def _agrees(app: App, question: str) -> bool:
    return app.terminal.ask(question, ("no", "yes")) == "yes"


def _in_each_file(app: App, work: "Callable[[AgentDB], T]", *, readonly: bool) -> dict[str, T]:
    from agentdb.journal.kinds.bookkeeping import ReceiptEntry

    if app.path.is_dir():
        return app.folder().each(work, readonly=readonly)
    with app.read() if readonly else app.write(create=False) as db:
        if app.core(db).journal.of_kind(ReceiptEntry):  # from format 1 or 2
            app.host.notice_once(
                "This leaves out the file's shards. To reach them, name their folder with --db."
            )
        return {"": work(db)}


def _show(app: App, by_file: dict[str, Any], present: Callable[[], None]) -> None:
    app.show(by_file.get("", by_file), present)


def _describe_all(app: App, by_file: dict[str, "Erasure"], say: Callable[[str], None]) -> None:
    from msgspec.structs import replace

    reached = {str((app.path / name).resolve()) for name in by_file}
    touched = {
        name: erasure for name, erasure in by_file.items() if erasure.erased or not erasure.complete
    }
    for name, erasure in (touched or {"": next(iter(by_file.values()))}).items():
        if name:
            say(f"{name}:")
            # Other files of the folder get their turn, so they are not left holding it.
            outside = [path for path in erasure.exports if path not in reached]
            erasure = replace(erasure, exports=outside)
        _describe(erasure, say)


def _describe(erasure: "Erasure", say: Callable[[str], None]) -> None:
    kinds = ", ".join(f"{kind} ({count:,})" for kind, count in erasure.kinds.items())
    verb = "Erased" if erasure.done else "This would erase"
    say(
        f"{verb} the text of {counted(erasure.erased, 'entry')}: {kinds}."
        if kinds
        else "Nothing in the file holds that."
        if erasure.complete
        else "There is nothing to erase."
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
        ("Exports and snapshots that still hold it", erasure.exports),
        (
            "Names of agents, tools, models or users that hold it, and cannot be erased so",
            erasure.names,
        ),
        ("Tables of your own that hold it, which are left as they are", erasure.tables),
        (
            "Others that say the same, which --matching would reach",
            [f"{item.kind} {item.id[:8]}" for item in erasure.others],
        ),
        (
            "Runs that were shown it, and may have repeated it in other words, which --derived "
            "would erase",
            [id[:8] for id in erasure.shown_to],
        ),
        (
            "It also matches inside these words",
            [f"{word} ({count:,})" for word, count in erasure.inside_words.items()],
        ),
    ):
        if names:
            more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
            say(f"{title}: {', '.join(names[:_SHOWN])}{more}")
    if erasure.unread_attachments:
        say(
            f"Attachments whose pictures were not searched: {erasure.unread_attachments:,}. "
            "To erase one, forget its run or its message."
        )
    if erasure.locked_values:
        say(f"Values not searched, for want of their key: {erasure.locked_values:,}")
    if not erasure.complete:
        say(f"Not complete: the text {'may' if erasure.done else 'might'} still be found.")


COMMANDS = [invalidate, forget, prune]
