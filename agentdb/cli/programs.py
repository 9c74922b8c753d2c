"""record, and what replay, resume and fork do when they are given a command."""

import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import App, command, options
from agentdb.cli.output import err, print_json
from agentdb.cli.run_options import budget_options, only_set
from agentdb.cli.run_report import present
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.recording.program import Mode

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
    if not program:
        raise UsageError("Give the command after --, as in: agentdb record -- python my_agent.py")
    return run_program(app, "record", program, given, name=name, task=shlex.join(program))


def continue_program(
    app: App, mode: "Mode", run_id: str, program: list[str], given: dict[str, Any]
) -> int:
    """Replay, resume or fork a recording. `given` are the command's other options."""
    return run_program(app, mode, program, given, run=run_id, at=given.pop("at", 0))


def refuse_matching(given: dict[str, Any]) -> None:
    """Takes the options that only a command has out of `given`."""
    if any([given.pop("match"), given.pop("ignore")]):
        raise UsageError("--match and --ignore are for a command, which follows --.")


def run_program(
    app: App, mode: "Mode", program: list[str], given: dict[str, Any], **which: Any
) -> int:
    from agentdb.engine.replay import Replay, Replayed
    from agentdb.recording.command import execute
    from agentdb.recording.recorder import Recorder, RecordOptions

    known = RecordOptions.__annotations__
    for name in (name for name, value in given.items() if value and name not in known):
        flag = {"grants": "grant", "folder": "out"}.get(name, name).replace("_", "-")
        raise UsageError(f"--{flag} is for agentdb's own runs, and not for a command.")
    db = app.read() if mode == "replay" else app.write(create=mode == "record")
    options: Any = {name: value for name, value in only_set(given).items() if name in known}
    recorder = Recorder(app.core(db), mode, options, **which)
    run_id, code = execute(recorder, program, sys.stderr if app.json else None)
    if mode == "replay":
        calls, differing = recorder.program.calls, recorder.program.differences
        note = f", {differing} of them to a request that differs" if differing else ""
        err(f"Run {run_id[:8]} replayed: {calls:,} recorded answers{note}. Its own code ran again.")
        verdict = Replayed(run_id, "diverged" if differing else "identical", steps=calls)
        shown: Any = Replay(not differing, [verdict])
    else:
        present(app, shown := db.result(run_id), given, program)
    if app.json:
        print_json(shown)
    return code


COMMANDS = [record]
