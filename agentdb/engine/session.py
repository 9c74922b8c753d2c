"""What the host gives a run and its children for as long as this process executes them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from agentdb.engine.parts import Parts
from agentdb.errors import UsageError
from agentdb.host.settings import Ceilings
from agentdb.providers import local
from agentdb.providers.breaker import Breaker
from agentdb.providers.budget import Budget
from agentdb.providers.choice import choose_routes
from agentdb.providers.router import Router
from agentdb.providers.vendors import LOCAL
from agentdb.runs.stops import Paused
from agentdb.tools.definition import Tool
from agentdb.tools.grants import Grants
from agentdb.tools.sources import Source

OnDenied = Literal["ask", "deny", "pause"]
OnUnknown = Literal["ask", "retry", "skip"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Authority. None of it is ever taken from the file."""

    provider: str | None = None
    model: str | None = None
    tools: Sequence[Tool | Callable[..., Any]] = ()
    sources: Sequence[Source] = ()
    grants: Sequence[str] | Grants | None = ()
    on_denied: OnDenied = "ask"
    on_unknown: OnUnknown = "ask"
    budget_usd: float | None = None
    budget_tokens: int | None = None
    budget_turns: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (("on_denied", OnDenied), ("on_unknown", OnUnknown)):
            try:
                msgspec.convert(getattr(self, name), choices)
            except msgspec.ValidationError as error:
                raise UsageError(f"{name}: {error}.") from None


@dataclass(frozen=True)
class Group:
    """What the runs of a batch share."""

    budget: Budget
    interrupted: threading.Event = field(default_factory=threading.Event)


class Session:
    def __init__(self, parts: Parts, options: Options, group: Group | None = None) -> None:
        self.parts = parts
        self.host = parts.host
        self.options = options
        given = options.grants
        self.grants = Grants(given) if isinstance(given, Sequence | set | frozenset) else given
        asked = (options.budget_usd, options.budget_tokens, options.budget_turns)
        ceilings = ceilings_of(self.host.config.budget, *asked)
        self.budget = Budget(ceilings, group.budget if group else None)
        self.interrupted = group.interrupted if group else threading.Event()
        self._asking = threading.Lock()
        self._routing = threading.Lock()
        self._routers: dict[str | None, Router] = {}

    def close(self) -> None:
        for router in self._routers.values():
            router.close()

    def router(self, agent_model: str | None) -> Router:
        """An agent's own model replaces the primary's, unless the caller named one."""
        options, store = self.options, self.parts.journal.store
        model = options.model or agent_model
        with self._routing:
            if model not in self._routers:
                routes = choose_routes(self.host, options.provider, options.model)
                if model != options.model and routes[0].provider != LOCAL:
                    routes = choose_routes(self.host, options.provider, model)
                fingerprint = self.host.redactor.fingerprint
                breaker = Breaker(self.host.config.failover, store.cached, store.cache, fingerprint)
                router = Router(routes, self.host, breaker, lambda r: local.reply(r, self._score))
                if all(router.routes != other.routes for other in self._routers.values()):
                    router.announce()
                self._routers[model] = router
            return self._routers[model]

    def ask(self, question: str, choices: Sequence[str]) -> str | None:
        with self._asking:  # parallel children share one terminal
            return self.host.listener.ask(question, choices)

    def stop_if_interrupted(self) -> None:
        """Ctrl-C reaches only the main thread. Children learn of it here."""
        if self.interrupted.is_set():
            raise Paused("interrupt", "Interrupted.")

    def _score(self, question: str, texts: Sequence[str]) -> list[float] | None:
        scorer = self.parts.models.scorer
        return scorer.relevance(question, texts) if scorer else None


def ceilings_of(
    defaults: Ceilings, usd: float | None, tokens: int | None, turns: int | None
) -> Ceilings:
    given = {"usd": usd, "tokens": tokens, "turns": turns}
    chosen = msgspec.structs.asdict(defaults) | {n: v for n, v in given.items() if v is not None}
    try:
        return msgspec.convert(chosen, Ceilings)
    except msgspec.ValidationError as error:
        raise UsageError(f"The budget is not valid: {str(error).replace('`$.', '`')}.") from None
