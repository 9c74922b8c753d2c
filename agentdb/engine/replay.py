"""Execute a run's real loop against its record: no key, network, model or source folder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from agentdb.base.text import counted, shortened
from agentdb.core import Core
from agentdb.engine.loop import perform
from agentdb.engine.modes import program_of
from agentdb.engine.run import Run
from agentdb.errors import ConfigError, NotFoundError, UsageError
from agentdb.journal.kinds.entry import RemovedError
from agentdb.journal.kinds.runs import Ending, NewSetup, OutcomeEntry
from agentdb.journal.kinds.steps import ToolEntry
from agentdb.journal.users import acting_as
from agentdb.journal.verify import removal_reason
from agentdb.redact.placeholders import placeholders_in
from agentdb.runs.exchanges import exchanges_in
from agentdb.runs.record import RunRecord, family_of, load_record, require_unaltered
from agentdb.runs.stops import Diverged, EndOfRecord

if TYPE_CHECKING:
    from agentdb.agents.definition import Agent
    from agentdb.tools.sources import Source

_NO_COMMAND = "only the record was checked. To replay the program, add its command after --"


class Replayed(msgspec.Struct, frozen=True):
    run_id: str
    result: Literal["identical", "diverged", "record-only", "unavailable", "unreadable"]
    answer: str | None = None
    diverged_at: int | None = None
    reason: str | None = None
    steps: int = 0
    diff: str | None = None  # against today's set-up: what differs from the recorded one

    @property
    def is_withheld(self) -> bool:
        return self.result == "unavailable" and str(self.reason).endswith("withheld")

    @property
    def summary(self) -> str:
        where = (
            f", {counted(self.steps, 'step')}"
            if self.diverged_at is None
            else f" at step {self.diverged_at}"
        )
        reason, diff = self.reason and f": {self.reason}", self.diff and f"\n{self.diff}"
        return f"{self.run_id[:8]} {self.result}{where}{reason or ''}{diff or ''}"


class Replay(msgspec.Struct, frozen=True):
    identical: bool  # every run was executed, and matched its record
    runs: list[Replayed]


class Replaying(NamedTuple):
    """What the caller gives a replay."""

    current: bool = False  # with today's prompts, and these tools and sources if they are given
    tools: Sequence[Callable[..., Any]] | None = None
    sources: "Sequence[Source] | None" = None
    agents: "Sequence[Agent]" = ()
    deps: Any = None

    def agent_of(self, record: RunRecord) -> "Agent | None":
        from agentdb.agents.definition import specialists_in

        agents = [*self.agents, *(s for a in self.agents for s in specialists_in([a]).values())]
        return next((agent for agent in agents if agent.name == record.agent), None)


def replay_of(runs: list[Replayed]) -> Replay:
    """A snapshot of one run withholds the others. They are no part of what it claims."""
    return Replay({run.result for run in runs if not run.is_withheld} == {"identical"}, runs)


def replay_runs(core: Core, run: str | None, given: Replaying) -> Replay:
    """A run and its children or, without `run`, every run."""
    journal, runs = core.journal, []
    for run_id in (
        journal.run_ids() if run is None else family_of(journal, journal.resolve_run(run))
    ):
        try:
            record = load_record(journal, run_id)
            owner = journal.user_name(record.opening.user) if record.opening.user else None
            with acting_as(core.store, owner or journal.user, anonymous=record.facts.anonymous):
                replayed = _replay(core, record, given)
            if replayed.result in ("identical", "record-only"):
                require_unaltered(journal, record)
            runs.append(replayed)
        except ConfigError:
            raise  # it is the host's, and would stop every run
        except UsageError as error:
            runs.append(Replayed(run_id, "unreadable", reason=str(error).rstrip(".")))
    return replay_of(runs)


def _replay(core: Core, record: RunRecord, given: Replaying) -> Replayed:
    result, diff = partial(Replayed, record.id, steps=len(record.steps)), None
    notes: list[str] = []
    try:
        run, outcome = Run(core, record, None, given.deps), record.last(OutcomeEntry)
        recorded = outcome.payload if outcome else None
        _require_every_step(record, outcome)
        if record.facts.program:
            exchanges_in(record.steps)  # raises if one cannot be rebuilt
            return result("record-only", recorded.answer if recorded else None, reason=_NO_COMMAND)
        if given.current:
            diff = _set_up_anew(run, given, notes)
        handler, lack = _handler(core.host.root, run, given.agent_of(record))
        if lack:
            return result("record-only", recorded.answer if recorded else None, reason=lack)
        answer = _compare(run, handler, recorded)
    except Diverged as difference:
        why = "today's agent would take another step here" if diff else difference.reason
        return result("diverged", diverged_at=difference.step, reason=why, diff=diff)
    except RemovedError as lost:
        how = removal_reason(core.store, lost.seq)
        return result("unavailable", reason=f"the text of entry {lost.seq} is {how}")
    notes += [] if recorded else [f"as far as it has got: the run is {record.status}"]
    if run.steps.matcher.guessed:
        notes.append("redacted values were compared by shape only, as this host lacks their key")
    return result("identical", answer, reason="; ".join(notes) or None)


def _require_every_step(record: RunRecord, outcome: OutcomeEntry | None) -> None:
    numbers = [entry.step for entry in record.steps]
    for number in range(max(len(numbers), outcome.facts.steps if outcome else 0)):
        if numbers[number : number + 1] != [number]:
            raise Diverged(number, "the record lacks this step")


def _set_up_anew(run: Run, given: Replaying, notes: list[str]) -> str | None:
    """Returns what differs from the recorded set-up."""
    from agentdb.agents.changes import as_set_up_today, changes_between
    from agentdb.agents.registry import find_agent
    from agentdb.agents.setup import load_agent, own_agent_of
    from agentdb.base.coroutines import Awaiter
    from agentdb.engine.preparing import instructions_of
    from agentdb.tools.parameters import ToolContext

    host, record = run.core.host, run.record
    agent = given.agent_of(record) or own_agent_of(host, record)
    if agent is None and record.setup.in_code:
        raise Diverged(0, f"the agent {record.agent} is defined in a program, so pass it as agent=")
    try:
        agent = agent or find_agent(host, record.agent)
    except NotFoundError:
        raise Diverged(0, f"there is no agent {record.agent} today") from None
    owner = run.core.for_owner(record.opening) if record.opening.user else run.core.shared
    context = ToolContext(given.deps, owner.journal.user, record.id, "", owner.face())
    try:
        instructions, _ = instructions_of(owner, agent, context, Awaiter(), record.facts, run.vault)
    except Exception:
        if given.deps is not None:
            raise
        instructions = None
        notes.append("its instructions were not compared, since their function needs deps=")
    tools = (given.tools or ()) if agent in given.agents or not record.setup.in_code else ()
    now = as_set_up_today(
        host,
        load_agent(host, run.core.mcp, agent, tools, given.sources or ()),
        record,
        record.setup,
        run.steps.matcher,
        instructions=instructions,
        keep_tools=given.tools is None,
        keep_sources=given.sources is None,
    )
    # No request shows this, so the steps would all match.
    steps = record.steps_of(ToolEntry) if record.setup.version < 4 else ()  # it has no such list
    needed = (
        step.name for _, step in steps if step.facts.granted_by and not placeholders_in(step.body)
    )
    offered = {spec.name for spec in now.tools} - set(now.protected)
    for name in sorted(offered.intersection([*record.setup.protected, *needed])):
        raise Diverged(0, f"the tool {name} was protected, and is not today")
    run.setups[-1] = NewSetup(run.setups[-1].at, now)
    return changes_between(record.setup, now) or None


def _compare(run: Run, handler: Callable[..., Any] | None, recorded: Ending | None) -> str | None:
    """The answer, once the loop has taken exactly the recorded steps and ended as recorded."""
    try:
        ending, _ = perform(run, program_of(run.record, handler))
    except EndOfRecord:
        # In format 1, a run that failed while taking a step has no record of that step.
        if recorded and recorded.error is None:
            raise Diverged(
                run.steps.next, "the code takes a step where the run had ended"
            ) from None
        return None
    if recorded is None:
        return None
    # An error's wording can hold a path or an address, so only the fact of it is compared.
    if not run.steps.matcher.same(recorded.answer, ending.answer):
        answer = shortened(str(ending.answer), 200)
        now = f"it fails ({ending.error})" if ending.error else f"it answers {answer!r}"
        raise Diverged(run.steps.next, f"the run ends differently: {now}")
    return recorded.answer


def _handler(
    root: Path, run: Run, agent: "Agent | None"
) -> tuple[Callable[..., Any] | None, str | None]:
    """The host's own code for the run's agent, or why there is none."""
    if run.setups[-1].setup.handler is None:
        return None, None
    from agentdb.agents.registry import agent_folders, load_code

    lack = f"this host lacks the code of the agent {run.record.agent}"
    if agent and agent.handler:
        return agent.handler, None
    folder = None if run.record.setup.in_code else agent_folders(root).get(run.record.agent)
    try:
        handler = load_code(folder).handler if folder else None
    except ConfigError as error:
        return None, f"{lack} ({error})"
    return handler, None if handler else f"{lack}, so only its record was checked"
