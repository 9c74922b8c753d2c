"""Set a project up, and find out what is wrong with one."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from agentdb.config import Ceilings, ProviderEntry
from agentdb.errors import AgentDBError, ConfigError, UsageError
from agentdb.files import decode_text
from agentdb.host import Host
from agentdb.journal.verify import verify
from agentdb.providers.choice import MissingKeyError, choose_entries, routes_of
from agentdb.providers.pricing import cost_of
from agentdb.providers.vendors import LOCAL, VENDORS
from agentdb.records import Usage
from agentdb.retrieval.embedder_pin import check_pin
from agentdb.retrieval.models import Models
from agentdb.runtime.agents.registry import agent_folders, read_agent
from agentdb.store import Store

_IGNORED = (".env", ".agentdb/*.db", ".agentdb/*.db-*")
_COMMENT = (
    'With no "providers", the first vendor whose key is in the environment or .env is used, and '
    'else "local". An entry looks like {"name": "anthropic", "model": "claude-sonnet-5"}.'
)


class Check(msgspec.Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "error"]
    message: str


def initialise(host: Host, config: Path | None, database: Path, provider: str | None) -> list[Path]:
    """Returns the files that it wrote. It overwrites nothing."""
    if provider and provider not in VENDORS:
        raise UsageError(f'Unknown provider "{provider}". Use {", ".join(VENDORS)}.')
    entry = {"name": provider, "model": VENDORS[provider].default_model} if provider else None
    if entry and provider == "custom-local":
        entry["baseUrl"] = "http://127.0.0.1:8080/v1"
    settings = {
        "_comment": _COMMENT,
        "providers": [entry] if entry else [],
        "budget": msgspec.to_builtins(Ceilings()),
    }
    config = config or host.config_path or host.root / ".agentdb" / "config.json"
    ignore, wanted = host.root / ".gitignore", list(_IGNORED)
    if database.absolute().is_relative_to(host.root) and not database.match(_IGNORED[1]):
        name = database.absolute().relative_to(host.root).as_posix()
        wanted += [f"/{name}", f"/{name}-*"]
    written = []
    try:
        (host.root / ".agentdb").mkdir(exist_ok=True)
        if not config.exists():
            config.parent.mkdir(parents=True, exist_ok=True)
            config.write_text(json.dumps(settings, indent=2) + "\n")
            written.append(config)
        present = (decode_text(ignore.read_bytes()) or "") if ignore.exists() else ""
        if missing := [line for line in wanted if line not in present.split("\n")]:
            with ignore.open("a") as file:
                file.write("\n" * (present[-1:] not in ("", "\n")) + "\n".join(missing) + "\n")
            written.append(ignore)
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from error
    return written


def check_project(host: Host, database: Path, *, online: bool) -> list[Check]:
    checks = [_attempt("config", lambda: _config(host))]
    if checks[0].status == "error":
        return checks
    for position, entry in enumerate(choose_entries(host)):
        checks += _provider(host, entry, position, online)
    models = Models(host)
    try:
        checks += [
            _attempt("embedder", lambda: _embedder(models)),
            _attempt(
                "reranker", lambda: host.config.reranker.model if models.load_scorer() else "off"
            ),
            _attempt(
                "agents",
                lambda: ", ".join(read_agent(f).name for f in agent_folders(host.root).values()),
            ),
            _attempt("file", lambda: _file(host, database, models)),
        ]
    finally:
        models.close()
    return checks


def _attempt(name: str, describe: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", describe())
    except AgentDBError as error:
        fix = f". Name a folder that holds the model in {name}.model, or get online."
        return Check(name, "error", str(error) + ("" if str(error).endswith(".") else fix))


def _config(host: Host) -> str:
    _ = host.config, host.env
    return str(host.config_path or "none; using the defaults")


def _provider(host: Host, entry: ProviderEntry, position: int, online: bool) -> Iterator[Check]:
    name = f"provider {entry.name}"
    try:
        routes = routes_of(host, entry)
    except ConfigError as error:
        skipped = position and isinstance(error, MissingKeyError)
        yield Check(name, "warning" if skipped else "error", str(error))
        return
    for route in routes:
        problem = None
        if online and route.provider != LOCAL:
            from agentdb.providers.probe import probe

            problem = probe(route)
        if problem:
            yield Check(name, "error", host.redactor.text(f"{route.model}: {problem}"))
        elif cost_of(route, Usage()) is None:
            fix = (
                "Check the model's name, or set"
                if route.vendor.price_list
                else "To cap dollars, set"
            )
            yield Check(name, "warning", f'{route.model} has no known price. {fix} "price".')
        else:
            yield Check(name, "ok", "no language model" if route.provider == LOCAL else route.model)


def _embedder(models: Models) -> str:
    if (embedder := models.load_embedder()) is None:
        return "off"
    try:
        return f"{embedder.name}, {len(embedder.embed_query('a test'))} dimensions"
    finally:
        embedder.close()


def _file(host: Host, database: Path, models: Models) -> str:
    if not database.exists():
        return f"{database} does not exist yet; the first run makes it"
    store = Store(database, readonly=True, notice=host.listener.notice)
    try:
        if not (result := verify(store)).valid:
            raise UsageError(
                f"{database} does not verify: {result.reason}. Restore it from a copy."
            )
        if embedder := models.embedder:
            check_pin(store, embedder)
    finally:
        store.close()
    return f"{database}, {result.entries:,} entries, chain valid"
