"""The flags of every command that makes runs."""

from typing import Any

import click

from agentdb.cli.common import COUNT, DOLLARS, PATH, Decorator, options
from agentdb.cli.filter_options import filter_options

EXIT_CODES = {"completed": 0, "failed": 1, "paused": 3}

provider_options = options(
    click.option("--provider", metavar="NAME", help="Use this provider alone."),
    click.option("--model", metavar="NAME", help="The primary provider's model."),
)
grant_options = options(
    click.option(
        "--grant",
        "grants",
        multiple=True,
        metavar="TOOL",
        help="Allow a protected tool, or as in 'shell:git diff' or edit_file:src; repeatable.",
    ),
    click.option(
        "--on-denied",
        type=click.Choice(["ask", "deny", "pause"]),
        help="Without a grant: ask on a terminal and else deny (default), deny, or pause.",
    ),
)


def budget_flags(usd: str, tokens: str, turns: str) -> Decorator:
    """With these lines of help."""
    return options(
        click.option("--budget-usd", type=DOLLARS, metavar="USD", help=usd),
        click.option("--budget-tokens", type=COUNT, metavar="N", help=tokens),
        click.option("--budget-turns", type=COUNT, metavar="N", help=turns),
    )


budget_options = budget_flags(
    "The ceiling in dollars (1).",
    "The ceiling in tokens (1,000,000).",
    "The ceiling in model calls (50).",
)
run_options = options(provider_options, grant_options, budget_options)
source_option = click.option(
    "--source",
    "sources",
    multiple=True,
    type=PATH,
    help="Index this, and search only there; repeatable.",
)
setting_options = options(
    source_option,
    filter_options,
    click.option("--conversation", metavar="ID", help="Continue this conversation."),
    click.option("--no-memory", is_flag=True, help="Recall nothing, and leave no episode."),
)
unknown_option = click.option(
    "--on-unknown",
    type=click.Choice(["ask", "retry", "skip"]),
    help="For a tool call that a crash cut short: ask (default), retry or skip.",
)


def only_set(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}
