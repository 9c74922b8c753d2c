"""A run's events for people, with its child runs under the steps that began them."""

from datetime import datetime

import msgspec

from agentdb.base.records import Completion, Json, as_json
from agentdb.base.text import brief, counted
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import (
    Ending,
    OutcomeEntry,
    Pause,
    PauseEntry,
    PublicationEntry,
    ResumeEntry,
    Verdict,
    VerdictEntry,
)
from agentdb.journal.kinds.steps import (
    Exchange,
    FailureStep,
    ModelEntry,
    ModelOutput,
    ModelStep,
    RecallStep,
    SetupStep,
    StepFacts,
    ToolEntry,
    ToolStep,
    ValidationStep,
)
from agentdb.runs.record import children_of, load_record

_SHOWN_EVENTS = (ModelEntry, PauseEntry, ResumeEntry, VerdictEntry, OutcomeEntry, PublicationEntry)
_DETAIL_CHARS = 100


class Event(msgspec.Struct, frozen=True):
    step: int | None
    kind: str
    name: str | None
    status: str | None
    detail: str
    inherited: bool
    facts: Json
    entry: int
    recorded_at: str  # when it ended
    children: list["Trace"]
    lane: int | None = None  # which of a program's agents made the call


class Trace(msgspec.Struct, frozen=True):
    run_id: str
    agent: str
    task: str | None
    status: str
    events: list[Event]
    wall_ms: int = 0  # from its start to its latest event, with its pauses


def trace_of(journal: Journal, run_id: str, *, inherited_children: bool = False) -> Trace:
    record = load_record(journal, run_id)
    children: dict[int | None, list[Trace]] = {}
    for child in children_of(journal, run_id):
        children.setdefault(child.facts.parent_step, []).append(trace_of(journal, str(child.id)))
    inherited = {(step.run_id, step.step) for step in record.steps if step.run_id != run_id}
    for origin in {str(id) for id, _ in inherited} if inherited_children else ():
        for child in children_of(journal, origin):
            if (origin, step := child.facts.parent_step) in inherited:
                children.setdefault(step, []).append(trace_of(journal, str(child.id)))
    shown = [*record.steps, *record.ahead.values()]
    shown += [entry for entry in record.events if isinstance(entry, _SHOWN_EVENTS)]
    shown.sort(key=lambda entry: entry.seq)
    events = [
        Event(
            step=entry.step,
            kind=entry.kind,
            name=entry.name,
            status=entry.status,
            detail=brief(
                _detail(entry), _DETAIL_CHARS * (2 if isinstance(entry, ToolEntry) else 1)
            ),
            inherited=entry.run_id != run_id,
            facts=facts_as_json(entry),
            entry=entry.seq,
            recorded_at=entry.recorded_at,
            children=children.pop(entry.step, []),
            lane=getattr(entry.facts, "lane", None),
        )
        for entry in shown
    ]
    # A step is committed when it ends, but its children are there from its start.
    events += [
        Event(step, "children", None, "unfinished", "", False, {}, 0, "", traces)
        for step, traces in children.items()
    ]
    task = record.opening.body.task if record.opening.body else None
    began, ended = (
        datetime.fromisoformat(e.recorded_at)
        for e in (record.opening, (shown or [record.opening])[-1])
    )
    wall_ms = max(round((ended - began).total_seconds() * 1000), 0)
    return Trace(run_id, record.agent, task, record.status, events, wall_ms)


def facts_as_json(entry: Entry) -> Json:
    """Only steps have a stage and a duration."""
    facts = as_json(entry.facts).items()
    return {
        k: v for k, v in facts if v is not None or k not in (*StepFacts.__struct_fields__, "lane")
    }


def _says_much(output: ModelOutput) -> bool:
    return bool(output.reply and (output.reply.message.text or output.reply.message.tool_calls))


def _detail(entry: Entry) -> str:
    match entry.body:
        case None:
            return "" if isinstance(entry, ResumeEntry) else "(text removed)"
        case ModelStep(exchange=Exchange(line=line), output=said) if line and not _says_much(said):
            return f"{line}: {said.failure}" if said.failure else line
        case ModelStep(output=ModelOutput(reply=reply, failure=why)) if why or not reply:
            return why or ""
        case ModelStep(output=ModelOutput(reply=Completion(message=message))):
            calls = ", ".join(call.name for call in message.tool_calls)
            return f"calls {calls}" if calls else message.text
        case ToolStep(input=call, output=output):
            given = call.arguments if output.arguments is None else output.arguments
            return f"{brief(msgspec.json.encode(given).decode(), _DETAIL_CHARS)} -> {output.text}"
        case RecallStep():
            return (
                "1 memory or message"
                if len(entry.reads) == 1
                else f"{len(entry.reads)} memories and messages"
            )
        case SetupStep(output=setup):
            return (
                f"{counted(len(setup.tools), 'tool')}" if setup.wording else ""
            )  # a program has its own
        case FailureStep(input=input, output=failure):
            return f"{input.get('name', 'It')} raised {failure.name}: {failure.message}"
        case Verdict(by=by, reason=reason):
            return ": ".join(filter(None, (by and f"by {by}", reason)))
        case ValidationStep(output=error):
            return error or ""
        case Pause(message=text) | Ending(error=str(text)):
            return text
    input = as_json(getattr(entry.body, "input", None))
    return msgspec.json.encode(input).decode() if input else ""
