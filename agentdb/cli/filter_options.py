"""The flags that choose among documents."""

from typing import Any

import click

from agentdb.base.records import MAX_NESTING, nested_too_deeply
from agentdb.cli.common import options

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
