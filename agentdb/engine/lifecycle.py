"""A run's life, for our own runs and other programs' alike: open, go on, fork, pause and end.

Each function that begins or goes on with a run returns its record. `locks` then holds that run's
lock, so that no other process executes it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from agentdb.base.records import new_id
from agentdb.core import Core
from agentdb.custody.retention import prune_if_due
from agentdb.engine.ending import commit_ending
from agentdb.engine.run import Run
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import (
    Ending,
    NewSetup,
    Pause,
    PauseEntry,
    ResumeEntry,
    RunEntry,
    RunFacts,
    Start,
)
from agentdb.journal.kinds.steps import SettingsFacts, Setup, SetupEntry, SetupStep, ToolEntry
from agentdb.journal.users import acting_as
from agentdb.observe.alerts import judge_run
from agentdb.observe.exporters import export_ended
from agentdb.redact import Vault
from agentdb.runs.locks import run_lock
from agentdb.runs.record import RunRecord, load_record, resume_point, resumption_of, vault_of
from agentdb.runs.stops import Paused


def claim_new_id(core: Core, locks: ExitStack) -> str:
    locks.enter_context(run_lock(core.store, run_id := new_id()))
    return run_id


def open_run(
    core: Core, opening: RunEntry, setup: Setup, settings: SettingsFacts, vault: Vault
) -> RunRecord:
    journal, run_id, start = core.journal, str(opening.id), opening.payload
    with core.store.transaction(), acting_as(core.store, journal.user, vault=vault):
        if start.conversation:  # the task may repeat a credential
            most = core.host.config.memory.history_messages
            latest = core.knowledge.conversations.latest(start.conversation, most)
            for earlier in journal.fetch(latest):
                vault.add(earlier.seals)
        opening = journal.append(replace(opening, run_id=run_id), vault)
        facts, body = replace(settings, stage="setup"), SetupStep(setup)
        first = journal.append(
            SetupEntry(run_id=run_id, step=0, status="ok", facts=facts, body=body), vault
        )
        if start.conversation:
            message = {"role": "user", "content": start.task, "attachments": start.attachments}
            core.knowledge.conversations.add(start.conversation, [message], run_id)
    return (
        load_record(journal, run_id) if start.conversation else RunRecord(opening, [first], [], {})
    )


def latest_attempt(
    core: Core, locks: ExitStack, run_id: str, wait: Callable[[float], None] | None = None
) -> RunRecord:
    """The run to go on with: this one or, if it failed and was resumed, its resumption."""
    while True:
        locks.enter_context(run_lock(core.store, run_id, wait=wait))
        record = load_record(core.journal, run_id)
        later = resumption_of(core.journal, record) if record.status == "failed" else None
        if later is None:
            break
        core.host.listener.info(f"Run {run_id[:8]} failed, and was resumed as {later[:8]}.")
        run_id = later
    if record.status != "completed" and (parent := record.facts.parent_run):
        raise UsageError(f"Run {record.id} is part of run {parent}. Resume that one.")
    if record.status == "partial":
        raise UsageError(
            f"This file has only the start of run {record.id}, so going on could repeat what it "
            "did later. Fork it, or merge the file that it came from."
        )
    return record


def go_on(
    core: Core,
    locks: ExitStack,
    record: RunRecord,
    settings: SettingsFacts,
    setups: Sequence[NewSetup] = (),
) -> RunRecord:
    """A run that has not completed. A failed one is final, so a fork of it goes on."""
    if record.status == "failed":
        at = resume_point(record)
        core.host.listener.info(f"That run failed, so this is a fork of it at step {at}.")
        return open_resumption(core.journal, record, claim_new_id(core, locks), setups=setups)
    with core.store.transaction():
        if core.journal.has_ended(record.id):
            raise UsageError(f"Run {record.id} has been cancelled.")
        core.journal.append(ResumeEntry(run_id=record.id, status="running", facts=settings))
    return load_record(core.journal, record.id)


def open_resumption(
    journal: Journal,
    failed: RunRecord,
    run_id: str,
    facts: RunFacts | None = None,
    setups: Sequence[NewSetup] = (),
) -> RunRecord:
    """`facts` are given for a child run, which has a new parent."""
    at = resume_point(failed)
    start = start_of_fork(failed, at)
    start = replace(start, resumed_at=(*start.resumed_at, at), setups=(*start.setups, *setups))
    facts = replace(facts or RunFacts(failed.facts.mode), resumes=True)
    return open_fork(journal, failed, at, run_id, start, facts)


def start_of_fork(parent: RunRecord, at: int) -> Start:
    if not 1 <= at <= len(parent.steps):
        raise UsageError(
            f"Run {parent.id} can be forked at steps 1 to {len(parent.steps)}. "
            f"See `agentdb trace {parent.id[:8]}`."
        )
    parent.require_text(at)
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
    journal: Journal,
    parent: RunRecord,
    at: int,
    run_id: str,
    start: Start,
    facts: RunFacts | None = None,
) -> RunRecord:
    facts = replace(
        facts or RunFacts(parent.facts.mode, resumes=False),
        trial=parent.facts.trial,
        distils=parent.facts.distils,
        program=parent.facts.program,
        anonymous=parent.facts.anonymous,
        fork_of=parent.id,
        fork_at=at,
    )
    # Tools of the reply at which it forks may have taken effect, and so may any of a program's.
    is_last_reply = all(isinstance(step, ToolEntry) for step in parent.steps[at:])
    intents = (
        parent.open_intents(at if facts.resumes else None) if is_last_reply or facts.program else ()
    )
    with journal.store.transaction():
        inherited = [entry.seq for entry in (parent.opening, *parent.steps[:at])]
        if journal.was_erased_since(parent.opening.seq, inherited):
            raise UsageError(f"Run {parent.id} cannot go on: text of its steps has been removed.")
        opening = RunEntry(id=run_id, run_id=run_id, name=parent.agent, facts=facts, body=start)
        journal.append(opening, vault_of(journal, parent))
        for intent in intents:
            journal.append(replace(intent, id=intent.id and new_id(), run_id=run_id))
    return load_record(journal, run_id)


def pause(journal: Journal, run_id: str, why: Paused, vault: Vault) -> None:
    body = Pause(str(why), why.plan, pending=why.pending)
    entry = PauseEntry(run_id=run_id, status="paused", facts=why.facts, body=body)
    with journal.store.transaction():
        if not journal.has_ended(run_id):  # it was cancelled, or Ctrl-C came just after its end
            journal.append(entry, vault)


def end(run: Run, ending: Ending, failed_step: int | None = None) -> None:
    """Commit its end, and do what follows: alerts, exports and pruning."""
    core, record = run.core, run.record
    with acting_as(core.store, core.journal.user, vault=run.vault):
        sources = commit_ending(run, ending, failed_step)
    for cited in (s.span.citation for s in sources if not (s.verified or record.facts.program)):
        core.host.listener.notice(f"The answer cites {cited}, which this run never read.")
    judge_run(core.journal, core.host, record)
    export_ended(core.journal, core.host, record)
    if not record.facts.parent_run:
        prune_if_due(core.shared.journal, core.host)
