"""Start, resume and fork our own runs: once for each key, and one turn after the other."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType

from msgspec.structs import replace

from agentdb.agents.definition import Agent
from agentdb.agents.registry import choose_agent
from agentdb.agents.setup import Choices
from agentdb.base.attachments import blobs_of
from agentdb.base.cancel import Cancelled
from agentdb.base.records import as_json, as_list
from agentdb.core import Core
from agentdb.engine import lifecycle, preparing
from agentdb.engine.distillation import distil_after
from agentdb.engine.events import Events, Position
from agentdb.engine.executing import begin, finish, require_outside_of, result_in, writing
from agentdb.engine.session import ForkOptions, ResumeOptions, Session, StartOptions, Supervisor
from agentdb.errors import RunLockedError, UsageError
from agentdb.host.options import check_options
from agentdb.journal.kinds.runs import Instruction, RunEntry, RunFacts, Start
from agentdb.journal.kinds.steps import ToolEntry
from agentdb.memory.knowledge import existing_paths, filter_of_run
from agentdb.redact import Audience
from agentdb.runs.keys import id_for_key
from agentdb.runs.locks import run_lock
from agentdb.runs.record import (
    RunRecord,
    load_record,
    outermost,
    resume_point,
    resumption_of,
    vault_of,
)
from agentdb.runs.result import RunResult, can_be_taken_up, spent_on
from agentdb.runs.waiting import Verdicts, call_id
from agentdb.tools.results import ResultWriter
from agentdb.tools.sources import Source

# The conversations whose turn this thread or task is inside of, each with whether it still runs.
_turns: ContextVar[Mapping[str, threading.Event]] = ContextVar(
    "turns", default=MappingProxyType({})
)


def start_run(
    core: Core,
    task: str,
    agent: str | Agent | None,
    options: StartOptions,
    supervisor: Supervisor | None = None,
) -> RunResult:
    check_options(options, StartOptions)
    host, knowledge, given = core.host, core.knowledge, as_list(options.get("sources", ()))
    conversation, correlation = options.get("conversation"), options.get("correlation_id")
    attached = host.accept_attachments(options.get("attachments"))
    start = Start(
        host.accept_text(task, "task"),
        conversation=conversation and host.accept_text(conversation, "conversation's id"),
        correlation_id=correlation and host.accept_text(correlation, "correlation id"),
        attachments=tuple(item for item, _ in attached),
    )
    mode, collection = options.get("mode", "standard"), options.get("collection")
    recalls, facts = memory_of(core, options.get("memory"), RunFacts(mode))
    paths = existing_paths(source for source in given if not isinstance(source, Source))
    session = Session(core, options, agent, supervisor, [s for s in given if isinstance(s, Source)])
    run_id = None
    if (key := options.get("key")) is not None:
        run_id, salt = id_for_key(core.journal, host.accept_text(key, "key"))
        facts = replace(facts, key_salt=salt)
    with writing(session):
        if run_id and (first := _claim(session, run_id, start)):
            result = _result_of_the_first(session, first)
        else:
            chosen = choose_agent(host, agent, start.task, options.get("stage"))
            loaded = session.load(chosen, mode)
            scope = knowledge.refresh(
                paths, memory=recalls, collection=collection or "default", hurried=True
            )
            only = filter_of_run(knowledge, options.get("where"), collection)
            _await_its_turn(session, start)
            choices, blobs = Choices(mode, recalls, scope, only=only), blobs_of(attached)
            result = begin(session, loaded, start, facts, choices, blobs, run_id)
    distil_after(session, result)
    return result


def resume_run(
    core: Core,
    run: str,
    agent: str | Agent | None,
    options: ResumeOptions,
    supervisor: Supervisor | None = None,
    *,
    only_if_interrupted: bool = False,
) -> RunResult:
    check_options(options, ResumeOptions)
    core, run_id = _owner_of(core, run)
    session = Session(core, options, agent, supervisor, options.get("sources", ()))
    core.host.require_within_limit(
        {f"value of `{name}`": options.get(name) for name in ("approve", "deny", "by")}
    )
    session.verdicts = verdicts = Verdicts(
        options.get("approve", ()),
        options.get("deny", ()),
        _as_texts(core, options.get("results") or {}),
        options.get("by"),
    )
    session.needs_only_what_it_calls = bool(verdicts) or only_if_interrupted
    with writing(session):
        run_id = outermost(core.journal, run_id) if verdicts else run_id
        record = _claim_to_resume(session, run_id, only_if_interrupted)
        if record.status in ("completed", "cancelled"):
            core.host.listener.info(f"That run is {record.status} already.")
            result = result_in(session, record)
        else:
            result = _go_on(session, load_record(core.journal, record.id))
    distil_after(session, result)
    return result


def fork_run(
    core: Core,
    run: str,
    at: int,
    agent: str | Agent | None,
    options: ForkOptions,
    supervisor: Supervisor | None = None,
) -> RunResult:
    check_options(options, ForkOptions)
    core, run_id = _owner_of(core, run)
    session = Session(core, options, agent, supervisor, options.get("sources", ()))
    with writing(session):
        fork_id = lifecycle.claim_new_id(core, session.locks)
        parent = load_record(core.journal, run_id)
        preparing.require_same_agent(parent, agent)
        start = replace(lifecycle.start_of_fork(parent, at), result=options.get("result"))
        if start.result is not None and at not in (tool_steps := dict(parent.steps_of(ToolEntry))):
            listed = ", ".join(map(str, tool_steps)) or "none"
            raise UsageError(
                f"Step {at} is no tool call, so it has no result to replace. Tool steps: {listed}."
            )
        is_current = bool(options.get("current"))
        loaded = preparing.load_again(session, parent, at, needs_its_tools=not is_current)
        if (instruction := options.get("instruction")) is not None:
            told = Instruction(at, core.host.accept_text(instruction, "instruction"))
            start = replace(start, instructions=(*start.instructions, told))
        if is_current:
            setups = preparing.setups_of_today(session, loaded, parent, at, fork_id)
        else:
            setups = preparing.setups_to_go_on(session, loaded, parent, at)
        start = replace(start, setups=(*start.setups, *setups))
        _await_its_turn(session, start)
        fork = lifecycle.open_fork(core.journal, parent, at, fork_id, start)
        result = finish(session, loaded, fork)
    distil_after(session, result)
    return result


def memory_of(core: Core, memory: bool | None, facts: RunFacts) -> tuple[bool, RunFacts]:
    """Whether a run recalls. Unless the caller says so, one without a user may be anyone's."""
    is_anonymous = memory is None and core.journal.user is None
    return memory is None or bool(memory), replace(facts, anonymous=is_anonymous)


def _claim(session: Session, run_id: str, start: Start) -> RunRecord | None:
    """Lock the run that has a key, and take its turn. None if that run is still to be opened."""
    core, journal = session.core, session.core.journal

    def first() -> RunRecord | None:
        if not journal.with_id(run_id, RunEntry):
            return None
        record = load_record(journal, run_id)
        if then := record.opening.body:
            given = [start.task, start.conversation, start.attachments]
            had = [then.task, then.conversation, then.attachments]
            restored = vault_of(journal, record).restored(had, Audience.PROGRAM)
            if restored != given and not journal.matcher().same(as_json(had), as_json(given)):
                raise UsageError(f"That key is run {run_id}'s, which has another task.")
        preparing.require_same_agent(record, session.agent)
        return record

    def pass_on_its_events(record: RunRecord | None) -> None:
        if record and session.emit and not record.first_removed(1):
            vault = vault_of(journal, record)
            session.events = session.events or Events(
                journal, record, vault, session.emit, Position()
            )
            session.events.catch_up()

    def wait(seconds: float) -> None:
        if not session.events:
            pass_on_its_events(first())
        else:
            session.events.catch_up()
        _wait(session, seconds)

    require_outside_of(core, run_id)
    while True:
        with ExitStack() as locks:
            locks.enter_context(run_lock(core.store, run_id, wait=wait))
            pass_on_its_events(record := first())
            if record and record.status == "failed" and (later := resumption_of(journal, record)):
                record = lifecycle.latest_attempt(core, locks, later, partial(_wait, session))
            goes_on = record is None or can_be_taken_up(journal, record.id)
            if _keep_in_its_turn(session, locks, _turn_of(core, start) if goes_on else None):
                return record


def _result_of_the_first(session: Session, record: RunRecord) -> RunResult:
    """Of the run that an earlier call with that key began. If it was cut short, it goes on."""
    if can_be_taken_up(session.core.journal, record.id):
        session.needs_only_what_it_calls = True
        return _go_on(session, record)
    return result_in(session, record)


def _as_texts(core: Core, results: object) -> dict[str, str]:
    if not isinstance(results, Mapping):
        raise UsageError("results is a mapping, from the ids of calls to their results.")
    writer = ResultWriter(core.host.config.limits.tool_result_bytes)
    try:
        texts = {id: writer.text_of(result) for id, result in results.items()}
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"A result must be text or JSON: {error}.") from None
    if writer.attachments:
        raise UsageError("A result must be text or JSON, and cannot hold an attachment.")
    return texts


def _claim_to_resume(session: Session, run_id: str, only_if_interrupted: bool) -> RunRecord:
    """Lock the run, record the verdicts, and take its conversation's turn."""
    core = session.core
    if session.verdicts:
        require_outside_of(core, run_id)
    # A decision waits for whoever is executing the run, such as another decision.
    wait_for_run = partial(_wait, session) if session.verdicts else None
    while True:
        with ExitStack() as locks:
            record = lifecycle.latest_attempt(core, locks, run_id, wait_for_run)
            if only_if_interrupted and not can_be_taken_up(core.journal, record.id):
                raise RunLockedError(f"Another process has taken up run {record.id}.")
            preparing.require_same_agent(record, session.agent)
            _record_verdicts(session, record)
            goes_on = record.opening.body and record.status not in ("completed", "cancelled")
            turn = _turn_of(core, record.start) if goes_on else None
            if _keep_in_its_turn(session, locks, turn):
                return record


def _keep_in_its_turn(session: Session, locks: ExitStack, turn: str | None) -> bool:
    """Take the turn and keep a run's locks, or else let go of them and wait for a new try.

    The tools of a turn that is under way may need that run.
    """
    try:
        _take_turn(session, turn, None)
    except RunLockedError:
        locks.close()
        with run_lock(session.core.store, str(turn), wait=partial(_wait, session)):
            return False
    session.locks.enter_context(locks.pop_all())
    return True


def _record_verdicts(session: Session, record: RunRecord) -> None:
    """A denial or a result needs no code, so it holds even if the run cannot go on here."""
    journal = session.core.journal
    entries = session.verdicts.new_entries(journal, record)
    preparing.check_approvals(session, entries)
    with journal.store.transaction() if entries else nullcontext():
        for entry in entries:
            journal.append(entry, vault_of(journal, load_record(journal, str(entry.run_id))))


def _go_on(session: Session, record: RunRecord) -> RunResult:
    core = session.core
    loaded, at = preparing.load_again(session, record), resume_point(record)
    if session.verdicts or record.has_waited_for_a_call:
        session.gate.pause_by_default()
    preparing.note_unknown_grants(session, loaded)
    setups = preparing.setups_to_go_on(session, loaded, record, at)
    if setups and record.status != "failed":
        raise UsageError(
            f"Run {record.id} goes on with the settings that it began with. For others, fork it "
            f"at step {at}."
        )
    _await_its_turn(session, record.start)
    settings = preparing.settings_of(session, loaded)
    record = lifecycle.go_on(core, session.locks, record, settings, setups)
    # Ceilings hold for a whole run, over all the processes that have worked on it.
    session.budget.spent, most = spent_on(core.journal, record.id), session.budget.ceilings
    core.host.listener.info(f"Budget: ${most.usd:g}, {most.tokens:,} tokens, {most.turns:,} turns")
    return finish(session, loaded, record)


def _await_its_turn(session: Session, start: Start) -> None:
    """The turns of one conversation run one after the other, in whichever processes."""
    _take_turn(session, _turn_of(session.core, start), partial(_wait, session))


def _turn_of(core: Core, start: Start) -> str | None:
    """The name of its conversation's lock."""
    if not start.conversation or start.aside:
        return None
    return call_id(core.journal.enrol(), core.host.redactor.text(start.conversation))


def _take_turn(session: Session, name: str | None, wait: Callable[[float], None] | None) -> None:
    if name is None or ((outer := _turns.get().get(name)) and outer.is_set()):
        return  # it has the turn already, or a tool of the turn that is running has begun this one
    session.locks.enter_context(run_lock(session.core.store, name, wait=wait))
    (is_held := threading.Event()).set()
    session.locks.callback(_turns.set, _turns.get())
    session.locks.callback(is_held.clear)
    _turns.set({**_turns.get(), name: is_held})


def _wait(session: Session, seconds: float) -> None:
    try:
        session.cancel.sleep(seconds)
    except Cancelled:
        raise RunLockedError("The call was stopped while it waited for another run.") from None


def _owner_of(core: Core, run: str) -> tuple[Core, str]:
    core, opening = core.for_run(run)
    if opening.facts.program:
        raise UsageError(
            f"Run {opening.id} is a program's. Add its command after --, or use db.record."
        )
    return core, str(opening.id)
