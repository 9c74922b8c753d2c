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
    files,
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
    "More on runs": (run, chat, runs, programs, files),
    "Knowledge": (documents, graph),
    "Memory": (memory, decisions),
    "Audit": (audit, removal),
    "Operate": (operate, evals),
    "Scale and connect": (fleet,),
    "Set up": (project,),
}

_FIRST = ("run", "record", "trace", "replay", "resume", "ui")  # all that most people need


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
        sections = {"Start with": [self.commands[name] for name in _FIRST]}
        for area, modules in _AREAS.items():
            sections[area] = [c for m in modules for c in m.COMMANDS if c.name not in _FIRST]
        for area, commands in sections.items():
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
    gc.set_threshold(150_000)
    atexit.register(gc.freeze)
    cli(prog_name="agentdb")
