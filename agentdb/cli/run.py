"""run, resume and fork."""

import os
import select
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import PATH, App, command, text_or_stdin
from agentdb.cli.output import err, print_json
from agentdb.cli.programs import TakesACommand, continue_program, matching_options, refuse_matching
from agentdb.cli.run_options import (
    EXIT_CODES,
    only_set,
    run_options,
    setting_options,
    unknown_option,
)
from agentdb.cli.run_report import present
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
@click.argument("run_id", metavar="RUN")
@click.option("--approve", multiple=True, metavar="ID", help="Let this one call run; repeatable.")
@click.option("--deny", multiple=True, metavar="ID", help="Refuse this one call; repeatable.")
@click.option("--reason", metavar="TEXT", help="What the model is told of the denial.")
@click.option("--by", metavar="WHO", help="Who approves or denies.")
@unknown_option
@matching_options
@run_options
@_out
def resume(app: App, run_id: str, program: list[str], **given: Any) -> int:
    """Go on with a paused or crashed run. No finished step is repeated.

    \b
      agentdb resume last --budget-usd 2 --grant write_file
      agentdb resume last --deny 9c1e4b7a0f3d5e6a8b2c7d10 --reason "Too much" --by ops
      agentdb resume last -- python my_agent.py
    """
    if program:
        return continue_program(app, "resume", run_id, program, given)
    refuse_matching(given)
    reason, folder = given.pop("reason"), given.pop("folder")
    if reason and not given["deny"]:
        raise UsageError("--reason is for --deny.")
    if given["by"] and not (given["approve"] or given["deny"]):
        raise UsageError("--by is for --approve or --deny.")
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
@run_options
@_out
def fork(app: App, run_id: str, program: list[str], **given: Any) -> int:
    """Branch off a run with another model, instruction or tool result.

    \b
      agentdb fork last --at 4 --instruction "Answer in French"
      agentdb fork last --at 4 -- python my_agent.py
    """
    if program:
        return continue_program(app, "fork", run_id, program, given)
    refuse_matching(given)
    folder = given.pop("folder")
    db = app.write(create=False)
    return _see_through(app, db, lambda **o: db.fork(run_id, **o), given, folder)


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
    present(app, result, given | {"folder": folder})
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
    import json

    from agentdb.base.files import read_text

    try:
        schema = json.loads(read_text(path, UsageError))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The schema {path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise UsageError(f"The schema {path} must be a JSON object.")
    return schema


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


COMMANDS = [run, resume, fork]
