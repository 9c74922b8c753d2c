"""Start, resume and fork runs, and see each through to its end or its pause."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, get_args

from msgspec.structs import replace

from agentdb.agents.code import AgentCode, load_code
from agentdb.agents.registry import Agent, find_agent
from agentdb.base.passages import Span
from agentdb.base.records import new_id
from agentdb.engine.current_setup import has_changed
from agentdb.engine.ending import end_run
from agentdb.engine.live import Live
from agentdb.engine.modes import describe_failure, perform
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.engine.setup import equipped, set_up
from agentdb.errors import NotFoundError, StoreError, UsageError
from agentdb.host.settings_file import suggest
from agentdb.journal.chain import DamagedEntryError
from agentdb.journal.steps import Diverged
from agentdb.providers.choice import choose_entries
from agentdb.providers.vendors import LOCAL
from agentdb.runs.locks import run_lock
from agentdb.runs.payloads import (
    ChildOutput,
    Ending,
    Instruction,
    Mode,
    NewSetup,
    Reading,
    Start,
)
from agentdb.runs.record import RunRecord, load_record, setup_at
from agentdb.runs.result import Interrupted, RunResult, result_of, spent_by
from agentdb.runs.resumption import resume_point, resumption_of
from agentdb.runs.stops import Paused

_FINAL = ("completed", "failed")


class Runner:
    def __init__(self, session: Session, on_end: Callable[[RunRecord], None]) -> None:
        """`on_end` is called for each run that completes or fails, child runs included."""
        self._on_end = on_end
        self._session = session
        self._parts = session.parts
        self._host = session.host
        self._journal = session.parts.journal
        self._code: dict[str, AgentCode] = {}

    def prepare(self, agent: Agent, mode: Mode = "standard") -> Live:
        """Raises for whatever would stop the run at once, before anything is written."""
        if mode not in get_args(Mode):
            raise UsageError(f'"{mode}" is no mode. Use {", ".join(get_args(Mode))}.')
        if agent.name not in self._code:
            self._code[agent.name] = load_code(agent.folder)
        if self._code[agent.name].handler and mode != "standard":
            raise UsageError(f"{agent.name} has its own handle_message, so it has no {mode} mode.")
        self._session.router(agent.model)
        live = equipped(self._session, agent, self._code[agent.name])
        live.start_child = self._child
        return live

    def start(
        self,
        live: Live,
        start: Start,
        mode: Mode,
        *,
        memory: bool,
        scope: Sequence[str],
        **facts: Any,
    ) -> RunResult:
        self._check_grants(live)
        run_id = new_id()
        with run_lock(self._journal.store, run_id):
            return self._finish(live, self._open(live, run_id, start, mode, memory, scope, **facts))

    def resume(self, run_id: str) -> RunResult:
        with ExitStack() as locks:
            record = self._latest_attempt(run_id, locks)
            if record.status == "completed":
                self._host.listener.info("That run is complete already.")
                return result_of(self._journal, record.id)
            if parent := record.opening.facts.get("parent_run"):
                raise UsageError(f"Run {record.id} is part of run {parent}. Resume that one.")
            live = self._prepare_again(record)
            self._check_grants(live)
            if record.status == "failed":
                at, fork_id = resume_point(record), new_id()
                self._host.listener.info(f"That run failed, so this is a fork of it at step {at}.")
                self._note_changed_setup(live, record, at)
                locks.enter_context(run_lock(self._journal.store, fork_id))
                return self._finish(live, self._open_resumption(record, fork_id))
            self._note_changed_setup(live, record, len(record.steps))
            # Ceilings hold for a whole run, over all the processes that have worked on it.
            self._session.budget.spent = spent_by(self._journal, record.id)
            most = self._session.budget.ceilings
            self._host.listener.info(
                f"Budget: ${most.usd:g}, {most.tokens:,} tokens, {most.turns:,} turns"
            )
            return self._finish(live, self._reopen(live, record))

    def fork(
        self, run_id: str, at: int, instruction: str | None, result: str | None, *, current: bool
    ) -> RunResult:
        parent = load_record(self._journal, run_id)
        _check_fork_point(parent, at, result is not None)
        live = self._prepare_again(parent, at, needs_its_tools=not current)
        start = replace(_start_of_fork(parent, at), result=result)
        if instruction is not None:
            told = Instruction(at, self._host.accept_text(instruction, "instruction"))
            start = replace(start, instructions=(*start.instructions, told))
        if current:
            then, code = setup_at(parent.setups, at), self._code[parent.agent]
            now = set_up(live, code, parent.mode, memory=then.memory, scope=then.scope)
            start = replace(start, setups=(*start.setups, NewSetup(at, now)))
        else:
            self._note_changed_setup(live, parent, at)
        fork_id = new_id()
        with run_lock(self._journal.store, fork_id):
            self._open_fork(parent, at, fork_id, start, resumes=False)
            return self._finish(live, load_record(self._journal, fork_id))

    def _latest_attempt(self, run_id: str, locks: ExitStack) -> RunRecord:
        """The run or, if it failed and was resumed, its resumption. It stays locked."""
        while True:
            locks.enter_context(run_lock(self._journal.store, run_id))
            record = load_record(self._journal, run_id)
            later = resumption_of(self._journal, record) if record.status == "failed" else None
            if later is None:
                return record
            self._host.listener.info(f"Run {run_id[:8]} failed, and was resumed as {later[:8]}.")
            run_id = later

    def _open_fork(
        self, parent: RunRecord, at: int, fork_id: str, start: Start, **facts: Any
    ) -> None:
        facts = {"mode": parent.mode, "fork_of": parent.id, "fork_at": at, **facts}
        facts |= _inherited(parent)
        self._journal.append(
            "run", start, id=fork_id, run_id=fork_id, name=parent.agent, facts=facts
        )

    def _open_resumption(self, failed: RunRecord, fork_id: str, **facts: Any) -> RunRecord:
        at, intent = resume_point(failed), failed.last("intent")
        start = _start_of_fork(failed, at)
        start = replace(start, resumed_at=(*start.resumed_at, at))
        with self._journal.store.transaction():
            self._open_fork(failed, at, fork_id, start, resumes=True, **facts)
            if intent and intent.facts["step"] == at:  # that tool may have taken effect
                self._journal.append("intent", run_id=fork_id, name=intent.name, facts=intent.facts)
        return load_record(self._journal, fork_id)

    def _note_changed_setup(self, live: Live, record: RunRecord, at: int) -> None:
        if has_changed(live, self._code[record.agent], record.mode, setup_at(record.setups, at)):
            self._host.listener.notice(
                f"The prompt or the tools of {record.agent} have changed since this run began. It "
                "goes on with the recorded ones; a fork with --current uses today's."
            )

    def _check_grants(self, live: Live) -> None:
        """Only a notice: an agent that this one delegates to may have the tool."""
        given = self._session.options.grants
        for name in (
            [given] if isinstance(given, str) else given if isinstance(given, Sequence) else ()
        ):
            if name not in live.tools:
                hint = suggest(name, list(live.tools))
                self._host.notice_once(
                    f'"{name}" is granted, but is no tool of {live.agent.name}. {hint}'
                )

    def _open(
        self,
        live: Live,
        run_id: str,
        start: Start,
        mode: Mode,
        memory: bool,
        scope: Sequence[str],
        **facts: Any,
    ) -> RunRecord:
        agent, journal = live.agent, self._journal
        setup = set_up(live, self._code[agent.name], mode, memory=memory, scope=scope)
        with journal.store.transaction():
            journal.append(
                "run",
                start,
                id=run_id,
                run_id=run_id,
                name=agent.name,
                facts={"mode": mode, **facts},
            )
            step_facts = {"stage": "setup", **self._settings(live)}
            journal.append(
                "setup", {"output": setup}, run_id=run_id, step=0, status="ok", facts=step_facts
            )
            if start.conversation:
                message = {"role": "user", "content": start.task}
                self._parts.conversations.add(start.conversation, [message], run_id)
        return load_record(journal, run_id)

    def _reopen(self, live: Live, record: RunRecord) -> RunRecord:
        self._journal.append(
            "resume", run_id=record.id, status="running", facts=self._settings(live)
        )
        return load_record(self._journal, record.id)

    def _settings(self, live: Live) -> dict[str, Any]:
        """For the audit trail only. Nothing reads authority back from it."""
        primary = live.router.routes[0]
        return {
            "primary": [primary.provider, primary.model],
            "budget": self._session.budget.ceilings,
        }

    def _prepare_again(
        self, record: RunRecord, at: int | None = None, *, needs_its_tools: bool = True
    ) -> Live:
        """The host must still have what the run was made of."""
        if any(entry.body is None for entry in (record.opening, *record.steps[:at])):
            raise UsageError(f"Run {record.id} cannot go on: text of its steps has been removed.")
        used = (record.last("resume") or record.steps[0]).facts["primary"]
        chosen = self._session.options.provider or self._host.variable("AGENTDB_PROVIDER")
        if used[0] != LOCAL and not chosen and choose_entries(self._host)[0].name == LOCAL:
            raise UsageError(
                f"Run {record.id} used {used[0]} ({used[1]}), and no provider is set up here. "
                "Name one with --provider, even if it is `local`."
            )
        try:
            live = self.prepare(find_agent(self._host, record.agent), record.mode)
        except NotFoundError:
            raise UsageError(
                f"Run {record.id} needs the agent {record.agent}, which is not here."
            ) from None
        code = self._code[record.agent]
        setup = setup_at(record.setups, at or len(record.steps))
        if bool(code.digest) != bool(setup.handler):
            has = "no longer has" if setup.handler else "did not then have"
            raise UsageError(
                f"Run {record.id} cannot go on: agent.py of {record.agent} {has} handle_message."
            )
        if code.digest != setup.handler:
            self._host.listener.notice(
                f"agent.py of {record.agent} has changed since this run began."
            )
        missing = [spec.name for spec in setup.tools if spec.name not in live.tools]
        if missing and needs_its_tools:
            raise UsageError(
                f"Run {record.id} needs the tool {', '.join(missing)}. Pass it in tools=, "
                "put it in the agent's agent.py, or bring its MCP server back."
            )
        return live

    def _finish(self, live: Live, record: RunRecord) -> RunResult:
        try:
            self._execute(live, record)
        except Paused:
            pass
        except KeyboardInterrupt:
            raise Interrupted(result_of(self._journal, record.id)) from None
        self._parts.shelf.index.embed_pending()
        result = result_of(self._journal, record.id)
        return replace(result, answer=self._host.redactor.restore(result.answer))

    def _execute(self, live: Live, record: RunRecord) -> None:
        run = live.run = Run(self._journal, record, live)
        try:
            try:
                ending = Ending(answer=run.clean(perform(run, self._code[record.agent].handler)))
            except (StoreError, DamagedEntryError):
                raise  # the fault is the file's, so the run stays resumable
            except Exception as error:
                ending = Ending(error=run.clean(describe_failure(error)))
            run.require_end_of_record(ending)
            sources = end_run(self._parts, run, ending)
        except (Paused, KeyboardInterrupt) as stop:
            self._pause(
                record, stop if isinstance(stop, Paused) else Paused("interrupt", "Interrupted.")
            )
            raise
        except Diverged as difference:
            self._pause(
                record, Paused("interrupt", f"The code differs from the record at {difference}.")
            )
            raise UsageError(
                f"Run {record.id} cannot go on: the code differs from its record at {difference}. "
                f"Restore the code, or fork the run at step {difference.step}."
            ) from None
        for source in sources:
            if not source.verified:
                cited = Span(source.source, source.start_line, source.end_line).citation
                self._host.listener.notice(f"The answer cites {cited}, which this run never read.")
        self._on_end(record)

    def _pause(self, record: RunRecord, pause: Paused) -> None:
        if load_record(self._journal, record.id).status in _FINAL:
            return  # Ctrl-C came just after the outcome was committed
        body = {"message": str(pause), "flags": pause.flags, "plan": pause.plan}
        self._journal.append(
            "pause", body, run_id=record.id, status="paused", facts={"reason": pause.reason}
        )

    def _child(self, parent: Run, number: int, agent: str, task: str) -> ChildOutput:
        """Its id follows from its place in the parent, so a resumed parent finds it again."""
        step = parent.steps.next
        run_id = _child_id(parent.record.id, step, number)
        depth = parent.record.opening.facts.get("depth", 0) + 1
        facts = {"parent_run": parent.record.id, "parent_step": step, "depth": depth}
        if self._journal.select("id = ?", run_id):
            if (record := load_record(self._journal, run_id)).status not in _FINAL:
                live = self._prepare_again(record)
                self._execute(live, self._reopen(live, record))
        elif earlier := self._earlier_child(parent.record, step, number):
            if earlier.status == "completed":
                run_id = earlier.id
            else:
                live = self._prepare_again(earlier)
                self._execute(live, self._open_resumption(earlier, run_id, **facts))
        else:
            live = self.prepare(find_agent(self._host, agent))
            original = parent.start.original_task or parent.start.task
            correlation = parent.start.correlation_id or parent.record.id
            start = Start(
                self._host.accept_text(task, "task"), original, correlation_id=correlation
            )
            facts |= _inherited(parent.record)
            setup = parent.setup
            self._execute(
                live,
                self._open(live, run_id, start, "standard", setup.memory, setup.scope, **facts),
            )
        result = result_of(self._journal, run_id)
        readings = [
            Reading(Span(source.source, source.start_line, source.end_line), source.entry)
            for source in result.sources
            if source.verified and source.cited
        ]
        return ChildOutput(run_id, result.answer, result.error, tuple(readings))

    def _earlier_child(self, parent: RunRecord, step: int, number: int) -> RunRecord | None:
        """The child that stood at this place in the failed run which `parent` resumes."""
        facts = parent.opening.facts
        while facts.get("resumes") and facts["fork_at"] == step:
            if self._journal.select("id = ?", id := _child_id(facts["fork_of"], step, number)):
                return load_record(self._journal, id)
            facts = self._journal.select("id = ?", facts["fork_of"])[0].facts
        return None


def _child_id(parent_id: str, step: int, number: int) -> str:
    return hashlib.sha256(f"{parent_id} {step} {number}".encode()).hexdigest()[:24]


def _inherited(record: RunRecord) -> dict[str, Any]:
    return {"trial": True} if record.is_trial else {}


def _start_of_fork(parent: RunRecord, at: int) -> Start:
    return replace(
        parent.start,
        instructions=tuple(told for told in parent.start.instructions if told.at <= at),
        setups=tuple(new for new in parent.start.setups if new.at <= at),
        resumed_at=tuple(step for step in parent.start.resumed_at if step <= at),
        result=None,
        # A conversation has one reply to each message, and a completed run has given it.
        aside=parent.start.aside or parent.status == "completed",
    )


def _check_fork_point(parent: RunRecord, at: int, replaces_result: bool) -> None:
    if not 1 <= at <= len(parent.steps):
        raise UsageError(
            f"Run {parent.id} can be forked at steps 1 to {len(parent.steps)}. "
            f"See `agentdb trace {parent.id[:8]}`."
        )
    tool_steps = [number for number, entry in enumerate(parent.steps) if entry.kind == "tool"]
    if replaces_result and at not in tool_steps:
        listed = ", ".join(map(str, tool_steps)) or "none"
        raise UsageError(
            f"Step {at} is no tool call, so it has no result to replace. Tool steps: {listed}."
        )
