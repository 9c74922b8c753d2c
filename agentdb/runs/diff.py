"""Find where two runs part."""

import msgspec

from agentdb.base.records import Json, as_json
from agentdb.journal import Entry, Journal
from agentdb.journal.attachments import attachments_of
from agentdb.journal.kinds.runs import Ending, OutcomeEntry
from agentdb.journal.kinds.steps import (
    ChildrenEntry,
    ChildrenStep,
    ModelEntry,
    ModelStep,
    Prompt,
    SetupEntry,
    SetupStep,
    ToolEntry,
    ToolStep,
)
from agentdb.runs.record import RunRecord, load_record


class Difference(msgspec.Struct, frozen=True):
    identical: bool
    diverged_at: int | None  # the first step that differs, or their number if only the ends do
    left: Json
    right: Json


def compare(journal: Journal, left_id: str, right_id: str) -> Difference:
    left, right = load_record(journal, left_id), load_record(journal, right_id)
    numbers = range(max(len(left.steps), len(right.steps)))
    at = next((n for n in numbers if _essence(left, n) != _essence(right, n)), None)
    if at is None and _ending(left) != _ending(right):
        at = len(left.steps)
    return Difference(at is None, at, _side(left, at), _side(right, at))


def _ending(record: RunRecord) -> Ending:
    outcome = record.last(OutcomeEntry)
    return outcome.body if outcome and outcome.body else Ending()


def _side(record: RunRecord, at: int | None) -> Json:
    return {
        "run_id": record.id,
        "status": record.status,
        "steps": len(record.steps),
        **msgspec.structs.asdict(_ending(record)),
        "step": None if at is None else _essence(record, at),
    }


def _essence(record: RunRecord, number: int) -> Json | None:
    """What a step said and did, without the ids and figures that differ between any two runs."""
    if number >= len(record.steps):
        return None
    essence: Json
    match entry := record.steps[number]:
        case Entry(body=None):
            essence = {"removed": entry.seq}
        case SetupEntry(body=SetupStep(output=setup)):
            essence = {
                "task": record.opening.body.task if record.opening.body else None,
                "mode": record.facts.mode,
                "prompt": setup.prompt,
                "tools": [tool.name for tool in setup.tools],
            }
            extras = {
                "settings": setup.all_settings,
                "output": setup.output and setup.output.schema,
                "attachments": attachments_of(record.opening.body),
            }
            essence |= {name: value for name, value in as_json(extras).items() if value}
        case ModelEntry(body=ModelStep(input=Prompt(adds=adds), output=output)):
            essence = {
                "model": entry.name,
                "told": [item.text for item in adds if item.text is not None],
                "text": entry.message.text or output.failure,
                "calls": [[call.name, call.arguments] for call in entry.message.tool_calls],
            }
        case ToolEntry(body=ToolStep(input=call, output=result)):
            essence = {"tool": call.tool, "arguments": call.arguments, "result": result.text}
            essence |= {"attachments": as_json(result.attachments)} if result.attachments else {}
        case ChildrenEntry(body=ChildrenStep(input=tasks, output=children)):
            essence = {"input": as_json(tasks), "output": [child.answer for child in children]}
        case _:
            essence = as_json(entry.body)
    return {"kind": entry.kind, **essence}
