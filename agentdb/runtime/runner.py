"""Start, resume and fork runs, and see each through to its end or its pause."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from agentdb.config_file import suggest
from agentdb.errors import NotFoundError, StoreError, UsageError
from agentdb.journal.steps import Diverged
from agentdb.passages import Span
from agentdb.providers.choice import choose_entries
from agentdb.providers.vendors import LOCAL
from agentdb.records import new_id
from agentdb.runtime.agents.code import AgentCode, load_code
from agentdb.runtime.agents.registry import Agent, find_agent
from agentdb.runtime.ending import end_run
from agentdb.runtime.live import Live
from agentdb.runtime.modes import describe_failure, perform
from agentdb.runtime.payloads import ChildOutput, Ending, Instruction, Mode, Reading, Start
from agentdb.runtime.record import RunRecord, load_record
from agentdb.runtime.result import Interrupted, RunResult, result_of, spent_by
from agentdb.runtime.run import Run
from agentdb.runtime.run_lock import run_lock
from agentdb.runtime.session import Session
from agentdb.runtime.setup import equipped, set_up
from agentdb.runtime.stops import Paused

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
        with run_lock(self._journal.store, run_id):
            record = load_record(self._journal, run_id)
            if record.status == "completed":
                self._host.listener.info("That run is complete already.")
                return result_of(self._journal, run_id)
            if parent := record.opening.facts.get("parent_run"):
                raise UsageError(f"Run {run_id} is part of run {parent}. Resume that one.")
            if record.status != "failed":
                live = self._prepare_again(record)
                # Ceilings hold for a whole run, over all the processes that have worked on it.
                self._session.budget.spent = spent_by(self._journal, run_id)
                most = self._session.budget.ceilings
                self._host.listener.info(
                    f"Budget: ${most.usd:g}, {most.tokens:,} tokens, {most.turns:,} turns"
                )
                self._check_grants(live)
                return self._finish(live, self._reopen(live, record))
        at = _failed_step(record)
        self._host.listener.info(f"That run failed, so this is a fork of it at step {at}.")
        return self.fork(run_id, at, None, None)

    def fork(self, run_id: str, at: int, instruction: str | None, result: str | None) -> RunResult:
        parent = load_record(self._journal, run_id)
        _check_fork_point(parent, at, result is not None)
        live = self._prepare_again(parent, at)
        instructions = [i for i in parent.start.instructions if i.at <= at]
        if instruction is not None:
            instructions.append(Instruction(at, self._host.accept_text(instruction, "instruction")))
        # A conversation has one reply to each message, and a completed run has given it.
        aside = parent.start.aside or parent.status == "completed"
        start = replace(parent.start, instructions=tuple(instructions), result=result, aside=aside)
        fork_id = new_id()
        facts = {"mode": parent.mode, "fork_of": run_id, "fork_at": at, **_inherited(parent)}
        with run_lock(self._journal.store, fork_id):
            self._journal.append(
                "run", start, id=fork_id, run_id=fork_id, name=parent.agent, facts=facts
            )
            return self._finish(live, load_record(self._journal, fork_id))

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

    def _prepare_again(self, record: RunRecord, at: int | None = None) -> Live:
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
        if bool(code.digest) != bool(record.setup.handler):
            has = "no longer has" if record.setup.handler else "did not then have"
            raise UsageError(
                f"Run {record.id} cannot go on: agent.py of {record.agent} {has} handle_message."
            )
        if code.digest != record.setup.handler:
            self._host.listener.notice(
                f"agent.py of {record.agent} has changed since this run began."
            )
        if missing := [spec.name for spec in record.setup.tools if spec.name not in live.tools]:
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
            except StoreError:
                raise  # nothing more can be written; the run stays resumable
            except Exception as error:
                ending = Ending(error=run.clean(describe_failure(error)))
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
        run_id = hashlib.sha256(f"{parent.record.id} {step} {number}".encode()).hexdigest()[:24]
        if not self._journal.select("id = ?", run_id):
            live = self.prepare(find_agent(self._host, agent))
            original = parent.start.original_task or parent.start.task
            correlation = parent.start.correlation_id or parent.record.id
            start = Start(
                self._host.accept_text(task, "task"), original, correlation_id=correlation
            )
            facts = {
                "parent_run": parent.record.id,
                "parent_step": step,
                **_inherited(parent.record),
            }
            depth = parent.record.opening.facts.get("depth", 0) + 1
            setup = parent.setup
            self._execute(
                live,
                self._open(
                    live, run_id, start, "standard", setup.memory, setup.scope, depth=depth, **facts
                ),
            )
        elif (record := load_record(self._journal, run_id)).status not in _FINAL:
            live = self._prepare_again(record)
            self._execute(live, self._reopen(live, record))
        result = result_of(self._journal, run_id)
        readings = [
            Reading(Span(source.source, source.start_line, source.end_line), source.entry)
            for source in result.sources
            if source.verified and source.cited
        ]
        return ChildOutput(run_id, result.answer, result.error, tuple(readings))


def _inherited(record: RunRecord) -> dict[str, Any]:
    return {"trial": True} if record.is_trial else {}


def _failed_step(record: RunRecord) -> int:
    """The model call that failed or that led to the failure; for an agent's own code, its end."""
    last = record.steps[-1]
    if last.kind == "model" and last.status != "ok":
        return len(record.steps) - 1
    asked = [number for number, entry in enumerate(record.steps) if entry.kind == "model"]
    return asked[-1] if asked and not record.setup.handler else len(record.steps)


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
