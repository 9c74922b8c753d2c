"""Print how a run ended and, if it paused, the command that goes on with it."""

import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agentdb.cli.common import App
from agentdb.cli.output import dollars, err, out

if TYPE_CHECKING:
    from agentdb.runs.result import RunResult

_FLAGS = {
    "provider": "--provider",
    "model": "--model",
    "grants": "--grant",
    "on_denied": "--on-denied",
    "budget_usd": "--budget-usd",
    "budget_tokens": "--budget-tokens",
    "budget_turns": "--budget-turns",
    "folder": "--out",
}


def present(
    app: App, result: "RunResult", given: dict[str, Any], program: Sequence[str] = ()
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
            err(f"Waiting: {call.id} {call.tool} {json.dumps(call.arguments, ensure_ascii=False)}")
        if result.pending:
            line = shlex.join(["agentdb", "resume", result.id, *_flags_given(app, given, {})])
            err(f"To decide one call alone: {line} --approve ID (or --deny ID) --by WHO")
        for line in _resume_commands(app, result, given):
            err(f"To go on: {line}" + f" -- {shlex.join(program)}" * bool(program))


def _resume_commands(app: App, result: "RunResult", given: dict[str, Any]) -> list[str]:
    needed = dict(zip(result.resume_flags[::2], result.resume_flags[1::2], strict=True))
    words = _flags_given(app, given, needed)
    unknown = needed.pop("--on-unknown", None)
    line = shlex.join(
        ["agentdb", "resume", result.id, *words, *(w for pair in needed.items() for w in pair)]
    )
    return [f"{line} --on-unknown {choice}" for choice in unknown.split("|")] if unknown else [line]


def _flags_given(app: App, given: dict[str, Any], needed: dict[str, str]) -> list[str]:
    """The file holds no authority, so the command repeats this one's flags."""
    pairs = [("--db", app.db_path), ("--config", app.config_path)]
    for name, flag in _FLAGS.items():
        if name == "grants":
            pairs += [(flag, tool) for tool in given.get(name, ())]
        elif flag not in needed:
            pairs.append((flag, given.get(name)))
    return [str(word) for pair in pairs if pair[1] is not None for word in pair]
