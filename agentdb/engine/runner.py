"""Start, resume and fork runs, and see each through to its end or its pause."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import get_args

from msgspec.structs import replace

from agentdb.agents.changes import as_set_up_today
from agentdb.agents.registry import Agent, find_agent
from agentdb.agents.setup import LoadedAgent, set_up
from agentdb.base.records import as_list, new_id
from agentdb.engine.ending import end_run
from agentdb.engine.executor import LiveExecutor
from agentdb.engine.modes import perform
from agentdb.engine.opening import open_fork, open_resumption, open_run, reopen, start_of_fork
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.errors import NotFoundError, UsageError
from agentdb.host.settings_file import suggest
from agentdb.journal.kinds.runs import (
    Instruction,
    Mode,
    NewSetup,
    OutcomeEntry,
    Pause,
    PauseEntry,
    ResumeEntry,
    RunEntry,
    RunFacts,
    Start,
)
from agentdb.journal.kinds.steps import ChildOutput, Reading, SetupEntry, ToolEntry
from agentdb.providers.choice import choose_entries
from agentdb.providers.vendors import LOCAL
from agentdb.redact.placeholders import is_personal, placeholders_in
from agentdb.runs.locks import run_lock
from agentdb.runs.record import RunRecord, load_record, setup_at
from agentdb.runs.result import Interrupted, RunResult, result_of, spent_by
from agentdb.runs.resumption import resume_point, resumption_of
from agentdb.runs.stops import Diverged, Paused, interrupted


class Runner:
    def __init__(self, session: Session, on_end: Callable[[RunRecord], None]) -> None:
        """`on_end` is called for each run that completes or fails, child runs included."""
        self._on_end = on_end
        self._session = session
        self._host = session.host
        self._store = session.core.store
        self._journal = session.core.journal

    def load(self, definition: Agent, mode: Mode = "standard") -> LoadedAgent:
        """Raises for whatever would stop the run at once, before anything is written."""
        if mode not in get_args(Mode):
            raise UsageError(f'"{mode}" is no mode. Use {", ".join(get_args(Mode))}.')
        agent = self._session.load(definition)
        if agent.code.handler and mode != "standard":
            raise UsageError(
                f"{definition.name} has its own handle_message, so it has no {mode} mode."
            )
        return agent

    def start(
        self,
        agent: LoadedAgent,
        start: Start,
        facts: RunFacts,
        *,
        memory: bool,
        scope: Sequence[str],
    ) -> RunResult:
        self._note_unknown_grants(agent)
        run_id, setup = new_id(), set_up(self._host, agent, facts.mode, memory=memory, scope=scope)
        with run_lock(self._store, run_id):
            return self._finish(agent, open_run(self._session, agent, run_id, facts, start, setup))

    def resume(self, run_id: str) -> RunResult:
        with ExitStack() as locks:
            record = self._latest_attempt(run_id, locks)
            if record.status == "completed":
                self._host.listener.info("That run is complete already.")
                return result_of(self._journal, record.id)
            if parent := record.facts.parent_run:
                raise UsageError(f"Run {record.id} is part of run {parent}. Resume that one.")
            agent, at = self._load_again(record), resume_point(record)
            self._note_unknown_grants(agent)
            self._note_changed_setup(agent, record, at)
            if record.status == "failed":
                self._host.listener.info(f"That run failed, so this is a fork of it at step {at}.")
                locks.enter_context(run_lock(self._store, fork_id := new_id()))
                facts = RunFacts(record.facts.mode)
                return self._finish(agent, open_resumption(self._journal, record, fork_id, facts))
            # Ceilings hold for a whole run, over all the processes that have worked on it.
            self._session.budget.spent = spent_by(self._journal, record.id)
            most = self._session.budget.ceilings
            self._host.listener.info(
                f"Budget: ${most.usd:g}, {most.tokens:,} tokens, {most.turns:,} turns"
            )
            return self._finish(agent, reopen(self._session, agent, record))

    def fork(
        self, run_id: str, at: int, instruction: str | None, result: str | None, *, current: bool
    ) -> RunResult:
        with run_lock(self._store, fork_id := new_id()):
            parent = load_record(self._journal, run_id)
            _check_fork_point(parent, at, result is not None)
            agent, mode = (
                self._load_again(parent, at, needs_its_tools=not current),
                parent.facts.mode,
            )
            start = replace(start_of_fork(parent, at), result=result)
            if instruction is not None:
                told = Instruction(at, self._host.accept_text(instruction, "instruction"))
                start = replace(start, instructions=(*start.instructions, told))
            if current:
                then = setup_at(parent.setups, at)
                now = set_up(self._host, agent, mode, memory=then.memory, scope=then.scope)
                start = replace(start, setups=(*start.setups, NewSetup(at, now)))
            else:
                self._note_changed_setup(agent, parent, at)
            facts = RunFacts(mode, resumes=False)
            return self._finish(agent, open_fork(self._journal, parent, at, fork_id, start, facts))

    def _latest_attempt(self, run_id: str, locks: ExitStack) -> RunRecord:
        """The run or, if it failed and was resumed, its resumption. It stays locked."""
        while True:
            locks.enter_context(run_lock(self._store, run_id))
            record = load_record(self._journal, run_id)
            later = resumption_of(self._journal, record) if record.status == "failed" else None
            if later is None:
                return record
            self._host.listener.info(f"Run {run_id[:8]} failed, and was resumed as {later[:8]}.")
            run_id = later

    def _load_again(
        self, record: RunRecord, at: int | None = None, *, needs_its_tools: bool = True
    ) -> LoadedAgent:
        """The host must still have what the run was made of."""
        if record.first_removed(at):
            raise UsageError(f"Run {record.id} cannot go on: text of its steps has been removed.")
        self._require_a_provider(record)
        try:
            agent = self.load(find_agent(self._host, record.agent), record.facts.mode)
        except NotFoundError:
            raise UsageError(
                f"Run {record.id} needs the agent {record.agent}, which is not here."
            ) from None
        setup = setup_at(record.setups, at or len(record.steps))
        if bool(agent.code.digest) != bool(setup.handler):
            has = "no longer has" if setup.handler else "did not then have"
            raise UsageError(
                f"Run {record.id} cannot go on: agent.py of {record.agent} {has} handle_message."
            )
        if agent.code.digest != setup.handler:
            self._host.listener.notice(
                f"agent.py of {record.agent} has changed since this run began."
            )
        missing = [spec.name for spec in setup.tools if spec.name not in agent.tools]
        if missing and needs_its_tools:
            raise UsageError(
                f"Run {record.id} needs the tool {', '.join(missing)}. Pass it in tools=, "
                "put it in the agent's agent.py, or bring its MCP server back."
            )
        if (pause := record.last(PauseEntry)) and pause.body and pause.body.sealed:
            unsealed = self._host.redactor.unseal(pause.body.sealed)
            self._session.written_by_model.update(p for p in unsealed if not is_personal(p))
        return agent

    def _require_a_provider(self, record: RunRecord) -> None:
        """`local` must not take over from a real model unasked."""
        provider, model = (record.last(ResumeEntry) or record.step(0, SetupEntry)).facts.primary
        chosen = self._session.authority.get("provider") or self._host.variable("AGENTDB_PROVIDER")
        if provider != LOCAL and not chosen and choose_entries(self._host)[0].name == LOCAL:
            raise UsageError(
                f"Run {record.id} used {provider} ({model}), and no provider is set up here. "
                "Name one with --provider, even if it is `local`."
            )

    def _note_unknown_grants(self, agent: LoadedAgent) -> None:
        """Only a notice: an agent that this one delegates to may have the tool."""
        given = self._session.authority.get("grants")
        for name in as_list(given) if isinstance(given, Sequence) else ():
            if name not in agent.tools:
                hint = suggest(name, list(agent.tools))
                self._host.notice_once(
                    f'"{name}" is granted, but is no tool of {agent.definition.name}. {hint}'
                )

    def _note_changed_setup(self, agent: LoadedAgent, record: RunRecord, at: int) -> None:
        then = setup_at(record.setups, at)
        now = as_set_up_today(self._host, agent, record.facts.mode, then, self._journal.matcher())
        if (now.prompt, now.tools) != (then.prompt, then.tools):
            self._host.listener.notice(
                f"The prompt or the tools of {record.agent} have changed since this run began. It "
                "goes on with the recorded ones; a fork with --current uses today's."
            )

    def _finish(self, agent: LoadedAgent, record: RunRecord) -> RunResult:
        try:
            self._execute(agent, record)
        except Paused:
            pass
        except KeyboardInterrupt:
            raise Interrupted(result_of(self._journal, record.id)) from None
        result = result_of(self._journal, record.id)
        return replace(result, answer=self._host.redactor.restore(result.answer))

    def _execute(self, agent: LoadedAgent, record: RunRecord) -> None:
        run = Run(self._session.core, record, LiveExecutor(self._session, agent, self._child))
        try:
            sources = end_run(run, *perform(run, agent.code.handler))
        except (Paused, KeyboardInterrupt) as stop:
            self._pause(run, stop if isinstance(stop, Paused) else interrupted())
            raise
        except Diverged as difference:
            self._pause(run, interrupted(f"The code differs from the record at {difference}."))
            raise UsageError(
                f"Run {record.id} cannot go on: the code differs from its record at {difference}. "
                f"Restore the code, or fork the run at step {difference.step}."
            ) from None
        for cited in (source.span.citation for source in sources if not source.verified):
            self._host.listener.notice(f"The answer cites {cited}, which this run never read.")
        self._on_end(record)

    def _pause(self, run: Run, pause: Paused) -> None:
        if self._journal.last_of_run(run.record.id, OutcomeEntry):
            return  # Ctrl-C came just after the outcome was committed
        # Another process may go on with the run, and its tools then need the real values.
        held = placeholders_in([run.start, *(step.body for step in run.steps.record)])
        needed = {p for p in held if is_personal(p) or p in self._session.written_by_model}
        body = Pause(str(pause), pause.plan, self._host.redactor.seal(needed))
        self._journal.append(
            PauseEntry(run_id=run.record.id, status="paused", facts=pause.facts, body=body)
        )

    def _child(self, parent: Run, number: int, agent_name: str, task: str) -> ChildOutput:
        """Its id follows from its place in the parent, so a resumed parent finds it again."""
        step, above = parent.steps.next, parent.record
        run_id = _child_id(above.id, step, number)
        facts = RunFacts(
            "standard",
            above.facts.trial,
            parent_run=above.id,
            parent_step=step,
            depth=above.facts.depth + 1,
        )
        if self._journal.with_id(run_id, RunEntry):
            if not (record := load_record(self._journal, run_id)).has_ended:
                agent = self._load_again(record)
                self._execute(agent, reopen(self._session, agent, record))
        elif earlier := self._earlier_child(above, step, number):
            if earlier.status == "completed":
                run_id = earlier.id
            else:
                agent = self._load_again(earlier)
                self._execute(agent, open_resumption(self._journal, earlier, run_id, facts))
        else:
            agent, inherited = self.load(find_agent(self._host, agent_name)), parent.setup
            start = Start(
                self._host.accept_text(task, "task"),
                parent.start.original_task or parent.start.task,
                correlation_id=parent.start.correlation_id or above.id,
            )
            setup = set_up(
                self._host, agent, "standard", memory=inherited.memory, scope=inherited.scope
            )
            self._execute(agent, open_run(self._session, agent, run_id, facts, start, setup))
        result = result_of(self._journal, run_id)
        readings = (Reading(s.span, s.entry) for s in result.sources if s.verified and s.cited)
        return ChildOutput(run_id, result.answer, result.error, tuple(readings))

    def _earlier_child(self, parent: RunRecord, step: int, number: int) -> RunRecord | None:
        """The child that stood at this place in the failed run which `parent` resumes."""
        attempt: RunEntry | None = parent.opening
        while attempt and attempt.facts.resumes and attempt.facts.fork_at == step:
            id = _child_id(str(attempt.facts.fork_of), step, number)
            if self._journal.with_id(id, RunEntry):
                return load_record(self._journal, id)
            attempt = self._journal.with_id(attempt.facts.fork_of, RunEntry)
        return None


def _child_id(parent_id: str, step: int, number: int) -> str:
    return hashlib.sha256(f"{parent_id} {step} {number}".encode()).hexdigest()[:24]


def _check_fork_point(parent: RunRecord, at: int, replaces_result: bool) -> None:
    if not 1 <= at <= len(parent.steps):
        raise UsageError(
            f"Run {parent.id} can be forked at steps 1 to {len(parent.steps)}. "
            f"See `agentdb trace {parent.id[:8]}`."
        )
    tool_steps = dict(parent.steps_of(ToolEntry))
    if replaces_result and at not in tool_steps:
        listed = ", ".join(map(str, tool_steps)) or "none"
        raise UsageError(
            f"Step {at} is no tool call, so it has no result to replace. Tool steps: {listed}."
        )
