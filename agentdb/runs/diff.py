"""Find where two runs part."""

from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from agentdb.base.excerpts import Piece, changed_words
from agentdb.base.records import Json, as_json
from agentdb.journal import Entry, Journal
from agentdb.journal.attachments import attachments_of
from agentdb.journal.kinds.runs import Ending, OutcomeEntry
from agentdb.journal.kinds.steps import (
    ChildrenEntry,
    ChildrenStep,
    ModelEntry,
    ModelStep,
    SetupEntry,
    SetupStep,
    ToolEntry,
    ToolStep,
)
from agentdb.runs.exchanges import exchanges_in, request_of
from agentdb.runs.record import RunRecord, load_record

Line = list[Piece]


class Difference(msgspec.Struct, frozen=True):
    identical: bool
    diverged_at: int | None  # the first step that differs, or their number if only the ends do
    left: Json
    right: Json


class _Run(NamedTuple):
    record: RunRecord
    told: dict[int, list[str]]  # by step: what another program had not told a model before


def compare(journal: Journal, left_id: str, right_id: str) -> Difference:
    left, right = _load(journal, left_id), _load(journal, right_id)
    numbers = range(max(len(left.record.steps), len(right.record.steps)))
    at = next((n for n in numbers if _essence(left, n) != _essence(right, n)), None)
    if at is None and _ending(left.record) != _ending(right.record):
        at = len(left.record.steps)
    return Difference(at is None, at, _side(left, at), _side(right, at))


def differing_lines(difference: Difference) -> list[Line]:
    """As in a unified diff, but each line has only the changed words and a few around them."""

    def fields(side: Json) -> Json:
        return (side["step"] or {}) | {"final answer": side["answer"], "error": side["error"]}

    left, right = fields(difference.left), fields(difference.right)
    lines = []
    for name in left | right:
        then, now = (_as_text(side.get(name)) for side in (left, right))
        if then == now and name in ("kind", "tool"):
            lines.append([Piece(f" {name}: {then}")])
        has_lines = "\n" in then.rstrip() and bool(now)
        for place in changed_words(then, now):
            if has_lines:
                lines.append([Piece(f"@@ line {place.line:,}")])
            sides = (("-", place.old), ("+", place.new))
            lines += [[Piece(f"{sign}{name}: "), *pieces] for sign, pieces in sides if pieces]
    return lines


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if value is None or isinstance(value, str):
        return value or ""
    return msgspec.json.encode(value, order="sorted").decode()  # the order of keys is no difference


def _load(journal: Journal, run_id: str) -> _Run:
    record, told, before = load_record(journal, run_id), {}, {""}
    kept = list(takewhile(lambda step: step.body, record.steps)) if record.facts.program else []
    for number, exchange in exchanges_in(kept).items():
        request = request_of(exchange, {})
        texts = [request.system, *(f"{tool.name}: {tool.description}" for tool in request.tools)]
        texts += [message.text for message in request.messages if message.role == "user"]
        told[number] = [text for text in texts if text not in before]
        before.update(texts)
    return _Run(record, told)


def _ending(record: RunRecord) -> Ending:
    outcome = record.last(OutcomeEntry)
    return outcome.body if outcome and outcome.body else Ending()


def _side(run: _Run, at: int | None) -> Json:
    record = run.record
    return {
        "run_id": record.id,
        "status": record.status,
        "steps": len(record.steps),
        **msgspec.structs.asdict(_ending(record)),
        "step": None if at is None else _essence(run, at),
    }


def _essence(run: _Run, number: int) -> Json | None:
    """What a step said and did, without the ids and figures that differ between any two runs."""
    record = run.record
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
        case ModelEntry(body=ModelStep(input=prompt, output=output)):
            told = [item.text for item in prompt.adds if item.text is not None] if prompt else []
            essence = {
                "model": entry.name,
                "told": told or run.told.get(number, []),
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
