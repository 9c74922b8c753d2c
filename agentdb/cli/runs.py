"""Commands that look at runs: runs, trace, replay, diff, export, publish."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.base.text import brief, counted
from agentdb.cli.common import PATH, App, agent_option, command, limit_option, options
from agentdb.cli.output import dollars, err, out, print_table
from agentdb.cli.programs import (
    TakesACommand,
    continue_program,
    leeway_options,
    matching_options,
    refuse_matching,
)
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.engine.replay import Replayed
    from agentdb.runs.diff import Difference
    from agentdb.runs.trace import Event, Trace
    from agentdb.wire.requests import Request

_filters = options(
    agent_option,
    click.option(
        "--status",
        type=click.Choice(["completed", "failed", "paused", "cancelled", "running", "interrupted"]),
        help="Only runs in this state.",
    ),
    click.option("--since", metavar="TIME", help="ISO 8601, or a span such as 24h."),
    limit_option,
)


@command()
@_filters
def runs(app: App, **filters: Any) -> None:
    """List runs, newest first.

    \b
      agentdb runs --status paused --since 7d
    """
    _list_runs(app, filters)


@command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option(
    "--prompt", "step", type=int, metavar="STEP", help="Show what the model was sent at this step."
)
@click.option("--explain", is_flag=True, help="Name the likely causes of a poor result.")
@click.option("--html", type=PATH, metavar="OUT", help="Write the run as one page, to share.")
@_filters
def trace(
    app: App, run_id: str | None, step: int | None, explain: bool, html: Path | None, **filters: Any
) -> None:
    """Show a run's steps as a tree. Without RUN, list runs.

    \b
      agentdb trace last
      agentdb trace last --prompt 4
      agentdb trace last --explain
    """
    if html:
        from agentdb import operations

        operations.write_page(app.read(), run_id or "last", html)
        app.show({"file": html}, lambda: out(f"Wrote {html}"))
    elif explain:
        found = app.read().explain(run_id or "last")
        lines = [f"{s.title} (step {s.step})\n  Cause: {s.cause}\n  Try: {s.advice}" for s in found]
        app.show(
            found, lambda: out("\n".join(lines) or "Its events show none of the six symptoms.")
        )
    elif step is not None:
        request = app.read().prompt(run_id or "last", step)
        shown = {"system": request.system, "messages": request.messages, "tools": request.tools}
        app.show(shown, lambda: _print_prompt(request))
    elif run_id:
        tree = app.read().trace(run_id)
        app.show(tree, lambda: _print_trace(tree, ""))
    else:
        _list_runs(app, filters)


@command(cls=TakesACommand)
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--all", "every", is_flag=True, help="Replay every run in the file.")
@click.option(
    "--current", is_flag=True, help="Use today's prompts and tools, and show what changed."
)
@matching_options
@leeway_options
def replay(
    app: App, run_id: str | None, program: list[str], every: bool, current: bool, **given: Any
) -> int:
    """Execute runs again from their record: no key, network or model.

    Exits 1 if a run diverges from its record or cannot be read. RUN is `last` by default.

    A recorded program needs its command. That runs in a copy of the project, and can neither write
    elsewhere nor reach the network.

    \b
      agentdb replay last -- python my_agent.py
      agentdb replay --all --db copy.db
      agentdb replay --all --current --db tests/recorded.db
    """
    from agentdb.engine.replay import replay_of

    if program:
        given |= {"all": every, "current": current}
        return continue_program(app, "replay", run_id or "last", program, given)
    refuse_matching(given)
    if every and run_id:
        raise UsageError("Give RUN or --all, not both.")
    if every and app.path.is_dir():
        runs = [run for _, db in app.folder() for run in db.replay(current=current).runs]
        result = replay_of(runs)
    else:
        result = app.read().replay(None if every else run_id or "last", current=current)
    app.show(result, lambda: _print_replays(result.runs, with_answer=not every))
    if not every and result.runs[0].result == "unavailable":
        err(f"Error: That run cannot be replayed: {result.runs[0].reason}.")
        return 2
    if any(run.result in ("diverged", "unreadable") for run in result.runs):
        return 1
    if current and not result.identical:
        err("Error: --current needs at least one run, and every run's steps and code.")
        return 1
    return 0


@command()
@click.argument("left", metavar="RUN")
@click.argument("right", metavar="RUN")
def diff(app: App, left: str, right: str) -> None:
    """Show where two runs part.

    \b
      agentdb diff 3f2a last
    """
    difference = app.read().diff(left, right)
    app.show(difference, lambda: _print_difference(difference))


@command()
@click.argument("run_id", metavar="RUN")
@click.option("--out", "folder", type=PATH, metavar="DIR", help="The folder (finding-RUN).")
def export(app: App, run_id: str, folder: Path | None) -> None:
    """Write a run's finding.yaml, worklog.yaml and sources.json.

    \b
      agentdb export last --out report
    """
    db = app.read()
    written = db.export(run_id, folder or f"finding-{db.trace(run_id).run_id[:8]}")
    app.show({"files": written}, lambda: out("\n".join(map(str, written))))


@command()
@click.argument("run_id", metavar="RUN")
def publish(app: App, run_id: str) -> None:
    """Send a finding for review, if the config enables that.

    \b
      agentdb publish last
    """
    result = app.write(create=False).publish(run_id)
    app.show(result, lambda: out(f"Finding {result['id']} is {result['status']}."))


def _list_runs(app: App, filters: dict[str, Any]) -> None:
    from agentdb.runs.result import runs_with_estimates

    found = (db := app.read()).runs(**filters)
    estimated = runs_with_estimates(app.core(db).journal, (r["id"] for r in found))
    rows = [
        (
            r["id"][:8],
            r["started_at"][:19],
            r["agent"],
            r["status"],
            r["input_tokens"] + r["output_tokens"],
            dollars(r["cost_usd"], is_estimated=r["id"] in estimated),
            r["task"] or "(text removed)",
        )
        for r in found
    ]
    columns = ("run", "started (UTC)", "agent", "status", "tokens", "cost", "task")
    app.show(found, lambda: print_table(columns, rows, widest=50) if rows else err("No runs."))


def _print_trace(tree: "Trace", indent: str) -> None:
    state = f"{tree.status} after {tree.wall_ms / 1000:,.1f} s"
    out(f"{indent}Run {tree.run_id[:8]} {tree.agent}, {state}: {brief(tree.task)}")
    has_lanes = any((event.lane or 0) > 1 for event in tree.events)
    for event in tree.events:
        label = " ".join(
            filter(None, (event.kind, event.name, None if event.status == "ok" else event.status))
        )
        label = f"[lane {event.lane}] {label}" if has_lanes and event.lane else label
        number = "" if event.step is None else event.step
        out(f"{indent}{number:>4}  {label}{_figures(event)}  {event.detail}".rstrip())
        for attempt in event.facts.get("attempts", ()):
            if attempt["status"] != "ok":
                out(indent + "        {provider} ({model}): {status}".format_map(attempt))
        for child in event.children:
            _print_trace(child, f"{indent}      | ")


def _figures(event: "Event") -> str:
    facts = event.facts
    figures = [f"{facts['duration_ms']:,} ms"] if "duration_ms" in facts else []
    if event.kind == "model" and (tokens := facts["input_tokens"] + facts["output_tokens"]):
        cost = dollars(facts["cost_usd"], is_estimated=facts["estimated"])
        figures += [f"{tokens:,} tokens", cost]
    return (
        f" ({', '.join(['inherited'] if event.inherited else figures)})"
        if figures or event.inherited
        else ""
    )


def _print_prompt(request: "Request") -> None:
    out(f"--- tools\n{', '.join(tool.name for tool in request.tools) or '(none)'}")
    out(f"--- system\n{request.system}")
    for message in request.messages:
        calls = [f"{call.name} {call.arguments}" for call in message.tool_calls]
        out(
            "\n".join(
                filter(None, (f"--- {message.role} {message.tool}".rstrip(), message.text, *calls))
            )
        )


def _print_replays(replays: list["Replayed"], *, with_answer: bool) -> None:
    for run in replays:
        if with_answer or not run.is_withheld:
            out(run.summary)
    if with_answer and replays[0].answer:
        out(f"\n{replays[0].answer}")
    elif len(replays) != 1:
        counts = Counter("withheld" if run.is_withheld else run.result for run in replays)
        out(", ".join(f"{count} {result}" for result, count in counts.items()) or "No runs.")


def _print_difference(difference: "Difference") -> None:
    from agentdb.runs.diff import differing_lines

    if difference.identical:
        out(f"The runs took the same {counted(difference.left['steps'], 'step')} and ended alike.")
        return
    out(f"The runs part at step {difference.diverged_at}.")
    out(f"--- {difference.left['run_id']}\n+++ {difference.right['run_id']}")
    for line in differing_lines(difference):
        out("".join(piece.text for piece in line))


COMMANDS = [runs, trace, replay, diff, export, publish]
