"""Get a reply from the first provider that can give one."""

import random
from collections.abc import Callable
from typing import TYPE_CHECKING

from agentdb.base.compat import lazy
from agentdb.base.records import Completion, Usage
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.providers.accounting import Call
from agentdb.providers.breaker import WHOLE_PROVIDER, Breaker
from agentdb.providers.prices import cost_of, listed_window
from agentdb.providers.scripted import SCRIPTED
from agentdb.providers.tokens import TokenCounter
from agentdb.providers.vendors import LOCAL, Route
from agentdb.wire.faults import Fault
from agentdb.wire.requests import Request

if TYPE_CHECKING:
    from agentdb.providers.endpoint import Endpoint
    from agentdb.providers.transport import Transport

_RETRIED = ("outage", "unreachable", "rate_limit", "bad_tool_call")
# No other model of this provider would do better.
_NEXT_PROVIDER = (*WHOLE_PROVIDER, "too_large", "invalid")
_PATIENT_TRIES, _SLOWER = 5, 8  # with the default back-off, they wait from 2 to 32 seconds
_ADAPTATIONS = 6


class CallFailed(Exception):
    """No provider gave a reply, or one gave a fault that no other could mend."""


class Router:
    def __init__(
        self,
        routes: list[Route],
        host: Host,
        breaker: Breaker,
        local: Callable[[Request], Completion],
        transport: Callable[[], "Transport"],
    ) -> None:
        self.routes = routes
        self._host = host
        self._settings = host.config.failover
        self._breaker = breaker
        self._local = local
        self._transport = transport

    @lazy
    def counter(self) -> TokenCounter:
        counter = TokenCounter()
        if self.routes[0].provider != LOCAL:
            counter.load_table(may_download=any(route.is_hosted for route in self.routes))
        return counter

    @lazy
    def _endpoints(self) -> list["Endpoint"]:
        from agentdb.providers.endpoint import Endpoint  # it loads httpx

        return [Endpoint(r, self._host, self._transport(), self.counter) for r in self.routes]

    @property
    def window(self) -> int | None:
        """The context window of the primary model, if it is known."""
        primary = self.routes[0]
        return primary.context_window or listed_window(primary.vendor.price_list, primary.model)

    def announce(self) -> None:
        primary = self.routes[0]
        self._host.listener.info(
            "Using local: no language model, only quotes from your sources."
            if primary.provider == LOCAL
            else f"Using {primary.provider} (primary), model {primary.model}"
        )

    def complete(self, call: Call) -> Completion:
        """Raises CallFailed or BudgetExhausted. Either way `call` holds the attempts."""
        call.budget.take_turn()
        if self.routes[0].provider == LOCAL:
            if call.request.attachments or call.request.output_schema:
                lack = "read an image or a PDF" if call.request.attachments else "follow a schema"
                call.record_free(self.routes[0], "invalid")
                raise CallFailed(
                    f"local is no language model, so it cannot {lack}. Add --provider."
                )
            reply = self._local(call.request)
            call.record_free(self.routes[0], "ok")
            call.on_text(reply.message.text)
            return reply
        waiting, reasons = list(self._endpoints), list[str]()
        while waiting:
            endpoint = waiting.pop(0)
            route = endpoint.route
            last_resort = all(self._breaker.why_open(other.route) for other in waiting)
            if not self._breaker.admit(route, last_resort=last_resort):
                reason = f"circuit open after {self._breaker.why_open(route)}"
                call.record_free(route, "skipped", reason)
                if waiting:
                    self._host.notice_once(f"Skipping {_name(route)}: its circuit is open.")
            else:
                try:
                    return self._persist(endpoint, call, is_last=last_resort)
                except Fault as fault:
                    reason = f"{fault.kind}: {call.errors[-1]}"
                    if fault.kind in _NEXT_PROVIDER:
                        waiting = [e for e in waiting if e.route.position != route.position]
                    is_alone = fault.kind == "invalid" and not (waiting or reasons)
                    if is_alone or fault.kind == "refusal":  # another provider would hide that
                        raise CallFailed(f"{_name(route)} failed: {reason}") from fault
                if waiting:
                    self._host.listener.notice(_moving_on(route, waiting[0].route, reason))
            reasons.append(f"\n  {_name(route)}: {reason}")
        if any(attempt.status == "no_attachments" for attempt in call.attempts):
            names = ", ".join(dict.fromkeys(item.label for item in call.request.attachments))
            reasons.append(
                f"\nAttached: {names}. A conversation sends an attachment again in each later "
                "turn, until you `invalidate` or `forget` its message."
            )
        raise CallFailed("All providers exhausted:" + "".join(reasons))

    def _persist(self, endpoint: "Endpoint", call: Call, *, is_last: bool) -> Completion:
        """Try one model for as long as that makes sense: longer, if no other is left."""
        route, retries, adaptations = endpoint.route, 0, 0
        patience = self._settings.patience_ms / 1000 if is_last and self._settings.retries else 0
        if cost_of(route, Usage()) is None:
            self._host.notice_once(
                f"The price of {_name(route)} is unknown, so only the token and turn ceilings can "
                'be checked before a call. Set "price" in its config entry'
                + (", or upgrade genai-prices." if route.vendor.price_list else ".")
            )
        while True:
            try:
                reply = endpoint.attempt(call)
            except Fault as fault:
                call.on_restart()
                self._breaker.failed(route, fault)
                if adaptations < _ADAPTATIONS and endpoint.adapt(fault, call):
                    adaptations += 1
                    continue
                wait = None if self._breaker.why_open(route) else self._wait(fault, retries)
                if patience and fault.passes_by_itself:
                    wait = self._patient_wait(fault, retries, patience)
                if wait is None:
                    raise
                patience = max(patience - wait, 0)
                retries += 1
                self._host.listener.notice(
                    f"{route.provider}: {call.errors[-1]}. Trying again in {wait:.1f} s."
                )
                call.cancel.sleep(wait)
            else:
                self._breaker.succeeded(route)
                return reply

    def _patient_wait(self, fault: Fault, retries: int, patience: float) -> float | None:
        backoff = self._settings.backoff_ms / 1000 * _SLOWER * 2.0**retries
        wait = (
            backoff * random.uniform(0.8, 1.2) if fault.retry_after is None else fault.retry_after
        )
        has_tries = retries < max(_PATIENT_TRIES, self._settings.retries)
        return wait if has_tries and wait <= patience else None

    def _wait(self, fault: Fault, retries: int) -> float | None:
        """Seconds to wait before trying the same model again, or None to give up on it."""
        worthwhile = fault.kind in _RETRIED if fault.may_retry is None else fault.may_retry
        if not worthwhile or retries >= self._settings.retries:
            return None
        backoff = self._settings.backoff_ms / 1000 * 2.0**retries * random.uniform(0.5, 1.5)
        if fault.retry_after is None:
            return min(backoff, self._settings.max_wait_ms / 1000)
        return fault.retry_after if fault.retry_after * 1000 <= self._settings.max_wait_ms else None


def _name(route: Route) -> str:
    return f"{route.provider} ({route.model})"


def _moving_on(failed: Route, following: Route, reason: str) -> str:
    if failed.position == following.position:
        return f"{_name(failed)} failed, downgrading to {following.model}: {reason}"
    return f"{failed.provider} failed, falling back to {following.provider}: {reason}"


class ScriptedRouter(Router):
    """For a `ScriptedModel`, which has no address, price or window."""

    window = None

    def __init__(self, model: Callable[[Request], Completion]) -> None:
        self.routes = [Route(SCRIPTED, SCRIPTED, "", "chat")]
        self._local = model
        vars(self)["counter"] = TokenCounter()

    def complete(self, call: Call) -> Completion:
        call.budget.take_turn()
        try:
            reply = self._local(call.request)
        except UsageError as error:
            call.record_free(self.routes[0], "invalid")
            raise CallFailed(str(error)) from error
        call.record_free(self.routes[0], "ok")
        call.on_text(reply.message.text)
        return reply
