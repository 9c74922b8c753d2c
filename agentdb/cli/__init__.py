"""The `agentdb` command: parse, call the API, present."""

import atexit
import gc

import click

from agentdb.cli import (
    audit,
    chat,
    decisions,
    documents,
    evals,
    fleet,
    graph,
    memory,
    operate,
    programs,
    project,
    removal,
    run,
    runs,
)

_AREAS = {
    "Run": (run, chat, programs, runs),
    "Knowledge": (documents, graph),
    "Memory": (memory, decisions),
    "Audit": (audit, removal),
    "Operate": (operate, evals),
    "Scale and connect": (fleet,),
    "Set up": (project,),
}


class _ByArea(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] == ["help"]:
            args = [*args[1:], "--help"]
        if args and (flag := args[0].partition("=")[0]) in (
            "--db",
            "--config",
            "--json",
            "--debug",
        ):
            ctx.fail(f"Put {flag} after the command's name.")
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for area, modules in _AREAS.items():
            commands = [command for module in modules for command in module.COMMANDS]
            with formatter.section(area):
                formatter.write_dl([(str(c.name), c.get_short_help_str(70)) for c in commands])


@click.group(
    cls=_ByArea, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="agentdb-runtime", prog_name="agentdb")
def cli() -> None:
    """Run LLM agents whose whole state is one SQLite file.

    \b
      agentdb run "What is the default timeout?" --source docs
      agentdb replay --all --db copy.db
      agentdb sql "SELECT agent, sum(cost_usd) FROM runs GROUP BY agent"
    """


for _modules in _AREAS.values():
    for _module in _modules:
        for _command in _module.COMMANDS:
            cli.add_command(_command)


def main() -> None:
    # A command is mostly imports, which leave no garbage, and at its end nothing needs freeing.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    cli(prog_name="agentdb")
