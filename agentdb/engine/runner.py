"""Start, resume and fork our own runs, and see each through to its end or its pause."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import Literal

import msgspec
from msgspec.structs import replace

from agentdb.agents.definition import Agent
from agentdb.agents.reach import barred_in_child
from agentdb.agents.registry import choose_agent
from agentdb.agents.setup import Choices, LoadedAgent, own_agent
from agentdb.base.attachments import blobs_of
from agentdb.base.cancel import Cancelled
from agentdb.base.records import Attached, as_list
from agentdb.core import Core
from agentdb.custody.selection import hint_of_users
from agentdb.engine import lifecycle, preparing
from agentdb.engine.distilling import counts_of
from agentdb.engine.loop import perform
from agentdb.engine.modes import program_of
from agentdb.engine.run import Live, Run
from agentdb.engine.session import ForkOptions, ResumeOptions, Session, StartOptions, Supervisor
from agentdb.errors import AgentDBError, NotFoundError, UsageError
from agentdb.host.options import RunOptions, check_options
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.runs import Instruction, OutcomeEntry, RunEntry, RunFacts, Start
from agentdb.journal.kinds.steps import ChildOutput, Reading, ToolEntry
from agentdb.journal.users import acting_as
from agentdb.memory.distilled import unread_messages
from agentdb.memory.knowledge import existing_paths, filter_of_run
from agentdb.providers.vendors import LOCAL
from agentdb.runs.record import RunRecord, load_record, resume_point
from agentdb.runs.result import Interrupted, RunResult, result_for_caller, result_of, spent_by
from agentdb.runs.stops import Diverged, LacksValue, Paused, interrupted
from agentdb.tools.gate import Verdicts
from agentdb.tools.sources import Source

_NO_BLOBS: Blobs = MappingProxyType({})


class Distillation(msgspec.Struct, frozen=True):
    run_id: str | None = None  # None if there was no new message
    status: str = "completed"  # its run's. If not, distilling again goes on where it stopped
    messages: int = 0
    added: int = 0
    replaced: int = 0
    skipped: int = 0  # known already, or not borne out by the messages
    cost_usd: float | None = 0.0
    error: str | None = None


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
    with writing(session):
        loaded = session.load(choose_agent(host, agent, start.task, options.get("stage")), mode)
        scope = knowledge.refresh(paths, memory=recalls, collection=collection or "default")
        only = filter_of_run(knowledge, options.get("where"), collection)
        choices = Choices(mode, recalls, scope, only=only)
        result = begin(session, loaded, start, facts, choices, blobs_of(attached))
    _distil_after(session, result)
    return result


def resume_run(
    core: Core,
    run: str,
    agent: str | Agent | None,
    options: ResumeOptions,
    supervisor: Supervisor | None = None,
) -> RunResult:
    check_options(options, ResumeOptions)
    core, run_id = _owner_of(core, run)
    session = Session(core, options, agent, supervisor, options.get("sources", ()))
    session.verdicts = Verdicts(
        options.get("approve", ()), options.get("deny", ()), options.get("by")
    )
    with writing(session):
        record = lifecycle.latest_attempt(core, session.locks, run_id)
        preparing.require_same_agent(record, agent)
        verdicts = session.verdicts.new_entries(core.journal, record)
        if record.status == "completed":
            core.host.listener.info("That run is complete already.")
            result = _result(session, record)
        else:
            loaded, at = preparing.load_again(session, record), resume_point(record)
            if session.verdicts or record.waits_for_approval:
                session.gate.pause_by_default()
            preparing.note_unknown_grants(session, loaded)
            setups = preparing.setups_to_go_on(session, loaded, record, at)
            if setups and record.status != "failed":
                raise UsageError(
                    f"Run {record.id} goes on with the settings that it began with. For others, "
                    f"fork it at step {at}."
                )
            settings = preparing.settings_of(session, loaded)
            record = lifecycle.go_on(core, session.locks, record, settings, verdicts, setups)
            # Ceilings hold for a whole run, over all the processes that have worked on it.
            session.budget.spent, most = spent_by(core.journal, record.id), session.budget.ceilings
            core.host.listener.info(
                f"Budget: ${most.usd:g}, {most.tokens:,} tokens, {most.turns:,} turns"
            )
            result = _finish(session, loaded, record)
    _distil_after(session, result)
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
        fork = lifecycle.open_fork(core.journal, parent, at, fork_id, start)
        result = _finish(session, loaded, fork)
    _distil_after(session, result)
    return result


def distil(session: Session, conversation: str, how: Literal["asked", "unasked"]) -> Distillation:
    core, host = session.core, session.host
    conversation = host.accept_text(conversation, "conversation's id")
    if not unread_messages(core.knowledge, conversation, core.journal.length() + 1, 1):
        if not core.knowledge.conversations.latest(conversation, 1):
            raise NotFoundError(
                f'There is no conversation "{conversation}".{hint_of_users(core.journal)}'
            )
        return Distillation()
    if session.router(None).routes[0].provider == LOCAL:
        raise UsageError("Distilling needs a language model, and local is none. Add --provider.")
    start = Start("Distil new messages into facts.", distils=conversation)
    facts, choices = RunFacts("standard", distils=how), Choices("standard", False, distils=True)
    with writing(session):
        run = begin(session, session.load(own_agent(host, "distiller")), start, facts, choices)
    counts = counts_of(load_record(core.journal, run.id).steps)
    return Distillation(run.id, run.status, *counts, run.cost_usd, run.error or run.pause_message)


def memory_of(core: Core, memory: bool | None, facts: RunFacts) -> tuple[bool, RunFacts]:
    """Whether a run recalls. Unless the caller says so, one without a user may be anyone's."""
    is_anonymous = memory is None and core.journal.user is None
    return memory is None or bool(memory), replace(facts, anonymous=is_anonymous)


@contextmanager
def writing(session: Session) -> Iterator[None]:
    """Runs begin and go on inside this block."""
    with session.core.writing(embed=True), session.locks:
        yield


def begin(
    session: Session,
    agent: LoadedAgent,
    start: Start,
    facts: RunFacts,
    choices: Choices,
    blobs: Blobs = _NO_BLOBS,
) -> RunResult:
    """A new run, whose agent and sources have been chosen."""
    preparing.note_unknown_grants(session, agent)
    run_id = lifecycle.claim_new_id(session.core, session.locks)
    return _finish(session, agent, _open(session, agent, run_id, facts, start, choices, blobs))


def _open(
    session: Session,
    agent: LoadedAgent,
    run_id: str,
    facts: RunFacts,
    start: Start,
    choices: Choices,
    blobs: Blobs = _NO_BLOBS,
) -> RunRecord:
    core, name = session.core, agent.definition.name
    since = core.journal.length() if callable(agent.definition.instructions) else 0
    setup, reads = preparing.set_up_now(session, agent, run_id, choices, facts)
    settings = replace(preparing.settings_of(session, agent), reads=reads)
    with core.store.transaction():
        if reads and core.journal.was_erased_since(since, reads):
            raise UsageError(f"Text that the instructions of {name} read was erased. Try again.")
        core.journal.attachments.add(blobs)
        opening = RunEntry(id=run_id, name=name, facts=facts, body=start)
        return lifecycle.open_run(core, opening, setup, settings, session.vault)


def _finish(session: Session, agent: LoadedAgent, record: RunRecord) -> RunResult:
    try:
        return _result(session, record, _execute(session, agent, record).output)
    except Paused:
        return _result(session, record)
    except KeyboardInterrupt:
        raise Interrupted(result_of(session.core.journal, record.id)) from None


def _result(session: Session, record: RunRecord, made: Sequence[object] = ()) -> RunResult:
    own = session.agent.output if isinstance(session.agent, Agent) else None
    return result_for_caller(session.core.journal, record, own, session.output, made)


def _execute(session: Session, agent: LoadedAgent, record: RunRecord) -> Run:
    """Raises `Paused` once a pause is in the file."""
    core, live = session.core, Live(session, agent, partial(_child, session, agent))
    run = Run(core, record, live, session.options.get("deps"))
    pause = partial(lifecycle.pause, core.journal, record.id, vault=run.vault)
    try:
        user, anonymous = core.journal.user, record.facts.anonymous
        with acting_as(core.store, user, anonymous=anonymous, vault=run.vault):
            ending, failed_step = perform(run, program_of(record, agent.code.handler))
        lifecycle.end(run, ending, failed_step)
    except Cancelled:
        pause(why := interrupted())
        raise why from None
    except (Paused, KeyboardInterrupt) as stop:
        pause(stop if isinstance(stop, Paused) else interrupted())
        raise
    except LacksValue as lack:
        pause(interrupted(str(lack)))
        raise UsageError(f"Run {record.id} cannot go on. {lack}") from None
    except Diverged as difference:
        pause(interrupted(f"The code differs from the record at {difference}."))
        raise UsageError(
            f"Run {record.id} cannot go on: the code differs from its record at {difference}. "
            f"Restore the code, or fork the run at step {difference.step}."
        ) from None
    return run


def _child(
    session: Session,
    parents_agent: LoadedAgent,
    parent: Run,
    number: int,
    agent_name: str,
    task: str,
    attachments: tuple[Attached, ...],
) -> ChildOutput:
    """Its id follows from its place in the parent, so a resumed parent finds it again."""
    core, journal = session.core, session.core.journal
    step, above, inherited = parent.steps.next, parent.record, parent.setup
    run_id = _child_id(above.id, step, number)
    facts = RunFacts(
        "standard",
        above.facts.trial,
        parent_run=above.id,
        parent_step=step,
        depth=above.facts.depth + 1,
        anonymous=above.facts.anonymous,
    )
    if journal.with_id(run_id, RunEntry):
        if not (record := load_record(journal, run_id)).has_ended:
            agent = preparing.load_again(session, record)
            settings = preparing.settings_of(session, agent)
            _execute(session, agent, lifecycle.go_on(core, session.locks, record, settings))
    elif earlier := _earlier_child(core, above, step, number):
        if earlier.status == "completed":
            run_id = earlier.id
        else:
            agent = preparing.load_again(session, earlier)
            _execute(session, agent, lifecycle.open_resumption(journal, earlier, run_id, facts))
    else:
        agent = session.load(session.find(agent_name))
        start = Start(
            core.host.accept_text(task, "task"),
            parent.start.original_task or parent.start.task,
            correlation_id=parent.start.correlation_id or above.id,
            attachments=attachments,
        )
        has_user = bool(above.opening.user)
        choices = Choices(
            "standard",
            inherited.memory,
            inherited.scope,
            settings=inherited.given_settings,
            is_child=True,
            only=inherited.only,
            barred=barred_in_child(parents_agent, inherited, agent, has_user=has_user),
        )
        _execute(session, agent, _open(session, agent, run_id, facts, start, choices))
    result = result_of(journal, run_id)
    if outcome := journal.last_of_run(run_id, OutcomeEntry):
        parent.vault.add(outcome.seals)
    readings = (Reading(s.span, s.entry) for s in result.sources if s.verified and s.cited)
    return ChildOutput(run_id, result.answer, result.error, tuple(readings))


def _earlier_child(core: Core, parent: RunRecord, step: int, number: int) -> RunRecord | None:
    """The child that stood at this place in the failed run which `parent` resumes."""
    attempt: RunEntry | None = parent.opening
    while attempt and attempt.facts.resumes and attempt.facts.fork_at == step:
        id = _child_id(str(attempt.facts.fork_of), step, number)
        if core.journal.with_id(id, RunEntry):
            return load_record(core.journal, id)
        attempt = core.journal.with_id(attempt.facts.fork_of, RunEntry)
    return None


def _child_id(parent_id: str, step: int, number: int) -> str:
    return hashlib.sha256(f"{parent_id} {step} {number}".encode()).hexdigest()[:24]


def _owner_of(core: Core, run: str) -> tuple[Core, str]:
    core, opening = core.for_run(run)
    if opening.facts.program:
        raise UsageError(
            f"Run {opening.id} is a program's. Add its command after --, or use db.record."
        )
    return core, str(opening.id)


def _distil_after(session: Session, run: RunResult) -> None:
    """If the config asks for that. It has a budget of its own, and its failure is not the run's."""
    core, options = session.core, session.options
    if not (session.host.config.memory.distill and run.status == "completed"):
        return
    record = load_record(core.journal, run.id)
    if record.first_removed(1) or not (record.start.conversation and record.setup.memory):
        return
    chosen = RunOptions(provider=options.get("provider"), model=options.get("model"))
    try:
        own = Session(core, chosen, supervisor=Supervisor(session.cancel))
        problem = distil(own, record.start.conversation, "unasked").error
    except AgentDBError as error:
        problem = str(error)
    if problem:
        core.host.listener.notice(f"The conversation's new messages were not distilled: {problem}")
