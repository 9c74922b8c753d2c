"""init, check, agents and completion."""

import click

from agentdb.cli.common import App, command
from agentdb.cli.output import out, print_table


@command(takes_user=False)
@click.option("--provider", metavar="NAME", help="Start the config with this provider.")
def init(app: App, provider: str | None) -> None:
    """Write a starting config, and keep .env and the database out of git.

    \b
      agentdb init --provider anthropic
    """
    from agentdb import operations

    written = operations.init(app.path, config=app.config_path, provider=provider)
    lines = [f"Wrote {path}" for path in written] or ["Already set up; nothing was changed."]
    app.show(
        {"written": written},
        lambda: out("\n".join([*lines, "Put keys in .env, then run `agentdb check`."])),
    )


@command(takes_user=False)
@click.option(
    "--online", is_flag=True, help="Also ask each provider whether the key and the model work."
)
def check(app: App, online: bool) -> int:
    """Check config, keys, models and the file, and say how to fix faults.

    \b
      agentdb check --online
    """
    from agentdb import operations

    checks = operations.check(
        app.path, config=app.config_path, listener=app.terminal, online=online
    )
    ok = all(check.status != "error" for check in checks)
    lines = (f"{check.status:<8}{check.name}: {check.message}" for check in checks)
    app.show({"ok": ok, "checks": checks}, lambda: out("\n".join(lines)))
    return 0 if ok else 2


@command(takes_user=False)
@click.option("--detect", "task", metavar="TASK", help="Show how each agent scores for this task.")
@click.option("--stage", metavar="NAME", help="With --detect: the stage of work.")
def agents(app: App, task: str | None, stage: str | None) -> None:
    """List the agents, or show which one a task would get.

    \b
      agentdb agents --detect "review this PR and check for security issues"
    """
    from agentdb import operations

    if task is None and stage is None:
        found = operations.agents(listener=app.terminal)
        listed = [
            {
                "name": a.name,
                "description": a.description,
                "tools": a.tools if a.lists_tools else None,
                "path": a.folder,
            }
            for a in found
        ]
        app.show(
            listed,
            lambda: print_table(
                ("agent", "description"), ((a.name, a.description) for a in found), 100
            ),
        )
    else:
        matches = operations.detect(task or "", stage, listener=app.terminal)
        rows = ((match.agent, match.score, ", ".join(match.reasons)) for match in matches)
        app.show(matches, lambda: print_table(("agent", "score", "because of"), rows))


@command(takes_user=False)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(app: App, shell: str) -> None:
    """Print the script that completes commands and flags in a shell.

    \b
      eval "$(agentdb completion bash)"
    """
    from click.shell_completion import get_completion_class

    root, completer = click.get_current_context().find_root().command, get_completion_class(shell)
    assert completer
    script = completer(root, {}, "agentdb", "_AGENTDB_COMPLETE").source()
    app.show({"script": script}, lambda: out(script))


COMMANDS = [init, check, agents, completion]
