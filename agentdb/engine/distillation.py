"""Start the run that draws facts from a conversation, when asked to or after a turn."""

from typing import Literal

import msgspec

from agentdb.agents.setup import Choices, own_agent
from agentdb.engine.distilling import counts_of
from agentdb.engine.executing import begin, writing
from agentdb.engine.session import Session, Supervisor
from agentdb.errors import AgentDBError, NotFoundError, UsageError
from agentdb.host.options import RunOptions
from agentdb.journal.kinds.runs import RunFacts, Start
from agentdb.memory.distilled import unread_messages
from agentdb.providers.vendors import LOCAL
from agentdb.runs.record import load_record
from agentdb.runs.result import RunResult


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
            from agentdb.custody.selection import hint_of_users  # slow to load, for every run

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


def distil_after(session: Session, run: RunResult) -> None:
    """If the config asks for that. It spends the caller's budget, but cannot fail the run."""
    core, options = session.core, session.options
    if not (session.host.config.memory.distill and run.status == "completed" and session.run_id):
        return
    record = load_record(core.journal, run.id)
    if record.first_removed(1) or not (record.start.conversation and record.setup.memory):
        return
    chosen = RunOptions(provider=options.get("provider"), model=options.get("model"))
    try:
        own = Session(core, chosen, supervisor=Supervisor(session.cancel, budget=session.budget))
        problem = distil(own, record.start.conversation, "unasked").error
    except AgentDBError as error:
        problem = str(error)
    if problem:
        core.host.listener.notice(f"The conversation's new messages were not distilled: {problem}")
