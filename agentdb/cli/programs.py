"""record and tap, and replay, resume and fork of another program."""

import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import PATH, App, command, options
from agentdb.cli.options import budget_flags
from agentdb.cli.output import err, print_json
from agentdb.cli.reporting import options_of, present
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
repeat_option = click.option(
    "--repeat",
    multiple=True,
    metavar="TOOL",
    help="With a command: this tool of the program's own may run again, or `all`. Repeatable.",
)
leeway_options = options(
    click.option(
        "--allow-write",
        type=PATH,
        multiple=True,
        metavar="PATH",
        help="With a command: it may also write there; repeatable.",
    ),
    click.option(
        "--allow-port",
        type=click.IntRange(1, 65535),
        multiple=True,
        metavar="PORT",
        help="With a command: it may also reach this port; repeatable.",
    ),
    click.option("--unconfined", is_flag=True, help="With a command: lift those limits."),
)


class TakesACommand(click.Command):
    """The words after `--` reach the function as `program`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        own, program = args[:at], args[at + 1 :]
        if len(program) == 1 and self._has_a_run and not self._names_a_run(ctx, own):
            own, program = args, []  # `--` may also just end the flags
        rest = super().parse_args(ctx, own)
        ctx.params["program"] = program
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        words = "[-- COMMAND...]" if self._has_a_run else "-- COMMAND..."
        return [*super().collect_usage_pieces(ctx), words]

    @property
    def _has_a_run(self) -> bool:
        return any(parameter.name == "run_id" for parameter in self.params)

    def _names_a_run(self, ctx: click.Context, args: list[str]) -> bool:
        return isinstance(self.make_parser(ctx).parse_args(list(args))[0].get("run_id"), str)


@command(cls=TakesACommand)
@click.option("--name", default="program", metavar="AGENT", help="The run's agent (program).")
@budget_flags("The ceiling in dollars.", "The ceiling in tokens.", "The ceiling in model calls.")
def record(app: App, program: list[str], name: str, **given: Any) -> int:
    """Run any program, and record its model calls as one run.

    Its SDKs reach their vendor through a relay, by OPENAI_BASE_URL and the like. The output and
    the exit code are the command's. It has no budget unless you set one.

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
    for name in ("match", "ignore", "repeat", "allow_write", "allow_port", "unconfined"):
        if given.pop(name, None):
            raise UsageError(f"--{name.replace('_', '-')} is for a command, which follows --.")


def run_program(
    app: App, mode: "Mode", program: list[str], given: dict[str, Any], **which: Any
) -> int:
    from agentdb.engine.replay import Replay, Replayed
    from agentdb.recording.command import Leeway, execute
    from agentdb.recording.recorder import Recorder, RecordOptions

    leeway = Leeway(**{name: given.pop(name) for name in Leeway._fields if name in given})
    options: Any = options_of(
        given, RecordOptions, "is for agentdb's own runs, and not for a command"
    )
    db = app.read() if mode == "replay" else app.write(create=mode == "record")
    recorder = Recorder(app.core(db), mode, options, **which)
    run_id, code = execute(recorder, program, leeway, sys.stderr if app.json else None)
    if recorder.mode == "replay":
        calls, differing = recorder.program.calls, recorder.program.differences
        note = f", {differing} of them to a request that differs" if differing else ""
        err(f"Run {run_id[:8]} replayed: {calls:,} recorded answers{note}. Its own code ran again.")
        verdict = Replayed(run_id, "diverged" if differing else "identical", steps=calls)
        shown: Any = Replay(not differing, [verdict])
    else:
        present(app, db, shown := db.result(run_id), given, program)
    if app.json:
        print_json(shown)
    return code


@command(cls=TakesACommand, takes_user=False)
def tap(app: App, program: list[str]) -> int:
    """Stand in for an MCP server's command, so that its tools never run twice.

    Under `agentdb record`, each tool call is a step. Elsewhere it is only passed on.

    \b
      agentdb tap -- python shop_server.py
    """
    from agentdb.recording import tap

    if not program:
        raise UsageError("Give the server's command after --, as in: agentdb tap -- ./server")
    return tap.tap(program)


COMMANDS = [record, tap]
