"""Remember which providers are failing, so that later calls and processes skip them."""

import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import msgspec

from agentdb.host.settings import Failover
from agentdb.providers.vendors import Route
from agentdb.wire.faults import Fault, FaultKind

# Seconds that a circuit stays open, unless `cooldownMs` is set. Other faults never open one.
_COOLDOWNS: dict[FaultKind, float] = {
    "outage": 60,
    "unreachable": 60,
    "rate_limit": 60,
    "no_such_model": 300,
    "forbidden": 900,
    "quota": 900,
    "auth": 3600,
    "no_credit": 3600,
}
_COUNTED = ("outage", "unreachable", "rate_limit")  # the rest open the circuit at once
WHOLE_PROVIDER = ("unreachable", "auth", "no_credit", "quota")  # the rest concern one model


class Circuit(msgspec.Struct):
    failures: int = 0
    kind: str = ""
    open_until: float = 0
    probe_from: float = 0  # from when one call may go through early


class Breaker:
    def __init__(
        self,
        settings: Failover,
        load: Callable[[str], str | None],
        save: Callable[[str, str | None], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._settings = settings
        self._load = load
        self._save = save
        self._has_seen_failures = False
        self._clock = clock

    def why_open(self, route: Route) -> str | None:
        for circuit in self._circuits(route).values():
            if (left := circuit.open_until - self._clock()) > 0:
                return f"{circuit.kind}; not tried again for {max(left, 1):.0f} s"
        return None

    def admit(self, route: Route, *, last_resort: bool) -> bool:
        """Whether to call it. An open circuit admits one call: halfway, or as a last resort."""
        now = self._clock()
        opened = {k: c for k, c in self._circuits(route).items() if c.open_until > now}
        for circuit in opened.values():
            spent = circuit.probe_from >= circuit.open_until
            due = last_resort or now >= circuit.probe_from
            if spent or not (due and self._settings.probe_enabled):
                return False
        for key, circuit in opened.items():
            circuit.probe_from = circuit.open_until
            self._save(key, msgspec.json.encode(circuit).decode())
        return True

    def succeeded(self, route: Route) -> None:
        for key in self._circuits(route) if self._has_seen_failures else ():
            self._save(key, None)

    def failed(self, route: Route, fault: Fault) -> None:
        if fault.kind not in _COOLDOWNS:
            return
        self._has_seen_failures = True
        key = self._keys(route)[0 if fault.kind in WHOLE_PROVIDER else 1]
        circuit = self._circuits(route).get(key, Circuit())
        circuit.failures += 1
        circuit.kind = fault.kind
        asked = fault.retry_after or 0
        long_wait = asked * 1000 > self._settings.max_wait_ms
        enough = circuit.failures >= self._settings.failure_threshold
        if long_wait or enough or fault.kind not in _COUNTED:
            set_ms, now = self._settings.cooldown_ms, self._clock()
            cooldown = _COOLDOWNS[fault.kind] if set_ms is None else set_ms / 1000
            circuit.open_until = now + (asked if long_wait else max(cooldown, asked))
            # Where the provider itself named the time, an earlier probe is pointless.
            circuit.probe_from = circuit.open_until if long_wait else now + cooldown / 2
        self._save(key, msgspec.json.encode(circuit).decode())

    def _keys(self, route: Route) -> tuple[str, str]:
        """The provider's circuit and the model's. A new key or address starts afresh."""
        # So short that a guess of the key cannot be checked against it.
        account = zlib.crc32(f"{route.base_url} {route.key}".encode(errors="replace")) % 65_536
        provider = f"breaker {route.provider} {account}"
        return provider, f"{provider} {route.model}"

    def _circuits(self, route: Route) -> dict[str, Circuit]:
        circuits = {}
        for key in self._keys(route):
            with suppress(msgspec.DecodeError):  # a missing or damaged row is a closed circuit
                circuits[key] = msgspec.json.decode(self._load(key) or "", type=Circuit)
        self._has_seen_failures |= bool(circuits)
        return circuits
