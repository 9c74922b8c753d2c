"""run, resume, fork, pending and cancel."""

import json
import os
import select
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import PATH, App, command, text_or_stdin
from agentdb.cli.options import (
    EXIT_CODES,
    only_set,
    run_options,
    run_or_program_options,
    setting_options,
    unknown_option,
)
from agentdb.cli.output import err, out, print_json, print_table
from agentdb.cli.programs import (
    TakesACommand,
    continue_program,
    matching_options,
    refuse_matching,
    repeat_option,
)
from agentdb.cli.reporting import as_json_text, options_of, present
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.base.attachments import Attachment
    from agentdb.database import AgentDB
    from agentdb.runs.result import RunResult

_UNREAD_INPUT = "Standard input is not read. To send it with the task, add --attach -"
_out = click.option(
    "--out", "folder", type=PATH, metavar="DIR", help="Write the finding and work log there."
)


@command()
@click.argument("words", nargs=-1, metavar="[AGENT] TASK")
@setting_options
@click.option(
    "--mode",
    type=click.Choice(["standard", "plan", "explore", "iterate"]),
    default="standard",
    help="Answer at once (standard), plan first, split the task, or draft and revise.",
)
@click.option(
    "--key", metavar="KEY", help="Start at most one run for this key; else show that one."
)
@click.option("--stage", metavar="NAME", help="The stage of work, which helps to choose an agent.")
@click.option(
    "--correlation-id", metavar="ID", help="Your own id for this run, shown in its trace."
)
@click.option(
    "--attach",
    multiple=True,
    metavar="PATH",
    help="Send an image, a PDF or a text with the task; - is standard input. Repeatable.",
)
@click.option("--schema", type=PATH, metavar="FILE", help="A JSON Schema that the answer must fit.")
@run_options
@_out
def run(
    app: App,
    words: tuple[str, ...],
    no_memory: bool,
    attach: tuple[str, ...],
    schema: Path | None,
    folder: Path | None,
    **given: Any,
) -> int:
    """Run an agent on a task, and record every step.

    TASK may be - for standard input. Without AGENT, one is chosen by the task's words.

    \b
      agentdb run "What is the default timeout?" --source docs
      git diff | agentdb run reviewer - --provider anthropic
      agentdb run "What is the total?" --attach receipt.png --schema total.json
    """
    from agentdb.agents.registry import agent_folders

    if not 1 <= len(words) <= 2:
        raise UsageError('Give one task, in quotes: agentdb run [AGENT] "your task"')
    if len(words) == 1 and words[0] in agent_folders(app.host.root):
        raise UsageError(f'{words[0]} is an agent. Give it a task: agentdb run {words[0]} "..."')
    if [words[-1], *attach].count("-") > 1:
        raise UsageError("Standard input can be read once: as the task, or as one attachment.")
    given["attachments"] = [_piped(app) if path == "-" else path for path in attach]
    given["output"] = schema and _read_schema(schema)
    task = text_or_stdin(words[-1], app.host.config.limits.text_bytes)
    agent = words[0] if len(words) == 2 else None
    db = app.write()

    def start(**options: Any) -> "RunResult":
        is_input_used = "-" in (words[-1], *attach)
        try:
            if not is_input_used and _has_unread_input():
                app.host.notice_once(_UNREAD_INPUT)
            return db.run(task, agent=agent, memory=not no_memory, **options)
        finally:
            if not is_input_used and _has_unread_input():  # its writer may have been slow
                app.host.notice_once(_UNREAD_INPUT)

    return _see_through(app, db, start, given, folder)


@command(cls=TakesACommand)
@click.argument("run_id", metavar="RUN", required=False)
@click.option("--interrupted", is_flag=True, help="In place of RUN: all that a crash has stopped.")
@click.option("--approve", multiple=True, metavar="ID", help="Let this one call run; repeatable.")
@click.option("--arguments", metavar="JSON", help="With one --approve: what the call runs with.")
@click.option(
    "--result",
    "results",
    multiple=True,
    nargs=2,
    metavar="ID TEXT",
    help="Give a call that waits its result; repeatable.",
)
@click.option("--deny", multiple=True, metavar="ID", help="Refuse this one call; repeatable.")
@click.option("--reason", metavar="TEXT", help="What the model is told of the denial.")
@click.option("--by", metavar="WHO", help="Who approves or denies.")
@unknown_option
@matching_options
@repeat_option
@run_or_program_options
@_out
def resume(
    app: App, run_id: str | None, interrupted: bool, program: list[str], **given: Any
) -> int:
    """Go on with a paused or crashed run. No finished step is repeated.

    \b
      agentdb resume last --budget-usd 2 --grant write_file
      agentdb resume last --deny 9c1e4b7a0f3d5e6a8b2c7d10 --reason "Too much" --by ops
      agentdb resume last -- python my_agent.py
    """
    if interrupted == (run_id is not None):
        raise UsageError("Give either RUN or --interrupted.")
    if run_id is None:
        return _recover(app, given | {"program": program})
    if program:
        return continue_program(app, "resume", run_id, program, given)
    refuse_matching(given)
    reason, folder = given.pop("reason"), given.pop("folder")
    if reason and not given["deny"]:
        raise UsageError("--reason is for --deny.")
    if given["by"] and not (given["approve"] or given["deny"] or given["results"]):
        raise UsageError("--by is for --approve, --deny or --result.")
    if (arguments := given.pop("arguments")) is not None:
        if len(given["approve"]) != 1:
            raise UsageError("--arguments is for one --approve.")
        given["approve"] = {given["approve"][0]: _json_object(arguments, "--arguments")}
    given["results"] = dict(given["results"])
    given["deny"] = dict.fromkeys(given["deny"], reason)
    db = app.write(create=False)
    return _see_through(app, db, lambda **o: db.resume(run_id, **o), given, folder)


@command(cls=TakesACommand)
@click.argument("run_id", metavar="RUN")
@click.option(
    "--at",
    type=int,
    required=True,
    metavar="STEP",
    help="The first step to take anew, as `trace` numbers it.",
)
@click.option("--instruction", metavar="TEXT", help="Tell the model this from there on.")
@click.option("--result", metavar="TEXT", help="Use this as the result of that step's tool.")
@click.option("--current", is_flag=True, help="Use today's prompt and tools from there on.")
@matching_options
@repeat_option
@run_or_program_options
@_out
def fork(app: App, run_id: str, program: list[str], **given: Any) -> int:
    """Branch off a run with another model, instruction or tool result.

    A recorded program's run needs its command, or else only that one step is sent again.

    \b
      agentdb fork last --at 4 --instruction "Answer in French"
      agentdb fork last --at 4 -- python my_agent.py
    """
    if program:
        return continue_program(app, "fork", run_id, program, given)
    refuse_matching(given)
    folder = given.pop("folder")
    given = {n: v for n, v in given.items() if v != () and v is not False}
    db = app.write(create=False)
    return _see_through(app, db, lambda **o: db.fork(run_id, **o), given, folder)


@command()
def pending(app: App) -> None:
    """List the calls that wait for an approval, a result or a check.

    \b
      agentdb pending --user ann
    """
    calls = app.read().pending()
    header = ("call", "run", "user", "waits for", "since (UTC)", "tool", "arguments", "reason")
    rows = (
        (
            c.id,
            c.run_id[:8],
            c.user,
            c.waits_for,
            c.since[:19],
            c.tool,
            as_json_text(c.arguments),
            c.reason,
        )
        for c in calls
    )
    app.show(calls, lambda: print_table(header, rows, 500) if calls else err("No call waits."))


@command()
@click.argument("run_id", metavar="RUN")
def cancel(app: App, run_id: str) -> None:
    """End a paused or running run for good.

    \b
      agentdb cancel last
    """
    result = app.write(create=False).cancel(run_id)
    app.show(result, lambda: out(f"Cancelled run {result.id[:8]}."))


def _recover(app: App, given: dict[str, Any]) -> int:
    from agentdb.agents.registry import agent_folders
    from agentdb.engine.session import RecoverOptions

    options: Any = options_of(given, RecoverOptions, "is for one run, and not for --interrupted")
    app.terminal.mute()
    results = app.write(create=False).recover(list(agent_folders(app.host.root)), **options)
    rows = ((r.id[:8], r.agent, r.status, r.answer or r.error or r.pause_message) for r in results)
    header = ("run", "agent", "status", "answer")
    nothing = "No run of an agent here is interrupted."
    app.show(results, lambda: print_table(header, rows, 80) if results else err(nothing))
    return max((EXIT_CODES[result.status] for result in results), default=0)


def _json_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a JSON object.")
    return value


def _see_through(
    app: App,
    db: "AgentDB",
    start: Callable[..., "RunResult"],
    given: dict[str, Any],
    folder: Path | None,
) -> int:
    from agentdb.runs.result import Interrupted

    if folder and folder.exists() and not folder.is_dir():
        raise UsageError(f"--out needs a folder, and {folder} is a file.")
    try:
        result = start(**only_set(given))
        code = EXIT_CODES[result.status]
    except Interrupted as interrupted:
        result, code = interrupted.result, 130
    present(app, db, result, given | {"folder": folder})
    if folder and result.status == "completed":
        try:
            err(f"Wrote {', '.join(map(str, db.export(result.id, folder)))}")
        except UsageError as error:
            err(f"Error: {error} The run is safe; use `agentdb export {result.id[:8]}`.")
            code = error.exit_code
    if app.json:
        print_json(result)
    return code


def _piped(app: App) -> "Attachment":
    from agentdb.base.attachments import Attachment

    data = sys.stdin.buffer.read(app.host.config.limits.attachment_bytes + 1)
    return Attachment(data, "text/plain", "stdin")


def _read_schema(path: Path) -> dict[str, Any]:
    from agentdb.base.files import read_text

    return _json_object(read_text(path, UsageError), f"The schema {path}")


def _has_unread_input() -> bool:
    """It reads none of it: a script may call `run` inside `while read`."""
    try:
        found = os.fstat(0)
        if stat.S_ISREG(found.st_mode):
            return os.lseek(0, 0, os.SEEK_CUR) < found.st_size
        if not (stat.S_ISFIFO(found.st_mode) and hasattr(select, "poll")):
            return False
        pipe = select.poll()
        pipe.register(0, select.POLLIN)
        return any(events & select.POLLIN for _, events in pipe.poll(0))
    except OSError:
        return False


COMMANDS = [run, resume, fork, pending, cancel]
