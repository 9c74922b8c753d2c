"""Whether a project can do its work right now. For monitors, where `check` is for people."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from agentdb.errors import AgentDBError
from agentdb.host import Host
from agentdb.observe.checks import Check, check_project
from agentdb.providers.breaker import Breaker
from agentdb.providers.choice import choose_routes
from agentdb.store import Store

LEVELS = ("healthy", "degraded", "unhealthy")
_VITAL = ("config", "journal", "store", "providers")
_LOW_DISK_BYTES = 100_000_000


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
    level = max((c.status != "ok") + (c.status == "error" and c.name in _VITAL) for c in checks)
    return Health(LEVELS[level], checks)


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
