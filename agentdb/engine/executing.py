"""See one of our own runs, and its children, through to its end or its pause."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType

from msgspec.structs import replace

from agentdb.agents.definition import Agent
from agentdb.agents.reach import barred_in_child
from agentdb.agents.registry import find_agent
from agentdb.agents.setup import Choices, LoadedAgent
from agentdb.base.cancel import Cancelled
from agentdb.base.records import Attached
from agentdb.core import Core
from agentdb.engine import lifecycle, preparing
from agentdb.engine.events import Events
from agentdb.engine.loop import perform
from agentdb.engine.modes import program_of
from agentdb.engine.run import Live, Run
from agentdb.engine.session import Session
from agentdb.engine.shutdown import Execution
from agentdb.errors import UsageError
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.runs import NewSetup, OutcomeEntry, RunEntry, RunFacts, Start
from agentdb.journal.kinds.steps import ChildOutput, Reading
from agentdb.journal.users import acting_as
from agentdb.runs.record import RunRecord, attempts_of, load_record
from agentdb.runs.result import Interrupted, RunResult, result_for_caller, result_of
from agentdb.runs.stops import Diverged, LacksValue, Paused, interrupted

_NO_BLOBS: Blobs = MappingProxyType({})
# The calls that this thread or task is inside of. A task that outlives one finds its list empty.
_sessions: ContextVar[tuple[list[Session], ...]] = ContextVar("sessions", default=())


@contextmanager
def writing(session: Session) -> Iterator[None]:
    """Runs begin and go on inside this block."""
    execution = Execution(session.core, session.cancel, session, threading.get_ident())
    execution.begin()
    outer, own = _sessions.get(), [session]
    _sessions.set((*outer, own))
    try:
        with session.core.writing(embed_later=True), session.locks:
            try:
                session.locks.enter_context(session.supervisor.cancel.waking(session.cancel.set))
            except Cancelled:
                session.cancel.set()
            yield
    finally:
        own.clear()
        _sessions.set(outer)
        execution.end()


def require_outside_of(core: Core, run_id: str) -> None:
    """Before waiting for a run: neither it nor its resumption is what has made this call."""
    for session in (session for some in _sessions.get() for session in some[:]):
        is_here = session.run_id and session.core.store.identity == core.store.identity
        attempts = attempts_of(core.journal, str(session.run_id)) if is_here else []
        if any(attempt.id == run_id for attempt in attempts):
            raise UsageError(
                f"This call comes from inside run {run_id}, which would wait for itself. "
                "A run that a tool starts needs a key of its own."
            )


def begin(
    session: Session,
    agent: LoadedAgent,
    start: Start,
    facts: RunFacts,
    choices: Choices,
    blobs: Blobs = _NO_BLOBS,
    run_id: str | None = None,
) -> RunResult:
    """A new run, whose agent and sources have been chosen. `run_id` is one that it has claimed."""
    preparing.note_unknown_grants(session, agent)
    run_id = run_id or lifecycle.claim_new_id(session.core, session.locks)
    return finish(session, agent, _open(session, agent, run_id, facts, start, choices, blobs))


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


def finish(session: Session, agent: LoadedAgent, record: RunRecord) -> RunResult:
    session.run_id = record.id
    if session.emit:
        session.events = Events(session.core.journal, record, session.vault, session.emit)
    try:
        return result_in(session, record, _execute(session, agent, record).output)
    except Paused:
        return result_in(session, record)
    except KeyboardInterrupt:
        raise Interrupted(result_of(session.core.journal, record.id)) from None


def result_in(session: Session, record: RunRecord, made: Sequence[object] = ()) -> RunResult:
    own = session.agent.output if isinstance(session.agent, Agent) else None
    journal = session.core.journal
    result = result_for_caller(journal, record, own, session.output, made)
    if session.emit and not record.first_removed(1):
        (session.events or Events(journal, record, session.vault, session.emit)).finish(result)
    return result


def _execute(session: Session, agent: LoadedAgent, record: RunRecord) -> Run:
    """Raises `Paused` once a pause is in the file."""
    core, events = session.core, None if record.facts.parent_run else session.events
    live = Live(session, agent, partial(_child, session, agent), events)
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

    def choices_for(agent: LoadedAgent) -> Choices:
        has_user = bool(above.opening.user)
        return Choices(
            "standard",
            inherited.memory,
            inherited.scope,
            settings=inherited.given_settings,
            is_child=True,
            only=inherited.only,
            barred=barred_in_child(parents_agent, inherited, agent, has_user=has_user),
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
            # A fork that is set up anew here passes that on, from the child's next step.
            is_anew = not earlier.has_ended and any(new.at == step for new in parent.start.setups)
            agent, setups = preparing.load_again(session, earlier, needs_its_tools=not is_anew), []
            if is_anew:
                setup, _ = preparing.set_up_now(session, agent, run_id, choices_for(agent), facts)
                setups.append(NewSetup(len(earlier.steps), setup))
            _execute(session, agent, _go_on_from(core, earlier, run_id, facts, setups))
    else:
        agent = session.load(session.in_code(agent_name) or find_agent(core.host, agent_name))
        start = Start(
            core.host.accept_text(task, "task"),
            parent.start.original_task or parent.start.task,
            correlation_id=parent.start.correlation_id or above.id,
            attachments=attachments,
        )
        _execute(session, agent, _open(session, agent, run_id, facts, start, choices_for(agent)))
    result = result_of(journal, run_id)
    if outcome := journal.last_of_run(run_id, OutcomeEntry):
        parent.vault.add(outcome.seals)
    readings = (Reading(s.span, s.entry) for s in result.sources if s.verified and s.cited)
    return ChildOutput(run_id, result.answer, result.error, tuple(readings))


def _earlier_child(core: Core, parent: RunRecord, step: int, number: int) -> RunRecord | None:
    """The child to go on from, which stood at this place in the run that `parent` forks.

    A fork starts its own, unless that one is unfinished: its waiting calls must not pass for new.
    """
    attempt: RunEntry | None = parent.opening
    resumes = True
    while attempt and attempt.facts.fork_at == step:
        resumes = resumes and bool(attempt.facts.resumes)
        id = _child_id(str(attempt.facts.fork_of), step, number)
        if core.journal.with_id(id, RunEntry):
            child = load_record(core.journal, id)
            is_unfinished = not (child.has_ended or child.first_removed())
            return child if resumes or is_unfinished else None
        attempt = core.journal.with_id(attempt.facts.fork_of, RunEntry)
    return None


def _go_on_from(
    core: Core, child: RunRecord, run_id: str, facts: RunFacts, setups: Sequence[NewSetup]
) -> RunRecord:
    if child.status == "failed":
        return lifecycle.open_resumption(core.journal, child, run_id, facts)
    at, facts = len(child.steps), replace(facts, resumes=False)
    start = lifecycle.start_of_fork(child, at)
    start = replace(start, setups=(*start.setups, *setups))
    return lifecycle.open_fork(core.journal, child, at, run_id, start, facts)


def _child_id(parent_id: str, step: int, number: int) -> str:
    return hashlib.sha256(f"{parent_id} {step} {number}".encode()).hexdigest()[:24]
