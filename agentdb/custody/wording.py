"""Tell what people and models wrote in an entry from what agentdb worded itself.

A text is looked for where it came into the file. agentdb then quotes it, among words of its own,
in prompts, episodes and the like. Those are searched only if what they quote is no longer there.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from agentdb.agents.wording import users_parts
from agentdb.base.passages import parse
from agentdb.base.records import ToolSpec
from agentdb.custody.texts import texts_in, texts_of
from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import DecisionEntry, MemoryEntry, Said
from agentdb.journal.kinds.runs import FindingEntry, OutcomeEntry, PauseEntry, RunEntry, Start
from agentdb.journal.kinds.steps import (
    ChildrenEntry,
    ModelEntry,
    ModelStep,
    RecallEntry,
    Setup,
    SetupStep,
    ToolEntry,
    ToolStep,
)
from agentdb.memory.versions import EXPERIENCE
from agentdb.providers.vendors import LOCAL
from agentdb.runs.record import RunRecord, load_record


def sums_up_its_run(entry: Entry) -> bool:
    """Whether agentdb made it from the run's task and answer, when the run ended or was scored."""
    if isinstance(entry, MemoryEntry):
        return bool(entry.run_id) and entry.name in (*EXPERIENCE, "residual")
    is_reply = isinstance(entry.body, Said) and entry.body.role == "assistant"
    return bool(entry.run_id) and (is_reply or isinstance(entry, FindingEntry | DecisionEntry))


class Wording:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._record = lru_cache(64)(self._load)

    def said_in(self, entry: Entry) -> list[str]:
        """The texts that no other entry is known to hold."""
        return self._texts(entry, quoted=not self._has_its_sources(entry))

    def all_in(self, entry: Entry) -> list[str]:
        """With what it quotes, and the wording around that."""
        return self._texts(entry, quoted=True)

    def _texts(self, entry: Entry, *, quoted: bool) -> list[str]:
        if not quoted and (sums_up_its_run(entry) or isinstance(entry, PauseEntry)):
            return []
        match entry.body:
            case SetupStep(output=setup):
                return texts_in(_users_setup(setup))
            case Start(setups=setups) as start:
                return texts_in(
                    [replace(start, setups=()), *(_users_setup(s.setup) for s in setups)]
                )
            case ModelStep() as step if isinstance(entry, ModelEntry) and step.output.reply:
                message, tools = entry.message, self._tools(entry)
                calls = [_users_call(c.name, c.arguments, tools) for c in message.tool_calls]
                is_quoted = entry.facts.provider == LOCAL and not quoted
                said = [] if is_quoted else [replace(message, tool_calls=()), calls]
                rest = replace(step, output=replace(step.output, reply=None))
                return [*texts_in(rest, quoted=quoted), *texts_in(said)]
            case ToolStep(input=call, output=output) if isinstance(entry, ToolEntry):
                shown: list[Any] = [output]
                if entry.facts.quotes and not quoted:
                    shown = [replace(output, text=""), *parse(output.text)]
                return texts_in([_users_call(call.tool, call.arguments, self._tools(entry)), shown])
        return texts_of(entry, quoted=quoted)

    def _has_its_sources(self, entry: Entry) -> bool:
        if (record := self._record(entry.run_id)) is None or record.opening.body is None:
            return False
        if sums_up_its_run(entry):
            return self._has_its_answer(record.id)
        if isinstance(entry, ChildrenEntry):
            return all(self._has_its_answer(child.run_id) for child in entry.payload.output)
        steps = [step for step in record.steps if step.seq <= entry.seq]
        if isinstance(entry, RecallEntry) or (
            isinstance(entry, ToolEntry) and entry.status == "ok"
        ):
            steps = [entry]
        elif record.facts.program or record.first_removed() or record.setups[0].setup.handler:
            return False  # code of the user's has worded its prompts and its answer
        read = {seq for step in steps for seq in (*step.reads, *getattr(step.facts, "hints", ()))}
        return all(source.body is not None for source in self._journal.fetch(read))

    def _has_its_answer(self, run_id: str) -> bool:
        outcome = self._journal.last_of_run(run_id, OutcomeEntry)
        return bool(outcome and outcome.body)

    def _tools(self, entry: Entry) -> dict[str, ToolSpec]:
        record = self._record(entry.run_id)
        setups = record.setups if record and not record.first_removed(1) else []
        return {tool.name: tool for each in setups for tool in each.setup.tools}

    def _load(self, run_id: str | None) -> RunRecord | None:
        try:
            opening = self._journal.with_id(run_id, RunEntry) if run_id else None
            return load_record(self._journal, str(run_id)) if opening else None
        except UsageError:  # a damaged run must not keep text from being erased
            return None


def _users_setup(setup: Setup) -> Setup:
    theirs, lines = setup.theirs or users_parts(setup), setup.prompt.split("\n")
    return replace(
        setup,
        prompt="\n".join(line for first, last in theirs.lines for line in lines[first : last + 1]),
        wording={name: text for name, text in setup.wording.items() if name in theirs.wording},
        tools=tuple(tool for tool in setup.tools if tool.name in theirs.tools),
    )


def _users_call(name: str, arguments: Any, tools: Mapping[str, ToolSpec]) -> Any:
    """Without the names that the run's set-up declares."""
    if name not in tools or not isinstance(arguments, dict):
        return [name, arguments]
    declared = tools[name].parameters.get("properties", {})
    return [value if key in declared else {key: value} for key, value in arguments.items()]
