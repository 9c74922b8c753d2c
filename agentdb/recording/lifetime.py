"""Write the entries with which a program's run begins, goes on and ends."""

from collections.abc import Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from agentdb.base.records import new_id
from agentdb.core import Core
from agentdb.custody.retention import prune_if_due
from agentdb.engine.ending import end_run
from agentdb.engine.opening import open_fork
from agentdb.engine.run import Run
from agentdb.errors import UsageError
from agentdb.export.exporters import export_ended
from agentdb.host.settings import Ceilings
from agentdb.journal.acting import acting_as
from agentdb.journal.kinds.runs import (
    Ending,
    Pause,
    PauseEntry,
    ResumeEntry,
    RunEntry,
    RunFacts,
    Start,
)
from agentdb.journal.kinds.steps import (
    ModelEntry,
    SettingsFacts,
    Setup,
    SetupEntry,
    SetupStep,
    ToolEntry,
)
from agentdb.observe.alerts import judge_run
from agentdb.recording.playback import open_intents
from agentdb.runs.locks import run_lock
from agentdb.runs.record import LOOP_VERSION, RunRecord, load_record, require_unaltered
from agentdb.runs.resumption import resumption_of
from agentdb.runs.stops import Paused


def load_program(core: Core, run_id: str, before: int | None = None) -> RunRecord:
    record = load_record(core.journal, run_id)
    if not record.facts.program:
        raise UsageError(f"Run {run_id} is no recording of a program, so it takes no command.")
    if lost := record.first_removed(before):
        raise UsageError(f"Run {run_id} needs entry {lost.seq}, whose text has been removed.")
    require_unaltered(core.journal, record)
    return record


def begin(
    core: Core, locks: ExitStack, name: str, task: str, keys: Sequence[str], budget: Ceilings
) -> RunRecord:
    locks.enter_context(run_lock(core.store, id := new_id()))
    start = Start(core.host.accept_text(task, "command"), keys=tuple(keys))
    setup = SetupStep(Setup(LOOP_VERSION, "", {}, (), (), 0, 0, memory=False))
    facts, settings = RunFacts("standard", program=True), SettingsFacts("setup", budget=budget)
    with core.store.transaction():
        opening = RunEntry(id=id, run_id=id, name=name, facts=facts, body=start)
        core.journal.append(opening, core.journal.vaults.new())
        core.journal.append(SetupEntry(run_id=id, step=0, status="ok", facts=settings, body=setup))
    return load_record(core.journal, id)


def go_on(core: Core, locks: ExitStack, run_id: str, budget: Ceilings) -> RunRecord:
    """The run, reopened, or a fork of it if it has failed. One that has completed stays so."""
    locks.enter_context(run_lock(core.store, run_id))
    record, listener = load_program(core, run_id), core.host.listener
    if record.status == "completed":
        return record
    if record.status != "failed":
        settings = SettingsFacts(budget=budget)
        core.journal.append(ResumeEntry(run_id=run_id, status="running", facts=settings))
        return load_record(core.journal, run_id)
    if later := resumption_of(core.journal, record):
        listener.info(f"Run {run_id[:8]} failed, and was resumed as {later[:8]}.")
        return go_on(core, locks, later, budget)
    at = _resume_point(record)
    listener.info(f"That run failed, so this is a fork of it at step {at}.")
    return _branch(core, locks, record, at, resumes=True)


def fork(core: Core, locks: ExitStack, run_id: str, at: int) -> RunRecord:
    parent = load_program(core, run_id, at)
    if not 1 <= at <= len(parent.steps):
        raise UsageError(
            f"Run {run_id} can be forked at steps 1 to {len(parent.steps)}. "
            f"See `agentdb trace {run_id[:8]}`."
        )
    return _branch(core, locks, parent, at, resumes=False)


def pause(core: Core, run_id: str, why: Paused) -> None:
    entry = PauseEntry(run_id=run_id, status="paused", facts=why.facts, body=Pause(str(why)))
    core.journal.append(entry)


def end(core: Core, run_id: str, error: str | None) -> None:
    """Its answer is the last thing that a model said."""
    record = load_record(core.journal, run_id)
    said = (step.message.text for _, step in record.steps_of(ModelEntry) if step.status == "ok")
    answer = next(filter(None, reversed(list(said))), "")
    run = Run(core, record, None)
    run.steps.next = len(record.steps)
    with acting_as(core.store, core.journal.user, vault=run.vault):
        end_run(run, Ending(error=run.vault.text(error)) if error else Ending(answer), None)
    judge_run(core.journal, core.host, record)
    export_ended(core.journal, core.host, record)
    prune_if_due(core.shared.journal, core.host)


def _resume_point(failed: RunRecord) -> int:
    """Before the failed model calls that it ends with, or the function that raised last."""
    at, last = len(failed.steps), failed.steps[-1]
    if isinstance(last, ToolEntry) and (failure := last.payload.output.failure):
        return at - (failure.name != "UnportableError")  # that one has had its effect
    while isinstance(step := failed.steps[at - 1], ModelEntry) and step.status != "ok":
        at -= 1
    return at


def _branch(
    core: Core, locks: ExitStack, parent: RunRecord, at: int, *, resumes: bool
) -> RunRecord:
    locks.enter_context(run_lock(core.store, id := new_id()))
    facts = RunFacts("standard", program=True, resumes=resumes)
    with core.store.transaction():
        open_fork(core.journal, parent, at, id, parent.start, facts)
        for intent in open_intents(parent):  # they may have taken effect
            core.journal.append(replace(intent, id=new_id(), run_id=id))
    return load_record(core.journal, id)
