"""What users can rely on. As a script, it rewrites the command reference and adds to the pin."""

import inspect
from contextlib import closing
from pathlib import Path

import apsw
import click
from msgspec import inspect as shapes

import agentdb
from agentdb import errors, testing
from agentdb.api.running import Authority
from agentdb.cli import cli
from agentdb.engine.context import RunMemory
from agentdb.fleet.postgres import VIEWS
from agentdb.host.settings import Config
from agentdb.memory import decisions, facade, graph, tiers
from agentdb.models.scorer import Scorer
from agentdb.store.schema import ddl
from support import CHECKOUT

PIN = CHECKOUT / "fixtures" / "public-surface.txt"
REFERENCE = CHECKOUT / "docs" / "commands.md"
TABLES = (*VIEWS, "memories", "entries", "payloads")
CLASSES = (
    *(agentdb.AgentDB, agentdb.Context, agentdb.Grants, agentdb.Listener, RunMemory, Scorer),
    *(facade.Memory, tiers.Tier, tiers.Residual, graph.Graph, decisions.Decisions),
)
RESULTS = {
    "runs.result": "RunResult",
    "runs.payloads": "Citation Plan",
    "engine.replay": "Replay Replayed",
    "runs.trace": "Trace Event Difference",
    "journal.verify": "Verification",
    "documents.hit": "Hit",
    "documents.indexer": "IndexStats",
    "memory.recall": "Recollection",
    "memory.tiers": "Item TierStats",
    "memory.conversations": "StoredMessage",
    "memory.decisions": "Decision Link",
    "memory.graph_types": "Node Edge Subgraph",
    "memory.why": "Reason",
    "removal.erasure": "Erasure",
    "removal.retraction": "Retraction",
    "removal.retention": "Pruning",
    "observe.status": "AgentStatus Figures",
    "observe.symptoms": "Symptom",
    "observe.learner": "Feedback Learning",
    "evals.baseline": "Evaluation",
    "evals.grading": "Grade",
    "evals.drift": "DriftReport Drift",
    "fleet.tasks": "Outcome",
    "fleet.mirror": "Mirrored",
}
_SHARED_FLAGS = ("db", "config", "as_json", "debug")
_INTRODUCTION = """# Commands

`make reference` writes this page from the commands' own help.

Every command takes `--db PATH`, `--config PATH`, `--json` and `--debug`, after its name. Results go
to standard output, and everything else to standard error. With `--json`, standard output is one
JSON value. An id may be cut to a unique prefix, and `last` names the latest run. A time is ISO
8601, in UTC unless it says otherwise, or a span such as `24h`. A command that only reads changes
nothing.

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
            p for p in command.params if isinstance(p, click.Option) and p.name not in _SHARED_FLAGS
        ]
        rows = [
            "| `{}` | {} |".format(
                *(cell.replace("|", "\\|") for cell in p.get_help_record(context))
            )
            for p in own
        ]
        parts += ["\n".join(["| Flag | |", "|---|---|", *rows, ""])] if rows else []
    return "\n".join(parts)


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
    for module in (agentdb, testing):
        yield from ((module.__name__, name, getattr(module, name)) for name in module.__all__)
    for owner in (errors, *CLASSES):
        public = (name for name in dir(owner) if not name.startswith("_") and not name.isupper())
        yield from ((owner.__name__, name, getattr(owner, name)) for name in public)


def surface():
    lines = {f"config {key}" for key in config_keys()}
    lines |= {f"python Authority {name}" for name in Authority.__annotations__}
    for owner, name, value in members():
        lines.add(f"python {owner}.{name}")
        parameters = (
            inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
        )
        for position, p in enumerate(parameters):
            place = f" at {position}" if p.kind is p.POSITIONAL_OR_KEYWORD else ""
            if p.name != "self" and p.kind is not p.VAR_KEYWORD:
                lines.add(f"python {owner}.{name} {p.name}{place}")
    for module, names in RESULTS.items():
        for name in names.split():
            struct = getattr(__import__(f"agentdb.{module}", fromlist=[name]), name)
            lines |= {f"field {name}.{field}" for field in struct.__struct_fields__}
    for name, command in commands():
        own = (p for p in command.params if p.name not in _SHARED_FLAGS)
        flags = [flag for p in own for flag in (*p.opts, *p.secondary_opts) if flag.startswith("-")]
        lines |= {name, *(f"{name} {flag}" for flag in flags)}
    with closing(apsw.Connection(":memory:")) as connection:
        connection.execute(ddl())
        for table in TABLES:
            columns = connection.execute("SELECT name FROM pragma_table_info(?)", (table,))
            lines |= {f"sql {table}.{column}" for (column,) in columns}
    return lines


def pinned():
    return set(PIN.read_text().splitlines()) if PIN.exists() else set()


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    Path(PIN).write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
