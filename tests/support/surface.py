"""What users can rely on. As a script, it rewrites the reference pages and the snapshot."""

import inspect
import re
from contextlib import closing
from pathlib import Path

import apsw
import click
from msgspec import inspect as shapes

import agentdb
from agentdb import errors, langgraph, operations, testing
from agentdb.cli import cli
from agentdb.engine.handler import RunMemory
from agentdb.host.settings import Config
from agentdb.integrations.mirrored import Mirrored
from agentdb.integrations.postgres import VIEWS
from agentdb.memory import decisions, facade, graph
from agentdb.search.models import Scorer
from agentdb.store.schema import ddl
from support import CHECKOUT, references

PIN = CHECKOUT / "fixtures" / "public-surface.txt"
TABLES = (*VIEWS, "memories", "pending_calls", "entries", "payloads")
CLASSES = (
    *(agentdb.AgentDB, agentdb.Context, agentdb.Grants, agentdb.Listener, RunMemory, Scorer),
    *(facade.Memory, facade.Tier, facade.Residual, graph.Graph, decisions.Decisions),
)
RESULTS = (
    *(getattr(agentdb, name) for name in agentdb.__all__),
    Mirrored,
)
CONSTRUCTED = (
    *(agentdb.AgentDB, agentdb.Grants, agentdb.Source, agentdb.Passage, agentdb.Reply),
    *(agentdb.Request, langgraph.Saver, langgraph.Store),
)
_SHARED_FLAGS = ("db", "config", "as_json", "debug")
_INTRODUCTION = """# Commands

`make reference` writes this page from the commands' own help.

Every command takes `--db PATH`, `--config PATH`, `--json` and `--debug`, after its name. Those that
read or write runs, memories or documents take [`--user NAME`](../users.md). Results go
to standard output, and everything else to standard error. With `--json`, standard output is one
JSON value. An id may be cut to a unique prefix, of 8 digits or more for `forget` and `invalidate`,
and `last` names the latest run. A time is ISO 8601, in UTC unless it says otherwise, or a span such
as `24h`. A command that only reads changes nothing.

| Exit code | Means |
|---|---|
| 0 | Success |
| 1 | A failed run, a broken chain, a diverged replay or a regression |
| 2 | Bad usage, config or input |
| 3 | Paused, and can be resumed |
| 130 | Interrupted |
"""


def commands(group=cli, path="agentdb"):
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def reference():
    parts = [_INTRODUCTION]
    for name, command in commands():
        context = click.Context(command)
        text, example = inspect.cleandoc(command.help).split("\b\n")
        usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
        parts += [
            f"## {usage}\n\n{text.strip()}\n\n```text\n{inspect.cleandoc(chr(10) + example)}\n```\n"
        ]
        own = [
            p
            for p in command.params
            if isinstance(p, click.Option) and p.name not in (*_SHARED_FLAGS, "as_user")
        ]
        rows = [
            "| `{}` | {} |".format(
                *(cell.replace("|", "\\|") for cell in p.get_help_record(context))
            )
            for p in own
        ]
        parts += ["\n".join(["| Flag | |", "|---|---|", *rows, ""])] if rows else []
    return "\n".join(parts)


def generated_pages():
    pages = {
        "commands": reference(),
        "signatures": references.signatures(CLASSES),
        "payloads": references.payloads(),
    }
    return {CHECKOUT / "docs" / "reference" / f"{name}.md": text for name, text in pages.items()}


def config_keys(shape=None, path=""):
    shape = shape or shapes.type_info(Config)
    for option in getattr(shape, "types", [shape]):
        if inner := getattr(option, "item_type", None) or getattr(option, "value_type", None):
            yield from config_keys(inner, path)
        for field in getattr(option, "fields", ()):
            yield path + field.encode_name
            yield from config_keys(field.type, f"{path}{field.encode_name}.")


def members():
    """Each public Python name, with its owner's."""
    for module in (agentdb, operations, testing, langgraph):
        yield from ((module.__name__, name, getattr(module, name)) for name in module.__all__)
    for owner in (errors, *CLASSES):
        public = (name for name in dir(owner) if name[0].isalpha() and not name.isupper())
        yield from ((owner.__name__, name, getattr(owner, name)) for name in public)


def parameters(name, value):
    """A line for each parameter's place, and one for its default."""
    if not inspect.isfunction(value) and value not in CONSTRUCTED:
        return
    for position, p in enumerate(references.signature_of(value).parameters.values()):
        if p.name == "self" or p.kind is p.VAR_KEYWORD:
            continue
        place = f" at {position}" if p.kind is p.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name} {p.name}{place}"
        if p.default is not p.empty and not re.search(r" at 0x|^\.\.\.$", repr(p.default)):
            yield f"default {name} {p.name} = {p.default!r}"


def surface():
    lines = {f"config {key}" for key in config_keys()}
    for owner, name, value in members():
        lines |= {f"python {owner}.{name}", *parameters(f"{owner}.{name}", value)}
    for struct in RESULTS:
        fields = getattr(struct, "__struct_fields__", ())
        fields = struct.__match_args__ if struct is agentdb.Recording else fields
        lines |= {f"field {struct.__name__}.{field}" for field in fields}
    for name, command in commands():
        own = (p for p in command.params if p.name not in _SHARED_FLAGS)
        flags = [flag for p in own for flag in (*p.opts, *p.secondary_opts) if flag.startswith("-")]
        lines |= {name, *(f"{name} {flag}" for flag in flags)}
        valued = (p for p in command.params if type(p.default) in (int, float, str))
        lines |= {f"default {name} {p.opts[-1]} = {p.default!r}" for p in valued}
    with closing(apsw.Connection(":memory:")) as connection:
        connection.execute(ddl())
        for table in TABLES:
            columns = connection.execute("SELECT name FROM pragma_table_info(?)", (table,))
            lines |= {f"sql {table}.{column}" for (column,) in columns}
    return lines


def pinned():
    return set(PIN.read_text().splitlines()) if PIN.exists() else set()


if __name__ == "__main__":
    for page, text in generated_pages().items():
        page.write_text(text)
    Path(PIN).write_text("".join(f"{line}\n" for line in sorted(surface())))
