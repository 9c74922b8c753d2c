"""What the host gives a run and its children for as long as this process executes them."""

import inspect
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from agentdb.agents.definition import Agent, output_shape
from agentdb.agents.registry import find_agent
from agentdb.agents.setup import LoadedAgent, load_agent
from agentdb.base.cancel import Cancel
from agentdb.base.coroutines import Awaiter
from agentdb.base.shapes import Shape
from agentdb.core import Core
from agentdb.engine.control import Control
from agentdb.errors import UsageError
from agentdb.host.authority import Authority, ceilings_of, check_authority
from agentdb.host.model_settings import settings_from
from agentdb.journal.acting import acting_as
from agentdb.journal.kinds.runs import Mode
from agentdb.journal.kinds.steps import Setup
from agentdb.providers import local
from agentdb.providers.breaker import Breaker
from agentdb.providers.budget import Budget
from agentdb.providers.choice import choose_routes, model_of_family
from agentdb.providers.router import Router
from agentdb.providers.vendors import LOCAL, Family
from agentdb.tools.context import ToolContext
from agentdb.tools.gate import Gate
from agentdb.tools.sources import Source
from agentdb.tools.verdicts import Verdicts


@dataclass(frozen=True)
class Group:
    """What the runs of a batch share."""

    budget: Budget
    interrupted: Cancel = field(default_factory=Cancel)


class Session:
    def __init__(
        self,
        core: Core,
        authority: Authority,
        sources: Sequence[Source] = (),
        *,
        agent: str | Agent | None = None,
        verdicts: Verdicts | None = None,
        control: Control | None = None,
        group: Group | None = None,
    ) -> None:
        """`agent` is the one that the caller named."""
        check_authority(authority)
        self.core = core
        self.host = core.host
        control = control or Control()
        self.verdicts = verdicts or Verdicts()
        self.authority = authority
        self.agent = agent
        self.settings = settings_from(authority.get("settings"))
        self.output = output_shape(authority.get("output"))
        self.awaiter = Awaiter(control.loop)
        self.emit = control.emit
        self.vault = core.journal.vaults.new()
        self.gate = Gate(core.host, authority, self.vault)
        if self.verdicts:  # deciding some calls must not deny the others
            self.gate.pause_by_default()
        ceilings = ceilings_of(
            self.host.config.budget,
            authority.get("budget_usd"),
            authority.get("budget_tokens"),
            authority.get("budget_turns"),
        )
        self.budget = Budget(ceilings, group.budget if group else None)
        self.cancel = group.interrupted if group else control.cancel
        self._sources = sources
        self._agents: dict[str, LoadedAgent] = {}
        self._routing = threading.Lock()
        self._routers: dict[str | None, Router] = {}

    def load(self, agent: Agent, mode: Mode = "standard") -> LoadedAgent:
        """Raises for whatever would stop a run of it at once. Its code is imported only once."""
        if mode not in get_args(Mode):
            raise UsageError(f'"{mode}" is no mode. Use {", ".join(get_args(Mode))}.')
        if agent.name not in self._agents:
            self.router(agent.model)
            tools = self.authority.get("tools", ())
            self._agents[agent.name] = load_agent(
                self.host, self.core.mcp, agent, tools, self._sources
            )
        if self._agents[agent.name].code.handler and mode != "standard":
            raise UsageError(f"{agent.name} has its own handle_message, so it has no {mode} mode.")
        return self._agents[agent.name]

    def find(self, name: str) -> Agent:
        if isinstance(self.agent, Agent) and self.agent.name == name:
            return self.agent
        return find_agent(self.host, name)

    def output_for(self, agent: Agent, setup: Setup) -> Shape | None:
        """The caller's type for the answer. None leaves it to the recorded schema."""
        is_given = setup.output is not None and setup.output.given
        return self.output or (None if is_given else agent.output)

    def context(self, run_id: str, call_id: str = "") -> ToolContext:
        return context_for(self.core, self.authority.get("deps"), run_id, call_id)

    def router(self, agent_model: str | None) -> Router:
        """An agent's own model replaces the primary's, unless the caller named one."""
        provider, named = self.authority.get("provider"), self.authority.get("model")
        model, store = named or agent_model, self.core.store
        with self._routing:
            if model not in self._routers:
                routes = choose_routes(self.host, provider, named)
                if model != named and routes[0].provider != LOCAL:
                    is_family = isinstance(model, Family)
                    meant = model_of_family(self.host, str(model), routes) if is_family else model
                    routes = choose_routes(self.host, provider, meant) if meant else routes
                breaker = Breaker(self.host.config.failover, store.cached, store.cache)
                answer_locally = partial(local.reply, score=self._score)
                router = Router(
                    routes, self.host, breaker, answer_locally, lambda: self.core.transport
                )
                if all(router.routes != other.routes for other in self._routers.values()):
                    router.announce()
                self._routers[model] = router
            return self._routers[model]

    def _score(self, question: str, texts: Sequence[str]) -> list[float] | None:
        scorer = self.core.knowledge.models.scorer_for(question)
        return scorer.relevance(question, texts) if scorer else None


def context_for(core: Core, deps: Any, run_id: str, call_id: str = "") -> ToolContext:
    return ToolContext(deps, core.journal.user, run_id, call_id, core.face())


def instructions_of(
    core: Core, agent: Agent, context: ToolContext, awaiter: Awaiter, *, anonymous: bool
) -> tuple[str | None, tuple[int, ...]]:
    """What the agent's function gives, if it has one, and the entries that this read."""
    if isinstance(function := agent.instructions, str):
        return None, ()
    with (
        acting_as(core.store, core.journal.user, anonymous=anonymous),
        core.journal.on_behalf_of(None) as reads,
    ):
        text = awaiter.resolve(
            function(context) if inspect.signature(function).parameters else function()
        )
    if not isinstance(text, str):
        raise UsageError(
            f"The instructions of {agent.name} must be text, not {type(text).__name__}."
        )
    return text, tuple(sorted(reads))
