"""Say how a run has ended, and how to go on with it."""

import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agentdb.base.command_lines import command_line, flag_of
from agentdb.cli.common import App
from agentdb.cli.files import list_changes
from agentdb.cli.options import only_set
from agentdb.cli.output import dollars, err, out
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.database import AgentDB
    from agentdb.runs.result import RunResult

_REPEATED = ("provider", "model", "grants", "on_denied", "folder", "repeat")  # and the budgets


def present(
    app: App, db: "AgentDB", result: "RunResult", given: dict[str, Any], program: Sequence[str] = ()
) -> None:
    """`program` is the command of a recorded run, which has printed its own answer."""
    from agentdb.base.passages import at_place

    if not (app.json or program):
        if result.answer is not None and result.answer != app.terminal.last_streamed:
            app.terminal.show_answer(result.answer)
        app.terminal.last_streamed = ""
        for source in result.sources:
            if source.cited and source.place not in (result.answer or ""):
                err(f"{source.span.citation} is in {source.place}.")
        if read := [at_place(s.span.citation, s.place) for s in result.sources if not s.cited]:
            out(
                "\n".join(
                    ["", "The answer cites nothing. The run read:", *(f"  {c}" for c in read[:5])]
                )
            )
    if changed := db.changes(result.id):
        list_changes(changed, "The run changed")
    if result.error:
        err(f"Error: {result.error}")
    if result.pause_message:
        (out if result.plan and not app.json else err)(result.pause_message)
    estimate = (
        f" ({dollars(result.estimated_cost_usd)} of it estimated)"
        if result.estimated_cost_usd
        else ""
    )
    tokens = f"{result.input_tokens:,} tokens in, {result.output_tokens:,} out"
    err(f"Run {result.id[:8]} {result.status}: {tokens}, {dollars(result.cost_usd)}{estimate}")
    if result.status == "paused":
        for call in result.pending:
            err(f"Waiting: {call.id} {call.tool} {as_json_text(call.arguments)}")
        if result.pending:
            line = _resume_command(app, result, given, {})
            how = "--result ID TEXT" if result.pause_reason == "result" else "--approve ID"
            err(f"To decide one call alone: {line} {how} (or --deny ID) --by WHO")
        line = _resume_command(app, result, given, result.resume_options)
        command = f" -- {shlex.join(program)}" if program else ""
        choices = [" --on-unknown retry", " --on-unknown skip"]
        for choice in choices if result.pause_reason == "unknown_outcome" else [""]:
            err(f"To go on: {line}{choice}{command}")


def _resume_command(
    app: App, result: "RunResult", given: dict[str, Any], needed: dict[str, Any]
) -> str:
    """The file holds no authority, so the command repeats this one's flags."""
    options: dict[str, Any] = {"db": app.db_path, "config": app.config_path}
    options |= {n: v for n, v in given.items() if n in _REPEATED or n.startswith("budget_")}
    grants = [*given.get("grants", ()), *needed.get("grants", ())]
    options = {n: v for n, v in options.items() if n not in needed} | needed | {"grants": grants}
    return command_line("resume", result.id, options)


def options_of(given: dict[str, Any], kind: type, otherwise: str) -> dict[str, Any]:
    known = kind.__annotations__
    for name in (name for name, value in given.items() if value and name not in known):
        raise UsageError(f"{'A command' if name == 'program' else flag_of(name)} {otherwise}.")
    return {name: value for name, value in only_set(given).items() if name in known}


def as_json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
