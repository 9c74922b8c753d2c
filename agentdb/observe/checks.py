"""Find what is wrong with a project: `check_project` for people, `check_health` for monitors."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal

import msgspec

from agentdb.agents.registry import agent_folders, read_agent
from agentdb.base.records import Usage
from agentdb.base.text import counted
from agentdb.errors import AgentDBError, ConfigError, UsageError
from agentdb.host import Host
from agentdb.host.settings import ProviderEntry
from agentdb.journal.verify import verify
from agentdb.providers.breaker import Breaker
from agentdb.providers.choice import MissingKeyError, choose_entries, choose_routes, routes_of
from agentdb.providers.prices import cost_of
from agentdb.providers.vendors import LOCAL
from agentdb.search.models import Models
from agentdb.search.pin import check_pin
from agentdb.store import Store

LEVELS = ("healthy", "degraded", "unhealthy")
_VITAL = ("config", "journal", "store", "providers")
_LOW_DISK_BYTES = 100_000_000


class Check(msgspec.Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "error"]
    message: str


def check_project(host: Host, database: Path, *, online: bool, prices: bool = True) -> list[Check]:
    checks = [_attempt("config", lambda: _config(host))]
    if checks[0].status == "error":
        return checks
    for position, entry in enumerate(choose_entries(host)):
        checks += _provider(host, entry, position, online, prices)
    models = Models(host)
    try:
        checks += [
            _attempt("embedder", lambda: _embedder(models)),
            _attempt(
                "reranker", lambda: host.config.reranker.model if models.load_scorer() else "off"
            ),
            _attempt(
                "agents",
                lambda: ", ".join(map(_agent, agent_folders(host.root).values())),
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


def _provider(
    host: Host, entry: ProviderEntry, position: int, online: bool, prices: bool
) -> Iterator[Check]:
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
        elif prices and cost_of(route, Usage()) is None:
            fix = (
                "Check the model's name, or set"
                if route.vendor.price_list
                else "To cap dollars, set"
            )
            yield Check(name, "warning", f'{route.model} has no known price. {fix} "price".')
        else:
            yield Check(name, "ok", "no language model" if route.provider == LOCAL else route.model)


def _agent(folder: Path) -> str:
    """Its code is compiled, but not run."""
    if (code := folder / "agent.py").is_file():
        try:
            compile(code.read_bytes(), code, "exec")
        except (SyntaxError, ValueError, OSError) as error:
            raise ConfigError(f"{code} cannot be loaded: {error}.") from error
    return read_agent(folder).name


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
    return f"{database}, {counted(result.entries, 'entry')}, chain valid"


class Health(msgspec.Struct, frozen=True):
    status: str
    checks: list[Check]


def check_health(host: Host, database: Path, *, online: bool) -> Health:
    checks = [
        Check("journal" if check.name == "file" else check.name, check.status, check.message)
        for check in check_project(host, database, online=online, prices=False)
    ]
    by_provider = [check.status for check in checks if check.name.startswith("provider ")]
    if by_provider and "ok" not in by_provider:
        checks.append(Check("providers", "error", "none of them can be used"))
    if not database.exists():
        checks.append(Check("store", "warning", f"{database} does not exist"))
    elif by_provider:
        checks += _stored_state(host, database)
    if any(check.status == "error" and check.name in _VITAL for check in checks):
        return Health("unhealthy", checks)
    return Health("healthy" if all(c.status == "ok" for c in checks) else "degraded", checks)


def _stored_state(host: Host, database: Path) -> Iterator[Check]:
    try:
        with closing(Store(database, readonly=True, notice=host.listener.notice)) as store:
            yield _store(store)
            yield from _circuits(host, store)
    except AgentDBError as error:
        yield Check("store", "error", str(error))


def _store(store: Store) -> Check:
    free = shutil.disk_usage(store.path.parent).free
    if (damage := store.value("PRAGMA quick_check(1)")) != "ok":
        return Check("store", "error", f"SQLite finds it damaged: {damage}")
    if free < _LOW_DISK_BYTES:
        return Check("store", "warning", f"only {free / 1e6:.0f} MB of its disk are free")
    return Check(
        "store", "ok", f"{store.path.stat().st_size / 1e6:,.1f} MB, {free / 1e9:,.0f} GB free"
    )


def _circuits(host: Host, store: Store) -> Iterator[Check]:
    try:
        routes = choose_routes(host, None, None)
    except AgentDBError as error:
        yield Check("providers", "error", str(error))
        return
    breaker = Breaker(host.config.failover, store.cached, store.cache)
    opened = [(route, why) for route in routes if (why := breaker.why_open(route))]
    for route, why in opened:
        message = f"the circuit of {route.provider} is open after {why}"
        yield Check("providers", "error" if len(opened) == len(routes) else "warning", message)
