"""What the host gives a run and its children for as long as this process executes them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from agentdb.agents.registry import Agent
from agentdb.agents.setup import LoadedAgent, load_agent
from agentdb.core import Core
from agentdb.host.authority import Authority, ceilings_of, check_authority
from agentdb.providers import local
from agentdb.providers.breaker import Breaker
from agentdb.providers.budget import Budget
from agentdb.providers.choice import choose_routes
from agentdb.providers.router import Router
from agentdb.providers.vendors import LOCAL
from agentdb.runs.stops import interrupted
from agentdb.tools.gate import Gate
from agentdb.tools.sources import Source


@dataclass(frozen=True)
class Group:
    """What the runs of a batch share."""

    budget: Budget
    interrupted: threading.Event = field(default_factory=threading.Event)


class Session:
    def __init__(
        self, core: Core, authority: Authority, sources: Sequence[Source], group: Group | None
    ) -> None:
        check_authority(authority)
        self.core = core
        self.host = core.host
        self.authority = authority
        self.gate = Gate(core.host, authority)
        ceilings = ceilings_of(
            self.host.config.budget,
            authority.get("budget_usd"),
            authority.get("budget_tokens"),
            authority.get("budget_turns"),
        )
        self.budget = Budget(ceilings, group.budget if group else None)
        self.interrupted = group.interrupted if group else threading.Event()
        self.written_by_model: set[str] = set()  # placeholders of text that a model made up
        self._sources = sources
        self._agents: dict[str, LoadedAgent] = {}
        self._routing = threading.Lock()
        self._routers: dict[str | None, Router] = {}

    def load(self, agent: Agent) -> LoadedAgent:
        """Raises for whatever would stop a run of it at once. Its code is imported only once."""
        if agent.name not in self._agents:
            self.router(agent.model)
            tools = self.authority.get("tools", ())
            self._agents[agent.name] = load_agent(
                self.host, self.core.mcp, agent, tools, self._sources
            )
        return self._agents[agent.name]

    def close(self) -> None:
        for router in self._routers.values():
            router.close()

    def router(self, agent_model: str | None) -> Router:
        """An agent's own model replaces the primary's, unless the caller named one."""
        provider, named = self.authority.get("provider"), self.authority.get("model")
        model, store = named or agent_model, self.core.store
        with self._routing:
            if model not in self._routers:
                routes = choose_routes(self.host, provider, named)
                if model != named and routes[0].provider != LOCAL:
                    routes = choose_routes(self.host, provider, model)
                fingerprint = self.host.redactor.fingerprint
                breaker = Breaker(self.host.config.failover, store.cached, store.cache, fingerprint)
                router = Router(routes, self.host, breaker, lambda r: local.reply(r, self._score))
                if all(router.routes != other.routes for other in self._routers.values()):
                    router.announce()
                self._routers[model] = router
            return self._routers[model]

    def stop_if_interrupted(self) -> None:
        """Ctrl-C reaches only the main thread. Children learn of it here."""
        if self.interrupted.is_set():
            raise interrupted()

    def _score(self, question: str, texts: Sequence[str]) -> list[float] | None:
        scorer = self.core.knowledge.models.scorer
        return scorer.relevance(question, texts) if scorer else None
