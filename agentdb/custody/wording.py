"""Tell what people and models wrote in an entry from what agentdb worded itself.

A text is looked for where it came into the file. agentdb then quotes it, among words of its own,
in prompts, episodes and the like. Those are searched only if what they quote is no longer there.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from agentdb.agents.setup import users_parts
from agentdb.base.passages import parse
from agentdb.base.records import ToolSpec, each_description
from agentdb.base.roles import Role, changed
from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import (
    DecisionEntry,
    MemoryEntry,
    Remembered,
    Said,
    is_from_a_file,
)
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
from agentdb.journal.kinds.threads import Checkpoint
from agentdb.memory.tiers import STORE
from agentdb.memory.versions import EXPERIENCE
from agentdb.providers.vendors import LOCAL
from agentdb.runs.record import RunRecord, load_record

T = TypeVar("T")
Change = Callable[[str], str]
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")  # bytes that hold one are no text
_OF_THE_CLASS = ("$type", "$unset")
# In a vendor's or LangChain's messages: the fields that hold users' JSON, and the protocol's words.
_USERS_JSON = ("input", "arguments", "args", "metadata", "additional_kwargs", "artifact", "$extra")
_PROTOCOLS = re.compile(
    r"type|role|object|status|model|format|\w+_reason|finishReason|modality|modelVersion"
)
_LANGGRAPHS = re.compile(r"source|step|parents|(langgraph|checkpoint|counters|ls|lc)_\w+")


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
        if not quoted and isinstance(entry, PauseEntry):  # only a tool's `Wait` is worded here
            return [c.reason or "" for c in entry.payload.pending if c.waits_for == "result"]
        if not quoted and sums_up_its_run(entry):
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


def texts_of(entry: Entry, *, quoted: bool = True) -> list[str]:
    found: list[str] = []
    with_texts_changed(entry, partial(_note, found), quoted=quoted)
    return found


def texts_in(value: Any, *, quoted: bool = True) -> list[str]:
    """Of a struct, or of users' data, whose keys and numbers count too."""
    found: list[str] = []
    _changed(value, partial(_note, found), quoted)
    return found


def with_texts_changed(entry: Entry, change: Change, *, quoted: bool = True) -> Any:
    """Its payload. The metadata that agentdb or LangGraph gave it is left as it is."""
    body, data = entry.body, partial(_data, change=change)
    if isinstance(body, Checkpoint) and isinstance(body.metadata, dict):
        ours = {key: value for key, value in body.metadata.items() if _LANGGRAPHS.fullmatch(key)}
        metadata = ours | data({k: v for k, v in body.metadata.items() if k not in ours})
    elif isinstance(body, Remembered) and entry.name == STORE:
        metadata = body.metadata | {"value": data(body.metadata.get("value"))}
    elif isinstance(body, Remembered) and (is_from_a_file(body) or _is_derived(entry)):
        metadata = body.metadata
    else:
        return _changed(body, change, quoted)
    return replace(_changed(replace(body, metadata={}), change, True), metadata=metadata)


def _is_derived(memory: Entry) -> bool:
    """A distilled fact, or a run that was judged."""
    return bool(memory.reads) or (memory.name == "pattern" and memory.run_id is not None)


def _note(found: list[str], text: str) -> str:
    found.append(text)
    return text


def _changed(value: T, change: Change, quoted: bool) -> T:
    changes: dict[Role, Callable[[Any], Any]] = {
        Role.TEXT: change,
        Role.KEY: change,
        Role.DATA: partial(_data, change=change),
        Role.PROTOCOL: partial(_protocol, change=change),
        Role.SCHEMA: partial(each_description, change=change),
        Role.SIGNED: lambda sealed: replace(sealed, blocks=_protocol(sealed.blocks, change)),
    }
    if quoted:
        changes[Role.QUOTED] = change
    return changed(value, changes, None if isinstance(value, msgspec.Struct) else Role.DATA)


def _data(value: Any, change: Change) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_data(item, change) for item in value]
    if isinstance(value, dict):
        if isinstance(value.get("$type"), str):
            return _python_value(value, change)
        return {change(key): _data(item, change) for key, item in value.items()}
    if isinstance(value, msgspec.Struct):
        return _changed(value, change, True)
    if value is None or isinstance(value, bool):
        return value
    return value if (new := change(str(value))) == str(value) else new


def _python_value(value: dict[str, Any], change: Change) -> Any:
    """As `base/portable.py` writes it. The names of its class and its fields are the program's."""
    kind, content = value["$type"], value.get("value")
    if kind.startswith("langchain_core.messages"):
        return _protocol(value, change)
    if kind in ("bytes", "bytearray") and _CONTROL.search(str(content)):
        return value
    if kind == "int" and re.fullmatch("-?0x[0-9a-f]{1,99}", str(content)):
        digits = str(int(str(content), 16))
        return value if (new := change(digits)) == digits else new
    return {
        key: item if key in _OF_THE_CLASS else _data(item, change) for key, item in value.items()
    }


def _protocol(value: Any, change: Change) -> Any:
    """Its keys and numbers are the protocol's."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_protocol(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item
        if key in _OF_THE_CLASS or (_PROTOCOLS.fullmatch(key) and isinstance(item, str))
        else (_data if _is_users_json(key, value) else _protocol)(item, change)
        for key, item in value.items()
    }


def _is_users_json(key: str, holder: dict[str, Any]) -> bool:
    return key in _USERS_JSON or (key == "response" and "name" in holder)  # a result, for Gemini
