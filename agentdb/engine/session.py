"""What one call of `run`, `resume` or `fork` gives its run and that run's children."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, get_args

from agentdb.agents.definition import Agent, as_tools, output_shape, specialists_in
from agentdb.agents.setup import LoadedAgent, load_agent
from agentdb.base.attachments import Attachment
from agentdb.base.cancel import Cancel
from agentdb.base.coroutines import Awaiter
from agentdb.core import Core
from agentdb.engine.events import Events
from agentdb.errors import UsageError
from agentdb.host.options import RunOptions, ceilings_of
from agentdb.host.settings import settings_from
from agentdb.journal.kinds.runs import Mode
from agentdb.providers import local
from agentdb.providers.breaker import Breaker
from agentdb.providers.budget import Budget
from agentdb.providers.choice import choose_routes, model_of_family
from agentdb.providers.router import Router, ScriptedRouter
from agentdb.providers.scripted import ScriptedModel
from agentdb.providers.vendors import LOCAL, Family
from agentdb.runs.result import StreamEvent
from agentdb.runs.waiting import Approvals, Denials, Verdicts
from agentdb.tools.gate import Gate
from agentdb.tools.sources import Source

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class StartOptions(RunOptions, total=False):
    sources: Sequence[str | os.PathLike[str] | Source]
    attachments: Sequence[str | os.PathLike[str] | Attachment]
    mode: Mode
    stage: str | None
    key: str | None
    conversation: str | None
    memory: bool | None
    correlation_id: str | None
    where: Mapping[str, Any] | None
    collection: str | None


class VerdictOptions(TypedDict, total=False):
    approve: Approvals
    deny: Denials
    results: Mapping[str, Any]
    by: str | None


class RecoverOptions(RunOptions, total=False):
    sources: Sequence[Source]


class ResumeOptions(RecoverOptions, VerdictOptions, total=False):
    pass


class ForkOptions(RunOptions, total=False):
    sources: Sequence[Source]
    instruction: str | None
    result: str | None
    current: bool


class StreamOptions(StartOptions, VerdictOptions, total=False):
    """Those of `run` with a task, and those of `resume` with a run."""


@dataclass(frozen=True)
class Supervisor:
    """Whoever follows a run and may stop it: a stream's reader, an async caller or a batch."""

    cancel: Cancel = field(default_factory=Cancel)
    loop: "AbstractEventLoop | None" = None  # the caller's, on which async tools run
    emit: Callable[[StreamEvent], None] | None = None
    budget: Budget | None = None  # one that several runs share


class Session:
    """The grants, budget, providers and agents. None of them comes from the file."""

    def __init__(
        self,
        core: Core,
        options: RunOptions,
        agent: str | Agent | None = None,
        supervisor: Supervisor | None = None,
        sources: Sequence[Source] = (),
    ) -> None:
        """`agent` is the one that the caller named."""
        supervisor = supervisor or Supervisor()
        self.core = core
        self.host = core.host
        self.options = options
        self.agent = agent
        self.settings = settings_from(options.get("settings"))
        self.output = output_shape(options.get("output"))
        self.awaiter = Awaiter(supervisor.loop)
        self.emit = supervisor.emit
        self.supervisor = supervisor
        self.cancel = Cancel()
        self.events: Events | None = None
        self.run_id: str | None = None  # of the outermost run, once that has one
        self.needs_only_what_it_calls = False  # of the tools that its run was offered
        self.vault = core.journal.vaults.current()  # a run inside a tool shares its caller's
        self.gate = Gate(core.host, options, self.vault)
        self.verdicts = Verdicts()
        self.budget = Budget(
            ceilings_of(self.host.config.budget.ceilings, options), supervisor.budget
        )
        self.locks = ExitStack()  # of the runs that it executes
        self._sources = sources
        self._specialists = specialists_in([agent, *as_tools(options.get("tools", ()))])
        self._agents: dict[str, LoadedAgent] = {}
        self._routing = threading.Lock()
        self._routers: dict[object, Router] = {}

    def check(self) -> None:
        """Raises Cancelled if the run is to stop, or if any process has cancelled it."""
        if self.run_id and self.core.journal.has_ended(self.run_id, "cancel"):
            self.cancel.set()
        self.cancel.check()

    def load(self, agent: Agent, mode: Mode = "standard") -> LoadedAgent:
        """Raises for whatever would stop a run of it at once. Its code is imported only once."""
        if mode not in get_args(Mode):
            raise UsageError(f'"{mode}" is no mode. Use {", ".join(get_args(Mode))}.')
        if agent.name not in self._agents:
            self.router(agent.model)
            tools = () if agent.name in self._specialists else self.options.get("tools", ())
            self._agents[agent.name] = load_agent(
                self.host, self.core.mcp, agent, tools, self._sources
            )
        if self._agents[agent.name].code.handler and mode != "standard":
            raise UsageError(f"{agent.name} has its own handle_message, so it has no {mode} mode.")
        return self._agents[agent.name]

    def in_code(self, name: str) -> Agent | None:
        """The caller's agent or one of its specialists, if either has that name."""
        if isinstance(self.agent, Agent) and self.agent.name == name:
            return self.agent
        return self._specialists.get(name)

    def router(self, agent_model: str | ScriptedModel | None) -> Router:
        """An agent's own model replaces the primary's, unless the caller named one."""
        provider, named = self.options.get("provider"), self.options.get("model")
        model, store = named or agent_model, self.core.store
        with self._routing:
            if model not in self._routers and callable(model):
                self._routers[model] = ScriptedRouter(model)
            elif model not in self._routers:
                assert not callable(model) and not callable(named)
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
