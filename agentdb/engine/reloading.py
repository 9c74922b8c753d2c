"""Before a run goes on: check that the host and the caller still have what it was made of."""

from agentdb.agents.changes import as_set_up_today
from agentdb.agents.definition import Agent
from agentdb.agents.registry import find_agent
from agentdb.agents.setup import LoadedAgent, own_agent_of
from agentdb.engine.session import Session
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal.kinds.runs import PauseEntry, ResumeEntry
from agentdb.journal.kinds.steps import SetupEntry
from agentdb.providers.choice import choose_entries
from agentdb.providers.vendors import LOCAL
from agentdb.runs.record import RunRecord, setup_at


def load_again(
    session: Session, record: RunRecord, at: int | None = None, *, needs_its_tools: bool = True
) -> LoadedAgent:
    if record.first_removed(at):
        raise UsageError(f"Run {record.id} cannot go on: text of its steps has been removed.")
    _require_a_provider(session, record)
    agent = session.load(_agent_of(session, record), record.facts.mode)
    setup = setup_at(record.setups, at or len(record.steps))
    code = "The handler" if agent.is_in_code else "agent.py"
    if bool(agent.code.digest) != bool(setup.handler):
        has = "no longer has" if setup.handler else "did not then have"
        what = (
            f"{record.agent} {has} a handler"
            if agent.is_in_code
            else (f"agent.py of {record.agent} {has} handle_message")
        )
        raise UsageError(f"Run {record.id} cannot go on: {what}.")
    if agent.code.digest != setup.handler:
        session.host.listener.notice(f"{code} of {record.agent} has changed since this run began.")
    missing = [spec.name for spec in setup.tools if spec.name not in agent.tools]
    if missing and needs_its_tools:
        raise UsageError(
            f"Run {record.id} needs the tool {', '.join(missing)}. Pass it in tools=, "
            "give it to the agent, or bring its MCP server back."
        )
    if setup.output and setup.output.is_type and not session.output:
        raise UsageError(f"Run {record.id} was given a type for its answer. Pass it in output=.")
    if (pause := record.last(PauseEntry)) and pause.body:  # before a verdict is spent on them
        session.core.journal.vaults.new(pause.seals).require_key_for(pause.body.pending)
    return agent


def require_same_agent(record: RunRecord, given: str | Agent | None) -> None:
    name = given.name if isinstance(given, Agent) else given
    if name not in (None, record.agent):
        raise UsageError(f"Run {record.id} is one of the agent {record.agent}, and not of {name}.")


def note_changed_setup(session: Session, agent: LoadedAgent, record: RunRecord, at: int) -> None:
    then = setup_at(record.setups, at)
    now = as_set_up_today(session.host, agent, record, then, session.core.journal.matcher())
    if (now.prompt, now.tools) != (then.prompt, then.tools):
        what = "The prompt or the tools"
    elif (now.settings, now.output) != (then.settings, then.output):
        what = "The settings or the output type"
    else:
        return
    session.host.listener.notice(
        f"{what} of {record.agent} have changed since this run began. It goes on with the "
        "recorded ones; a fork with --current uses today's."
    )


def _agent_of(session: Session, record: RunRecord) -> Agent:
    """A folder of the same name must not stand in for an agent in code."""
    if isinstance(given := session.agent, Agent) and given.name == record.agent:
        return given
    if record.setup.in_code:
        raise UsageError(
            f"The agent {record.agent} of run {record.id} is defined in a program. Go on from "
            "there, and pass it as agent=."
        )
    try:
        return own_agent_of(session.host, record) or find_agent(session.host, record.agent)
    except NotFoundError:
        raise UsageError(
            f"Run {record.id} needs the agent {record.agent}, which is not here."
        ) from None


def _require_a_provider(session: Session, record: RunRecord) -> None:
    """`local` must not take over from a real model unasked."""
    provider, model = (record.last(ResumeEntry) or record.step(0, SetupEntry)).facts.primary
    chosen = session.authority.get("provider") or session.host.variable("AGENTDB_PROVIDER")
    if provider != LOCAL and not chosen and choose_entries(session.host)[0].name == LOCAL:
        raise UsageError(
            f"Run {record.id} used {provider} ({model}), and no provider is set up here. "
            "Name one with --provider, even if it is `local`."
        )
