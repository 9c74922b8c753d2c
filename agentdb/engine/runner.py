"""Start, resume and fork runs, and see each through to its end or its pause."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from agentdb.agents.changes import choices_of
from agentdb.agents.definition import Agent
from agentdb.agents.reach import barred_in_child, unlisted_tools
from agentdb.agents.setup import Choices, LoadedAgent
from agentdb.base.cancel import Cancelled
from agentdb.base.records import Attached, as_json, as_list, new_id
from agentdb.engine.ending import end_run
from agentdb.engine.executor import LiveExecutor
from agentdb.engine.handing_back import result_for_caller
from agentdb.engine.modes import perform
from agentdb.engine.opening import (
    open_fork,
    open_resumption,
    open_run,
    reopen,
    set_up_now,
    start_of_fork,
)
from agentdb.engine.reloading import load_again, note_changed_setup, require_same_agent
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.errors import UsageError
from agentdb.host.model_settings import Settings
from agentdb.host.settings_file import suggest
from agentdb.journal.acting import acting_as
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.runs import (
    Instruction,
    Mode,
    NewSetup,
    OutcomeEntry,
    Pause,
    PauseEntry,
    RunEntry,
    RunFacts,
    Start,
)
from agentdb.journal.kinds.steps import ChildOutput, DocumentFilter, Reading, ToolEntry
from agentdb.runs.locks import run_lock
from agentdb.runs.record import RunRecord, load_record, setup_at
from agentdb.runs.result import Interrupted, RunResult, result_of, spent_by
from agentdb.runs.resumption import resume_point, resumption_of
from agentdb.runs.stops import Diverged, LacksValue, Paused, interrupted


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
        return self._session.load(definition, mode)

    def start(
        self,
        agent: LoadedAgent,
        start: Start,
        facts: RunFacts,
        *,
        memory: bool,
        scope: Sequence[str],
        only: DocumentFilter | None = None,
        blobs: Blobs | None = None,
    ) -> RunResult:
        self._note_unknown_grants(agent)
        choices = Choices(facts.mode, memory, scope, distils=facts.distils is not None, only=only)
        with run_lock(self._store, run_id := new_id()):
            record = open_run(self._session, agent, run_id, facts, start, choices, blobs or {})
            return self._finish(agent, record)

    def resume(self, run_id: str) -> RunResult:
        session = self._session
        with ExitStack() as locks:
            record = self._latest_attempt(run_id, locks)
            require_same_agent(record, session.agent)
            if record.status != "completed" and (parent := record.facts.parent_run):
                raise UsageError(f"Run {record.id} is part of run {parent}. Resume that one.")
            if record.status == "partial":
                raise UsageError(
                    f"This file has only the start of run {record.id}, so going on could repeat "
                    "what it did later. Fork it, or merge the file that it came from."
                )
            verdicts = session.verdicts.new_entries(self._journal, record)
            if record.status == "completed":
                self._host.listener.info("That run is complete already.")
                return result_for_caller(session.core, record, session.agent, session.output)
            agent, at = load_again(session, record), resume_point(record)
            # Not for a folder agent: there, programs have always denied a call by resuming it.
            if record.waits_for_approval and isinstance(session.agent, Agent):
                session.gate.pause_by_default()
            self._note_unknown_grants(agent)
            note_changed_setup(session, agent, record, at)
            changed = self._with_new_settings(record, at)
            if record.status == "failed":
                self._host.listener.info(f"That run failed, so this is a fork of it at step {at}.")
                locks.enter_context(run_lock(self._store, fork_id := new_id()))
                facts = RunFacts(record.facts.mode)
                fork = open_resumption(self._journal, record, fork_id, facts, changed)
                return self._finish(agent, fork)
            if changed:
                raise UsageError(
                    f"Run {record.id} goes on with the settings that it began with. For others, "
                    f"fork it at step {at}."
                )
            # Ceilings hold for a whole run, over all the processes that have worked on it.
            session.budget.spent = spent_by(self._journal, record.id)
            most = session.budget.ceilings
            self._host.listener.info(
                f"Budget: ${most.usd:g}, {most.tokens:,} tokens, {most.turns:,} turns"
            )
            with self._store.transaction():  # now, so that a cancel cannot lose a denial
                for verdict in verdicts:
                    self._journal.append(verdict)
                record = reopen(session, agent, record)
            return self._finish(agent, record)

    def fork(
        self, run_id: str, at: int, instruction: str | None, result: str | None, *, current: bool
    ) -> RunResult:
        session = self._session
        with run_lock(self._store, fork_id := new_id()):
            parent = load_record(self._journal, run_id)
            require_same_agent(parent, session.agent)
            _check_fork_point(parent, at, result is not None)
            agent = load_again(session, parent, at, needs_its_tools=not current)
            start = replace(start_of_fork(parent, at), result=result)
            if instruction is not None:
                told = Instruction(at, self._host.accept_text(instruction, "instruction"))
                start = replace(start, instructions=(*start.instructions, told))
            if current:
                choices = self._choices_today(agent, parent, at)
                changed: tuple[NewSetup, ...] = (
                    NewSetup(at, set_up_now(session, agent, fork_id, choices, parent.facts)[0]),
                )
            else:
                note_changed_setup(session, agent, parent, at)
                changed = self._with_new_settings(parent, at)
            start = replace(start, setups=(*start.setups, *changed))
            facts = RunFacts(parent.facts.mode, resumes=False)
            return self._finish(agent, open_fork(self._journal, parent, at, fork_id, start, facts))

    def _choices_today(self, agent: LoadedAgent, record: RunRecord, at: int) -> Choices:
        then, has_user = setup_at(record.setups, at), bool(record.opening.user)
        barred = unlisted_tools(agent, self._session.gate, record.facts, has_user=has_user)
        if record.facts.parent_run and (has_user or then.barred):  # its parent chose no new one
            had = {spec.name for spec in then.tools}
            barred = (*then.barred, *(name for name in agent.tools if name not in had))
        return dataclasses.replace(choices_of(record, then), barred=barred)

    def _with_new_settings(self, record: RunRecord, at: int) -> tuple[NewSetup, ...]:
        """The run's set-up with the caller's settings, unless it has those already."""
        setup, given = setup_at(record.setups, at), self._session.settings
        then = setup.settings or Settings()
        if self._journal.matcher().same(as_json(then), as_json(then | given)):
            return ()
        given = (setup.given_settings or Settings()) | given
        return (NewSetup(at, replace(setup, settings=then | given, given_settings=given)),)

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

    def _note_unknown_grants(self, agent: LoadedAgent) -> None:
        """Only a notice: an agent that this one delegates to may have the tool."""
        given = self._session.authority.get("grants")
        for name in as_list(given) if isinstance(given, Sequence) else ():
            if name.partition(":")[0] not in agent.tools:
                hint = suggest(name, list(agent.tools))
                self._host.notice_once(
                    f'"{name}" is granted, but is no tool of {agent.definition.name}. {hint}'
                )

    def _finish(self, agent: LoadedAgent, record: RunRecord) -> RunResult:
        session, made = self._session, []
        try:
            made = self._execute(agent, record).output
        except Paused:
            pass
        except KeyboardInterrupt:
            raise Interrupted(result_of(self._journal, record.id)) from None
        return result_for_caller(session.core, record, session.agent, session.output, made)

    def _execute(self, agent: LoadedAgent, record: RunRecord) -> Run:
        session = self._session
        executor = LiveExecutor(session, agent, partial(self._child, agent))
        run = Run(session.core, record, executor, session.authority.get("deps"))
        try:
            user, anonymous = self._journal.user, record.facts.anonymous
            with acting_as(self._store, user, anonymous=anonymous, vault=run.vault):
                sources = end_run(run, *perform(run, agent.code.handler))
        except Cancelled:
            self._pause(run, pause := interrupted())
            raise pause from None
        except (Paused, KeyboardInterrupt) as stop:
            self._pause(run, stop if isinstance(stop, Paused) else interrupted())
            raise
        except LacksValue as lack:
            self._pause(run, interrupted(str(lack)))
            raise UsageError(f"Run {record.id} cannot go on. {lack}") from None
        except Diverged as difference:
            self._pause(run, interrupted(f"The code differs from the record at {difference}."))
            raise UsageError(
                f"Run {record.id} cannot go on: the code differs from its record at {difference}. "
                f"Restore the code, or fork the run at step {difference.step}."
            ) from None
        for cited in (source.span.citation for source in sources if not source.verified):
            self._host.listener.notice(f"The answer cites {cited}, which this run never read.")
        self._on_end(record)
        return run

    def _pause(self, run: Run, pause: Paused) -> None:
        if self._journal.last_of_run(run.record.id, OutcomeEntry):
            return  # Ctrl-C came just after the outcome was committed
        body = Pause(str(pause), pause.plan, pending=pause.pending)
        entry = PauseEntry(run_id=run.record.id, status="paused", facts=pause.facts, body=body)
        self._journal.append(entry, run.vault)

    def _child(
        self,
        parents_agent: LoadedAgent,
        parent: Run,
        number: int,
        agent_name: str,
        task: str,
        attachments: tuple[Attached, ...],
    ) -> ChildOutput:
        """Its id follows from its place in the parent, so a resumed parent finds it again."""
        step, above = parent.steps.next, parent.record
        run_id = _child_id(above.id, step, number)
        facts = RunFacts(
            "standard",
            above.facts.trial,
            parent_run=above.id,
            parent_step=step,
            depth=above.facts.depth + 1,
            anonymous=above.facts.anonymous,
        )
        if self._journal.with_id(run_id, RunEntry):
            if not (record := load_record(self._journal, run_id)).has_ended:
                agent = load_again(self._session, record)
                self._execute(agent, reopen(self._session, agent, record))
        elif earlier := self._earlier_child(above, step, number):
            if earlier.status == "completed":
                run_id = earlier.id
            else:
                agent = load_again(self._session, earlier)
                self._execute(agent, open_resumption(self._journal, earlier, run_id, facts))
        else:
            agent, inherited = self.load(self._session.find(agent_name)), parent.setup
            start = Start(
                self._host.accept_text(task, "task"),
                parent.start.original_task or parent.start.task,
                correlation_id=parent.start.correlation_id or above.id,
                attachments=attachments,
            )
            settings = inherited.given_settings
            choices = Choices(
                "standard",
                inherited.memory,
                inherited.scope,
                settings=settings,
                is_child=True,
                only=inherited.only,
                barred=barred_in_child(
                    parents_agent, inherited, agent, has_user=bool(above.opening.user)
                ),
            )
            self._execute(agent, open_run(self._session, agent, run_id, facts, start, choices, {}))
        result = result_of(self._journal, run_id)
        if outcome := self._journal.last_of_run(run_id, OutcomeEntry):
            parent.vault.add(outcome.seals)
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
