"""Act on runs that another process may be executing, or was: follow, cancel and recover them."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from agentdb.agents.definition import Agent
from agentdb.core import Core
from agentdb.engine.events import Events, Position
from agentdb.engine.runner import resume_run
from agentdb.engine.session import RecoverOptions, ResumeOptions, Supervisor
from agentdb.engine.shutdown import stop_executing
from agentdb.engine.steps import side_by_side
from agentdb.errors import AgentDBError, RunLockedError, StoreError, UsageError
from agentdb.host.options import check_options
from agentdb.journal.kinds.runs import CancelEntry, ResumeEntry
from agentdb.journal.kinds.steps import SetupEntry
from agentdb.runs.locks import is_being_executed
from agentdb.runs.record import (
    RunRecord,
    family_of,
    last_attempt_of,
    load_record,
    outermost,
    vault_of,
)
from agentdb.runs.result import RunResult, result_for_caller, runs_to_take_up

_LOOK_EVERY_SECONDS = 0.05
_AT_ONCE = 16


def follow_run(
    core: Core, run: str, agent: str | Agent | None, after: str | None, supervisor: Supervisor
) -> RunResult:
    """Send its events until no process is executing it."""
    assert supervisor.emit is not None
    journal, position = core.journal, Position.of(after)
    record = load_record(journal, journal.resolve_run(run))
    own = agent.output if isinstance(agent, Agent) else None
    if record.first_removed(1):  # it was pruned or erased, so only its end is left to tell
        return result_for_caller(journal, record, own)
    events = Events(journal, record, vault_of(journal, record), supervisor.emit, position)
    top = outermost(journal, record.id)
    while is_being_executed(core.store, top) and not journal.has_ended(record.id):
        events.catch_up()
        supervisor.cancel.sleep(_LOOK_EVERY_SECONDS)
    events.catch_up()
    events.finish(result := result_for_caller(journal, load_record(journal, record.id), own))
    return result


def cancel_run(core: Core, run: str) -> RunResult:
    core, opening = core.for_run(run)
    journal = core.journal
    with core.writing(), core.store.transaction():
        record = last_attempt_of(journal, str(opening.id))
        if parent := record.facts.parent_run:
            raise UsageError(f"Run {record.id} is part of run {parent}. Cancel that one.")
        if record.status in ("completed", "failed", "partial"):
            raise UsageError(f"Run {record.id} is {record.status}, so it cannot be cancelled.")
        for id in family_of(journal, record.id):
            if not journal.has_ended(id):
                journal.append(CancelEntry(run_id=id, status="cancelled"))
    stop_executing(record.id)
    return result_for_caller(journal, record, None)


def recover_runs(
    core: Core,
    agents: Sequence[str | Agent],
    options: RecoverOptions,
    supervisor: Supervisor | None = None,
) -> list[RunResult]:
    """The turns of one conversation go on one after the other, and the rest side by side."""
    check_options(options, RecoverOptions)
    journal, supervisor = core.journal, supervisor or Supervisor()
    by_name = {agent if isinstance(agent, str) else agent.name: agent for agent in agents}
    lines: dict[object, list[RunRecord]] = {}
    for id in runs_to_take_up(journal, by_name):
        if not (record := load_record(journal, id)).first_removed():
            conversation = record.start.conversation
            lines.setdefault(
                (record.opening.user, conversation) if conversation else id, []
            ).append(record)

    def go_on_with(records: list[RunRecord]) -> list[RunResult]:
        results = (_recover(core, r, by_name[r.agent], options, supervisor) for r in records)
        return list(filter(None, results))

    parts = [partial(go_on_with, records) for records in lines.values()]
    done = side_by_side(parts, supervisor.cancel, _AT_ONCE) if parts else []
    return [result for results in done for result in results]


def _recover(
    core: Core, record: RunRecord, agent: str | Agent, options: RecoverOptions, by: Supervisor
) -> RunResult | None:
    """None if another process has taken it up, or if it cannot go on here."""
    recorded = (record.last(ResumeEntry) or record.step(0, SetupEntry)).facts.budget
    usual = core.host.config.budget.ceilings
    # The file can lower a ceiling, but not raise one.
    ceilings = {
        f"budget_{name}": min(getattr(recorded or usual, name), getattr(usual, name))
        for name in usual.__struct_fields__
    }
    given = cast(ResumeOptions, {"on_denied": "pause"} | ceilings | options)
    if by.cancel.is_set():
        return None
    try:
        return resume_run(core, record.id, agent, given, by, only_if_interrupted=True)
    except StoreError:
        raise
    except RunLockedError:
        return None
    except AgentDBError as error:
        core.host.listener.notice(f"Run {record.id} was not recovered: {error}")
        return None
