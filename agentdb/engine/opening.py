"""Write the entries with which a run begins or goes on. Each function returns the run's record."""

import dataclasses
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from agentdb.agents.reach import unlisted_tools
from agentdb.agents.setup import Choices, LoadedAgent, set_up
from agentdb.base.shapes import with_root_inlined
from agentdb.engine.session import Session, instructions_of
from agentdb.errors import UsageError
from agentdb.host.model_settings import Settings
from agentdb.journal import Journal
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.runs import IntentEntry, NewSetup, ResumeEntry, RunEntry, RunFacts, Start
from agentdb.journal.kinds.steps import (
    Output,
    SettingsFacts,
    Setup,
    SetupEntry,
    SetupStep,
    ToolEntry,
)
from agentdb.runs.record import RunRecord, load_record
from agentdb.runs.resumption import resume_point


def open_run(
    session: Session,
    agent: LoadedAgent,
    run_id: str,
    facts: RunFacts,
    start: Start,
    choices: Choices,
    blobs: Blobs,
) -> RunRecord:
    core, name = session.core, agent.definition.name
    since = core.journal.length() if callable(agent.definition.instructions) else 0
    has_user = core.journal.user is not None
    unlisted = unlisted_tools(agent, session.gate, facts, has_user=has_user)
    choices = dataclasses.replace(choices, barred=(*choices.barred, *unlisted))
    setup, reads = set_up_now(session, agent, run_id, choices, facts)
    settings = replace(_settings(session, agent), stage="setup", reads=reads)
    with core.store.transaction():
        if reads and core.journal.was_erased_since(since, reads):
            raise UsageError(f"Text that the instructions of {name} read was erased. Try again.")
        core.journal.attachments.add(blobs)
        opening = RunEntry(id=run_id, run_id=run_id, name=name, facts=facts, body=start)
        core.journal.append(opening, core.journal.vaults.current())
        core.journal.append(
            SetupEntry(run_id=run_id, step=0, status="ok", facts=settings, body=SetupStep(setup))
        )
        if start.conversation:
            message = {"role": "user", "content": start.task, "attachments": start.attachments}
            core.knowledge.conversations.add(start.conversation, [message], run_id)
    return load_record(core.journal, run_id)


def set_up_now(
    session: Session, agent: LoadedAgent, run_id: str, choices: Choices, facts: RunFacts
) -> tuple[Setup, tuple[int, ...]]:
    """With what the caller and the host give. Also returns what its instructions have read."""
    definition = agent.definition
    text, reads = instructions_of(
        session.core,
        definition,
        session.context(run_id),
        session.awaiter,
        anonymous=facts.anonymous,
    )
    output = choices.output
    if session.output:
        schema, limits = with_root_inlined(session.output.schema), session.host.config.limits
        is_type = not isinstance(session.authority.get("output"), Mapping)
        output = Output(schema, limits.output_retries, given=True, is_type=is_type)
    choices = dataclasses.replace(
        choices,
        instructions=text,
        settings=(choices.settings or Settings()) | session.settings,
        provider_settings=session.router(definition.model).routes[0].settings,
        output=output,
    )
    return set_up(session.host, agent, choices), reads


def reopen(session: Session, agent: LoadedAgent, record: RunRecord) -> RunRecord:
    journal = session.core.journal
    journal.append(ResumeEntry(run_id=record.id, status="running", facts=_settings(session, agent)))
    return load_record(journal, record.id)


def start_of_fork(parent: RunRecord, at: int) -> Start:
    return replace(
        parent.start,
        instructions=tuple(told for told in parent.start.instructions if told.at <= at),
        setups=tuple(new for new in parent.start.setups if new.at <= at),
        resumed_at=tuple(step for step in parent.start.resumed_at if step <= at),
        result=None,
        # A conversation has one reply to each message, and a completed run has given it.
        aside=parent.start.aside or parent.status == "completed",
    )


def open_fork(
    journal: Journal, parent: RunRecord, at: int, run_id: str, start: Start, facts: RunFacts
) -> RunRecord:
    facts = replace(
        facts,
        trial=parent.facts.trial,
        distils=parent.facts.distils,
        anonymous=parent.facts.anonymous,
        fork_of=parent.id,
        fork_at=at,
    )
    # Tools of the reply at which it forks may have taken effect.
    is_last_reply = all(isinstance(step, ToolEntry) for step in parent.steps[at:])
    intents = parent.open_intents().values() if is_last_reply else ()
    with journal.store.transaction():
        inherited = [entry.seq for entry in (parent.opening, *parent.steps[:at])]
        if journal.was_erased_since(parent.opening.seq, inherited):
            raise UsageError(f"Run {parent.id} cannot go on: text of its steps has been removed.")
        opening = RunEntry(id=run_id, run_id=run_id, name=parent.agent, facts=facts, body=start)
        journal.append(replace(opening, seals=parent.opening.seals))
        for intent in intents:
            journal.append(IntentEntry(run_id=run_id, name=intent.name, facts=intent.facts))
    return load_record(journal, run_id)


def open_resumption(
    journal: Journal,
    failed: RunRecord,
    run_id: str,
    facts: RunFacts,
    setups: Sequence[NewSetup] = (),
) -> RunRecord:
    at = resume_point(failed)
    start = start_of_fork(failed, at)
    start = replace(start, resumed_at=(*start.resumed_at, at), setups=(*start.setups, *setups))
    return open_fork(journal, failed, at, run_id, start, replace(facts, resumes=True))


def _settings(session: Session, agent: LoadedAgent) -> SettingsFacts:
    primary = session.router(agent.definition.model).routes[0]
    return SettingsFacts(primary=(primary.provider, primary.model), budget=session.budget.ceilings)
