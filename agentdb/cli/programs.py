"""record, and what replay, resume and fork do when they are given a command."""

import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import App, command, options
from agentdb.cli.output import err, print_json
from agentdb.cli.run_options import budget_options
from agentdb.cli.run_report import present
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.recording.recorder import Wish

_BUDGETS = ("budget_usd", "budget_tokens", "budget_turns")

matching_options = options(
    click.option(
        "--match",
        type=click.Choice(["request", "order"]),
        help="With a command: find each reply by its request (default), or serve them in order.",
    ),
    click.option(
        "--ignore",
        multiple=True,
        metavar="REGEX",
        help="With a command: text in requests that may differ, such as dates; repeatable.",
    ),
)


class TakesACommand(click.Command):
    """The words after `--` reach the function as `program`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        own, program = args[:at], args[at + 1 :]
        if len(program) == 1 and self.name != "record" and not self._names_a_run(ctx, own):
            own, program = args, []  # `--` may also just end the flags
        rest = super().parse_args(ctx, own)
        ctx.params["program"] = program
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        words = "-- COMMAND..." if self.name == "record" else "[-- COMMAND...]"
        return [*super().collect_usage_pieces(ctx), words]

    def _names_a_run(self, ctx: click.Context, args: list[str]) -> bool:
        return isinstance(self.make_parser(ctx).parse_args(list(args))[0].get("run_id"), str)


@command(cls=TakesACommand)
@click.option("--name", default="program", metavar="AGENT", help="The run's agent (program).")
@budget_options
def record(app: App, program: list[str], name: str, **given: Any) -> int:
    """Run any program, and record its model calls as one run.

    Its SDKs reach their vendor through a relay, by OPENAI_BASE_URL and the like. The output and
    the exit code are the command's. Turns and tokens have no ceiling unless you set one.

    \b
      agentdb record -- python my_agent.py
      agentdb record --name bot -- ./bot --base-url {openai_base_url}
    """
    from agentdb.recording.recorder import Wish

    if not program:
        raise UsageError("Give the command after --, as in: agentdb record -- python my_agent.py")
    return run_program(app, Wish("record", name=name, task=shlex.join(program)), program, given)


def continue_program(
    app: App, mode: Any, run_id: str, program: list[str], given: dict[str, Any]
) -> int:
    """Replay, resume or fork a recording. `given` are the command's other options."""
    from agentdb.recording.recorder import Wish

    at, ignore = given.pop("at", 0), given.pop("ignore")
    match: Any = given.pop("match") or "request"
    for name in (name for name, value in given.items() if value):
        if name not in (*_BUDGETS, "on_unknown"):
            flag = {"grants": "grant", "folder": "out"}.get(name, name).replace("_", "-")
            raise UsageError(f"--{flag} is for agentdb's own runs, and not for a command.")
    return run_program(app, Wish(mode, run_id, at, match=match, ignore=ignore), program, given)


def refuse_matching(given: dict[str, Any]) -> None:
    """Takes the options that only a command has out of `given`."""
    if any([given.pop("match"), given.pop("ignore")]):
        raise UsageError("--match and --ignore are for a command, which follows --.")


def run_program(app: App, wish: "Wish", program: list[str], given: dict[str, Any]) -> int:
    from agentdb.engine.replay import Replay, Replayed
    from agentdb.recording.command import execute
    from agentdb.recording.recorder import Recorder

    db = app.read() if wish.mode == "replay" else app.write(create=wish.mode == "record")
    authority: Any = {n: given[n] for n in (*_BUDGETS, "on_unknown") if given.get(n) is not None}
    recorder = Recorder(app.core(db), wish, authority)
    run_id, code = execute(recorder, program, sys.stderr if app.json else None)
    if wish.mode == "replay":
        calls, differing = recorder.program.calls, recorder.program.differences
        note = f", {differing} of them to a request that differs" * bool(differing)
        err(f"Run {run_id[:8]} replayed: {calls:,} recorded answers{note}. Its own code ran again.")
        verdict = Replayed(run_id, "diverged" if differing else "identical", steps=calls)
        shown: Any = Replay(not differing, [verdict])
    else:
        present(app, shown := db.result(run_id), given, program)
    if app.json:
        print_json(shown)
    return code


COMMANDS = [record]
