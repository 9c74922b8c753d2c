"""Give a `Runner` its session, and do what follows a run: alerts, exports, pruning, distilling."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

from agentdb.agents.setup import distiller_agent
from agentdb.custody.retention import prune_if_due
from agentdb.custody.targets import hint_of_users
from agentdb.engine.control import Control
from agentdb.engine.distilling import counts_of
from agentdb.engine.runner import Runner
from agentdb.engine.session import Session
from agentdb.errors import AgentDBError, NotFoundError, UsageError
from agentdb.export.exporters import export_ended
from agentdb.host.authority import Authority
from agentdb.journal.kinds.runs import RunFacts, Start
from agentdb.memory.distilled import unread_messages
from agentdb.observe.alerts import judge_run
from agentdb.providers.vendors import LOCAL
from agentdb.runs.record import RunRecord, load_record
from agentdb.runs.result import RunResult


@contextmanager
def runner_for(session: Session) -> Iterator[Runner]:
    core = session.core

    def on_end(record: RunRecord) -> None:
        judge_run(core.journal, core.host, record)
        export_ended(core.journal, core.host, record)

    with core.writing(embed=True):
        yield Runner(session, on_end)
        prune_if_due(core.shared.journal, core.host)


class Distillation(msgspec.Struct, frozen=True):
    run_id: str | None = None  # None if there was no new message
    status: str = "completed"  # its run's. If not, distilling again goes on where it stopped
    messages: int = 0
    added: int = 0
    replaced: int = 0
    skipped: int = 0  # known already, or not borne out by the messages
    cost_usd: float | None = 0.0
    error: str | None = None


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
    with runner_for(session) as runner:
        agent, facts = runner.load(distiller_agent(host)), RunFacts("standard", distils=how)
        run = runner.start(agent, start, facts, memory=False, scope=())
    counts = counts_of(load_record(core.journal, run.id).steps)
    return Distillation(run.id, run.status, *counts, run.cost_usd, run.error or run.pause_message)


def distil_after(session: Session, run: RunResult) -> None:
    """If the config asks for that. It has a budget of its own, and its failure is not the run's."""
    core, listener = session.core, session.host.listener
    if not (session.host.config.memory.distill and run.status == "completed"):
        return
    record = load_record(core.journal, run.id)
    if record.first_removed(1) or not (record.start.conversation and record.setup.memory):
        return
    authority = Authority(
        provider=session.authority.get("provider"), model=session.authority.get("model")
    )
    try:
        own = Session(core, authority, control=Control(session.cancel))
        problem = distil(own, record.start.conversation, "unasked").error
    except AgentDBError as error:
        problem = str(error)
    if problem:
        listener.notice(f"The conversation's new messages were not distilled: {problem}")
