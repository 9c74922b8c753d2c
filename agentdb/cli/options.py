"""The flags that several commands share: for runs, and for choosing among documents."""

from typing import Any

import click

from agentdb.base.records import MAX_NESTING, nested_too_deeply
from agentdb.cli.common import COUNT, DOLLARS, PATH, Decorator, options

EXIT_CODES = {"completed": 0, "failed": 1, "paused": 3, "cancelled": 1}

_TOO_DEEP = f"--where is nested deeper than {MAX_NESTING} levels."


def _filter(_: click.Context, __: click.Parameter, conditions: tuple[str, ...]) -> dict[str, Any]:
    import json

    where: dict[str, Any] = {}
    for condition in conditions:
        key, equals, text = condition.partition("=")
        try:
            value = json.loads(condition if condition.startswith("{") else text)
        except ValueError:
            value = text
        except RecursionError:
            raise click.UsageError(_TOO_DEEP) from None
        if nested_too_deeply(value):
            raise click.UsageError(_TOO_DEEP)
        if condition.startswith("{") and isinstance(value, dict):
            where |= value
        elif equals and not condition.startswith("{"):  # year=2024 matches the number or the text
            where.setdefault(key, []).extend(
                [text] if isinstance(value, list | dict) else [text, value]
            )
        else:
            raise click.UsageError(f'--where takes KEY=VALUE or a JSON object, not "{condition}".')
    return where


filter_options = options(
    click.option(
        "--where",
        multiple=True,
        callback=_filter,
        metavar="KEY=VALUE",
        help="Search only documents with this metadata, or give a JSON filter; repeatable.",
    ),
    click.option("--collection", metavar="NAME", help="Search only this collection."),
)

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


def budget_flags(usd: str, tokens: str, turns: str) -> Decorator:
    """With these lines of help."""
    return options(
        click.option("--budget-usd", type=DOLLARS, metavar="USD", help=usd),
        click.option("--budget-tokens", type=COUNT, metavar="N", help=tokens),
        click.option("--budget-turns", type=COUNT, metavar="N", help=turns),
    )


_CEILINGS = (
    "The ceiling in dollars (1).",
    "The ceiling in tokens (1,000,000).",
    "The ceiling in model calls (50).",
)
budget_options = budget_flags(*_CEILINGS)
run_options = options(provider_options, grant_options, budget_options)
run_or_program_options = options(
    provider_options,
    grant_options,
    budget_flags(*(f"{line} A recorded program has no default." for line in _CEILINGS)),
)


def only_set(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}
