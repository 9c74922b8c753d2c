"""remember, recall, memory and prefs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.base.text import counted
from agentdb.cli.common import (
    PATH,
    App,
    agent_option,
    as_of_option,
    command,
    min_score_option,
    text_or_stdin,
    top_k_option,
)
from agentdb.cli.options import EXIT_CODES, budget_options, only_set, provider_options
from agentdb.cli.output import dollars, err, out, print_table
from agentdb.errors import NotFoundError

if TYPE_CHECKING:
    from agentdb.database import AgentDB
    from agentdb.memory.facade import Tier

_LEAST_SHOWN = 0.005  # it would read 0.00
_TIERS = "short-term, long-term, episodic, project, residual, preference or pattern"
_tier = click.option("--tier", metavar="TIER", help=f"{_TIERS}.")
_namespace = click.option(
    "--namespace", default="default", metavar="NAME", help="The namespace (default)."
)
_any_namespace = click.option("--namespace", metavar="NAME", help="Only this namespace.")


@command()
@click.argument("text")
@click.option("--key", help="A new text for this key replaces the old one.")
@_tier
@click.option("--ttl", metavar="SPAN", help="Expire after this long, such as 30m.")
@click.option("--source", default="user", help="Where the fact comes from.")
@_namespace
def remember(app: App, text: str, **options: Any) -> None:
    """Store a fact that later runs will recall.

    \b
      agentdb remember "Deploys freeze on Fridays" --key deploy-freeze
    """
    item = app.write().remember(text_or_stdin(text, app.host.config.limits.text_bytes), **options)
    app.show(item, lambda: out(f"Remembered as {item.id[:8]} ({item.tier})."))


@command()
@click.argument("query")
@top_k_option(10)
@min_score_option
@as_of_option
@click.option(
    "--tier",
    "tiers",
    multiple=True,
    metavar="TIER",
    help="Only this tier, or `message`; repeatable.",
)
@_any_namespace
@agent_option
@click.option("--conversation", metavar="ID", help="Only this conversation's messages.")
def recall(app: App, query: str, **options: Any) -> None:
    """Search facts, episodes and messages.

    \b
      agentdb recall "when do deploys freeze?" --as-of 7d
    """
    hits = app.read().recall(query, **options)
    rows = [
        (
            f"{h.score:.2f}",
            h.id[:8],
            h.tier,
            h.day,
            f"{h.speaker}: " * bool(h.speaker) + h.content,
        )
        for h in hits
        if h.score >= _LEAST_SHOWN
    ]
    columns = ("score", "id", "tier", "date", "text")
    app.show(
        hits, lambda: print_table(columns, rows, widest=160) if rows else err("Nothing found.")
    )


@click.group()
def memory() -> None:
    """List, read, delete, import and distil memories.

    \b
      agentdb memory list --tier long-term
      agentdb memory import history.jsonl --conversation support-17
    """


@command("list", memory)
@_tier
@_any_namespace
@as_of_option
def list_items(app: App, tier: str | None, **options: Any) -> None:
    """List the current memories.

    \b
      agentdb memory list --tier long-term
    """
    items = [item for chosen in _tiers(app.read(), tier) for item in chosen.items(**options)]
    rows = ((i.id[:8], i.tier, i.namespace, i.key, i.content) for i in items)
    app.show(
        items, lambda: print_table(("id", "tier", "namespace", "key", "text"), rows, widest=80)
    )


@command(group=memory)
@click.argument("key")
@_tier
@_namespace
@as_of_option
def get(app: App, key: str, tier: str | None, namespace: str, as_of: str | None) -> None:
    """Print the value of a key or an id.

    \b
      agentdb memory get deploy-freeze --as-of 7d
    """
    items = (chosen.item(key, namespace, as_of) for chosen in _tiers(app.read(), tier))
    if (item := next(filter(None, items), None)) is None:
        raise _not_found(key, namespace)
    app.show(item, lambda: out(item.content))


@command(group=memory)
@click.argument("key")
@_tier
@_namespace
def delete(app: App, key: str, tier: str | None, namespace: str) -> None:
    """Hide the value of a key or an id.

    \b
      agentdb memory delete deploy-freeze
    """
    _delete(app, _tiers(app.write(create=False), tier), key, namespace)


@command(group=memory)
@_tier
@_any_namespace
def prune(app: App, tier: str | None, namespace: str | None) -> None:
    """Remove the text of deleted, expired and faded memories.

    \b
      agentdb memory prune --tier short-term
    """
    count = sum(
        chosen.prune(namespace=namespace) for chosen in _tiers(app.write(create=False), tier)
    )
    app.show({"pruned": count}, lambda: out(f"Pruned {counted(count, 'memory')}."))


@command(group=memory)
@_any_namespace
def stats(app: App, namespace: str | None) -> None:
    """Count each tier's memories.

    \b
      agentdb memory stats
    """
    counts = {tier.name: tier.stats(namespace=namespace) for tier in app.read().memory.tiers}
    rows = ((name, s.entries, s.hidden, s.superseded) for name, s in counts.items())
    app.show(counts, lambda: print_table(("tier", "entries", "hidden", "superseded"), rows))


@command("import", memory)
@click.argument("file", type=PATH)
@click.option("--conversation", metavar="ID", help="For messages that name none (the file's name).")
def import_messages(app: App, file: Path, conversation: str | None) -> None:
    """Add the new messages of a chat history, whose format is found by itself.

    It takes JSON, JSON lines, ChatGPT's and Claude's exports, and Claude Code's and Codex's logs.
    Messages that it shows to have been edited away or taken back are no longer current.

    \b
      agentdb memory import history.jsonl --conversation support-17
    """
    counts = app.write().import_messages(file, conversation)
    app.show(counts, lambda: print_table(("conversation", "messages added"), counts.items()))


@command(group=memory)
@click.argument("conversation")
@provider_options
@budget_options
def distill(app: App, conversation: str, **given: Any) -> int:
    """Draw lasting facts from a conversation's new messages, with a language model.

    \b
      agentdb memory distill support-17 --user 1042
    """
    done = app.write(create=False).distill(conversation, **only_set(given))
    said = (
        f"Messages read: {done.messages:,}. Facts added: {done.added:,}, "
        f"replaced: {done.replaced:,}, skipped: {done.skipped:,}."
    )
    app.show(done, lambda: out(said))
    if done.run_id:
        err(f"Run {done.run_id[:8]} {done.status}: {dollars(done.cost_usd)}")
    if done.error:
        err(f"{done.error} Run this again to go on.")
    return EXIT_CODES[done.status]


@command(group=memory)
@click.argument("conversation")
def messages(app: App, conversation: str) -> None:
    """Print a conversation.

    \b
      agentdb memory messages support-17
    """
    if not (found := app.read().memory.messages(conversation)):
        raise NotFoundError(f'There is no conversation "{conversation}".')
    app.show(
        found,
        lambda: out("\n\n".join(f"{m.at[:19]} {m.speaker or m.role}: {m.content}" for m in found)),
    )


@click.group()
def prefs() -> None:
    """Set how answers should be: style, depth, domain or any key.

    \b
      agentdb prefs set style concise
    """


@command("set", prefs)
@click.argument("key")
@click.argument("value")
def set_preference(app: App, key: str, value: str) -> None:
    """Set a preference.

    \b
      agentdb prefs set style concise
    """
    item = app.write().memory.preference.set(key, value, source="user")
    app.show(item, lambda: out(f"{item.key}: {item.content}"))


@command("list", prefs)
def list_preferences(app: App) -> None:
    """List explicit and inferred preferences.

    \b
      agentdb prefs list
    """
    found = app.read().memory.preferences()
    app.show(
        found,
        lambda: print_table(
            ("key", "value", "origin"), ((p.key, p.value, p.origin) for p in found)
        ),
    )


@command("delete", prefs)
@click.argument("key")
def delete_preference(app: App, key: str) -> None:
    """Remove an explicit preference.

    \b
      agentdb prefs delete style
    """
    _delete(app, [app.write(create=False).memory.preference], key, "default")


def _not_found(key: str, namespace: str) -> NotFoundError:
    return NotFoundError(f'Nothing is remembered under "{key}" in the namespace "{namespace}".')


def _tiers(db: "AgentDB", name: str | None) -> list["Tier"]:
    return [db.memory.tier(name)] if name else db.memory.tiers


def _delete(app: App, tiers: list["Tier"], key: str, namespace: str) -> None:
    if not any(tier.delete(key, namespace=namespace) for tier in tiers):
        raise _not_found(key, namespace)
    err("Its text is still in the file. `agentdb forget` is what erases it.")
    app.show({"deleted": key}, lambda: out("Hidden."))


COMMANDS = [remember, recall, memory, prefs]
