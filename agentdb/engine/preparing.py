"""Gather what a run is made of, and check before it goes on that all of that is still here."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from agentdb.agents.changes import as_set_up_today, choices_of
from agentdb.agents.definition import Agent
from agentdb.agents.reach import unlisted_tools
from agentdb.agents.registry import find_agent
from agentdb.agents.setup import Choices, LoadedAgent, own_agent_of, set_up
from agentdb.base.coroutines import Awaiter
from agentdb.base.records import as_json, as_list
from agentdb.base.shapes import with_root_inlined
from agentdb.core import Core
from agentdb.engine.session import Session
from agentdb.errors import NotFoundError, UsageError
from agentdb.host.settings import Settings, suggest
from agentdb.journal.kinds.runs import NewSetup, PauseEntry, ResumeEntry, RunFacts, VerdictEntry
from agentdb.journal.kinds.steps import Output, SettingsFacts, Setup, SetupEntry
from agentdb.journal.users import acting_as
from agentdb.providers.choice import choose_entries
from agentdb.providers.scripted import SCRIPTED
from agentdb.providers.vendors import LOCAL
from agentdb.redact import Vault
from agentdb.runs.record import RunRecord, load_record, outermost, setup_at
from agentdb.tools.definition import ToolError
from agentdb.tools.parameters import ToolContext


def set_up_now(
    session: Session, agent: LoadedAgent, run_id: str, choices: Choices, facts: RunFacts
) -> tuple[Setup, tuple[int, ...]]:
    """With what the caller and the host give. Also returns what its instructions have read."""
    core, definition, output = session.core, agent.definition, choices.output
    context = ToolContext(session.options.get("deps"), core.journal.user, run_id, "", core.face())
    text, reads = instructions_of(core, definition, context, session.awaiter, facts, session.vault)
    if session.output:
        schema, limits = with_root_inlined(session.output.schema), session.host.config.limits
        is_type = not isinstance(session.options.get("output"), Mapping)
        output = Output(schema, limits.output_retries, given=True, is_type=is_type)
    unlisted = unlisted_tools(agent, session.gate, facts, has_user=core.journal.user is not None)
    choices = dataclasses.replace(
        choices,
        instructions=text,
        settings=(choices.settings or Settings()) | session.settings,
        provider_settings=session.router(definition.model).routes[0].settings,
        output=output,
        barred=(*choices.barred, *unlisted),
    )
    return set_up(session.host, agent, choices), reads


def instructions_of(
    core: Core, agent: Agent, context: ToolContext, awaiter: Awaiter, facts: RunFacts, vault: Vault
) -> tuple[str | None, tuple[int, ...]]:
    """What the agent's function gives, if it has one, and the entries that this read."""
    if isinstance(function := agent.instructions, str):
        return None, ()
    with (
        acting_as(core.store, core.journal.user, anonymous=facts.anonymous, vault=vault),
        core.journal.on_behalf_of(None) as reads,
    ):
        text = awaiter.resolve(
            function(context) if inspect.signature(function).parameters else function()
        )
    if not isinstance(text, str):
        raise UsageError(
            f"The instructions of {agent.name} must be text, not {type(text).__name__}."
        )
    return text, tuple(sorted(reads))


def settings_of(session: Session, agent: LoadedAgent) -> SettingsFacts:
    primary = session.router(agent.definition.model).routes[0]
    return SettingsFacts(
        primary=(primary.provider, primary.model),
        budget=session.budget.ceilings,
        named=tuple(n for n in ("provider", "model") if isinstance(session.options.get(n), str)),
    )


def note_unknown_grants(session: Session, agent: LoadedAgent) -> None:
    """Only a notice: an agent that this one delegates to may have the tool."""
    given = session.options.get("grants")
    for name in as_list(given) if isinstance(given, Sequence) else ():
        if name.partition(":")[0] not in agent.tools:
            hint = suggest(name, list(agent.tools))
            session.host.notice_once(
                f'"{name}" is granted, but is no tool of {agent.definition.name}. {hint}'
            )


def setups_to_go_on(
    session: Session, agent: LoadedAgent, record: RunRecord, at: int
) -> tuple[NewSetup, ...]:
    """The recorded set-up with the caller's settings, unless it has those already."""
    _note_changed_setup(session, agent, record, at)
    setup, given = setup_at(record.setups, at), session.settings
    then = setup.settings or Settings()
    if session.core.journal.matcher().same(as_json(then), as_json(then | given)):
        return ()
    all_given = (setup.given_settings or Settings()) | given
    return (NewSetup(at, replace(setup, settings=then | all_given, given_settings=all_given)),)


def setups_of_today(
    session: Session, agent: LoadedAgent, record: RunRecord, at: int, fork_id: str
) -> tuple[NewSetup, ...]:
    then, barred = setup_at(record.setups, at), tuple[str, ...]()
    if record.facts.parent_run and (record.opening.user or then.barred):
        had = {spec.name for spec in then.tools}  # its parent chose no other
        barred = (*then.barred, *(name for name in agent.tools if name not in had))
    choices = dataclasses.replace(choices_of(record, then), barred=barred)
    return (NewSetup(at, set_up_now(session, agent, fork_id, choices, record.facts)[0]),)


def load_again(
    session: Session, record: RunRecord, at: int | None = None, *, needs_its_tools: bool = True
) -> LoadedAgent:
    record.require_text(at)
    _require_a_provider(session, record)
    agent = session.load(_agent_of(session, record), record.facts.mode)
    setup = setup_at(record.setups, at or len(record.steps))
    if bool(agent.code.digest) != bool(setup.handler):
        has = "no longer has" if setup.handler else "did not then have"
        raise UsageError(f"Run {record.id} cannot go on: {record.agent} {has} a handler.")
    if agent.code.digest != setup.handler:
        session.host.listener.notice(
            f"The code of {record.agent} has changed since this run began."
        )
    missing = [spec.name for spec in setup.tools if spec.name not in agent.tools]
    if session.needs_only_what_it_calls:
        if given := ", ".join(name for name in missing if name in setup.given):
            session.host.notice_once(f"Run {record.id} goes on without {given}. See tools=.")
        missing = []
    elif not agent.definition.folder:  # its program may have dropped one. A caller may forget one
        missing = [name for name in missing if name in setup.given or "__" in name]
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


def check_approvals(session: Session, verdicts: Sequence[VerdictEntry]) -> None:
    """Before one is recorded: its tool is here, and takes the arguments that it was given."""
    journal = session.core.journal
    for verdict in (each for each in verdicts if each.status == "approved"):
        record = load_record(journal, str(verdict.run_id))
        if record.facts.parent_run:  # the agent to ask the caller for is the outermost
            _agent_of(session, load_record(journal, outermost(journal, record.id)))
        if (tool := load_again(session, record).tools.get(str(verdict.name))) is None:
            raise UsageError(
                f"Run {record.id} needs the tool {verdict.name}. Pass it in tools=, give it to the "
                "agent, or deny the call."
            )
        if (edit := verdict.payload.arguments) is not None:
            try:
                tool.parse(edit)
            except ToolError as error:
                raise UsageError(f"{error}. Nothing was approved.") from None


def require_same_agent(record: RunRecord, given: str | Agent | None) -> None:
    name = given.name if isinstance(given, Agent) else given
    if name not in (None, record.agent):
        raise UsageError(f"Run {record.id} is one of the agent {record.agent}, and not of {name}.")


def _note_changed_setup(session: Session, agent: LoadedAgent, record: RunRecord, at: int) -> None:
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
    if known := session.in_code(record.agent) or own_agent_of(session.host, record):
        return known
    if record.setup.in_code:
        raise UsageError(
            f"The agent {record.agent} of run {record.id} is defined in a program. Go on from "
            "there, and pass it as agent=."
        )
    try:
        return find_agent(session.host, record.agent)
    except NotFoundError:
        raise UsageError(
            f"Run {record.id} needs the agent {record.agent}, which is not here."
        ) from None


def _require_a_provider(session: Session, record: RunRecord) -> None:
    """`local` must not take over from a real model unasked."""
    provider, model = (record.last(ResumeEntry) or record.step(0, SetupEntry)).facts.primary
    named = session.options.get("provider") or session.host.variable("AGENTDB_PROVIDER")
    chosen = named or callable(session.options.get("model"))
    if (
        provider not in (LOCAL, SCRIPTED)
        and not chosen
        and choose_entries(session.host)[0].name == LOCAL
    ):
        raise UsageError(
            f"Run {record.id} used {provider} ({model}), and no provider is set up here. "
            "Name one with --provider, even if it is `local`."
        )
