"""Read a run's record for people: its events, any step's prompt, and where two runs part."""

from itertools import zip_longest
from typing import Any

import msgspec

from agentdb.base.records import Json, Message
from agentdb.engine.run import history_message, result_message
from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.failures import Failure
from agentdb.providers.exchange import Request
from agentdb.providers.toolless import without_tools
from agentdb.runs.compaction import compacted
from agentdb.runs.payloads import ModelOutput, Recalled, ToolOutput
from agentdb.runs.record import RunRecord, children_of, load_record, read_as, setup_at
from agentdb.runs.stops import Unavailable

_SHOWN_EVENTS = ("model", "pause", "resume", "outcome", "publication")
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


class Trace(msgspec.Struct, frozen=True):
    run_id: str
    agent: str
    task: str | None
    status: str
    events: list[Event]


class Difference(msgspec.Struct, frozen=True):
    identical: bool
    diverged_at: int | None  # the first step that differs, or their number if only the ends do
    left: Json
    right: Json


def trace_of(journal: Journal, run_id: str) -> Trace:
    record = load_record(journal, run_id)
    children: dict[int, list[Trace]] = {}
    for child in children_of(journal, run_id):
        step = journal.select("id = ?", child)[0].facts["parent_step"]
        children.setdefault(step, []).append(trace_of(journal, child))
    shown = record.steps + [entry for entry in record.events if entry.kind in _SHOWN_EVENTS]
    events = [
        Event(
            e.step,
            e.kind,
            e.name,
            e.status,
            _detail(e),
            e.run_id != run_id,
            e.facts,
            e.seq,
            e.recorded_at,
            children.pop(e.step or -1, []),
        )
        for e in sorted(shown, key=lambda entry: entry.seq)
    ]
    # A step is committed when it ends, but its children are there from its start.
    events += [
        Event(step, "children", None, "unfinished", "", False, {}, 0, "", c)
        for step, c in children.items()
    ]
    task = (record.opening.body or {}).get("task")
    return Trace(run_id, record.agent, task, record.status, events)


def prompt_of(journal: Journal, run_id: str, step: int) -> Request:
    """What the model was sent at a step, rebuilt from what each step added."""
    record = load_record(journal, run_id)
    asked = [number for number, entry in enumerate(record.steps) if entry.kind == "model"]
    if step not in asked:
        raise UsageError(
            f"Step {step} is no model call. Those are: {', '.join(map(str, asked)) or 'none'}."
        )
    try:
        return _rebuild(journal, record, step)
    except Unavailable as lost:
        raise UsageError(
            f"That prompt needs entry {lost.seq}, whose text has been removed."
        ) from None


def compare(journal: Journal, left_id: str, right_id: str) -> Difference:
    left, right = load_record(journal, left_id), load_record(journal, right_id)
    pairs = enumerate(zip_longest(left.steps, right.steps))
    at = next((n for n, (a, b) in pairs if _essence(left, a) != _essence(right, b)), None)
    ends = [
        (entry.body if (entry := record.last("outcome")) else None) or {}
        for record in (left, right)
    ]
    if at is None and ends[0] != ends[1]:
        at = len(left.steps)
    sides = [
        {"run_id": record.id, "status": record.status, "steps": len(record.steps)}
        | {"answer": end.get("answer"), "error": end.get("error")}
        | {
            "step": _essence(record, record.steps[at])
            if at is not None and at < len(record.steps)
            else None
        }
        for record, end in zip((left, right), ends, strict=True)
    ]
    return Difference(at is None, at, *sides)


def _rebuild(journal: Journal, record: RunRecord, step: int) -> Request:
    inputs = [read_as(record.steps[step], dict[str, Any], "input")]
    while (earlier := inputs[-1].get("continues")) is not None and len(inputs) <= step:
        inputs.append(read_as(record.steps[earlier], dict[str, Any], "input"))
    added = [item for input in reversed(inputs) for item in input["adds"]]
    messages = [_message(journal, record, item) for item in added]
    task_at = next(position for position, item in enumerate(added) if "text" in item)
    setup, first = setup_at(record.setups, step), inputs[-1]
    offered = next(input["tools"] for input in inputs if "tools" in input)
    recalled = Recalled()
    if record.steps[1].facts["stage"] == "recall":
        recalled = read_as(record.steps[1], Recalled, "output")
    request = Request(
        first.get("system") or setup.system(recalled),
        compacted(
            messages,
            task_at,
            read_as(record.steps[step], ModelOutput, "output").compaction,
            setup.wording,
        ),
        tuple(tool for tool in setup.tools if tool.name in offered),
    )
    flattened = record.steps[step].facts["attempts"][-1].get("without_tools")
    return without_tools(request) if flattened else request


def _message(journal: Journal, record: RunRecord, item: Json) -> Message:
    if "text" in item:
        return Message("user", item["text"])
    if "entry" in item:
        (stored,) = journal.fetch([item["entry"]])
        if stored.body is None:
            raise Unavailable(stored.seq)
        return history_message(stored)
    entry = record.steps[item["step"]]
    if entry.kind == "tool":
        wording = setup_at(record.setups, item["step"] + 1).wording
        return result_message(entry, read_as(entry, ToolOutput, "output"), wording)
    reply = read_as(entry, ModelOutput, "output").reply
    return reply.message if reply else Message("assistant")


def _essence(record: RunRecord, entry: Entry | None) -> Json | None:
    """What a step said and did, without the ids and figures that differ between any two runs."""
    if entry is None or entry.body is None:
        return {"kind": entry.kind, "removed": entry.seq} if entry else None
    input, output = entry.body.get("input", {}), entry.body["output"]
    if entry.kind == "setup":
        tools = [tool["name"] for tool in output["tools"]]
        return {
            "kind": "setup",
            "task": (record.opening.body or {}).get("task"),
            "mode": record.mode,
            "prompt": output["prompt"],
            "tools": tools,
        }
    if entry.kind == "model":
        message = output.get("reply", {}).get("message", {})
        return {
            "kind": "model",
            "model": entry.name,
            "told": [item["text"] for item in input["adds"] if "text" in item],
            "text": message.get("text") or output.get("failure"),
            "calls": [[call["name"], call["arguments"]] for call in message.get("tool_calls", ())],
        }
    if entry.kind == "tool":
        return {
            "kind": "tool",
            "tool": input["tool"],
            "arguments": input["arguments"],
            "result": output["text"],
        }
    if entry.kind == "children":
        output = [child["answer"] for child in output]
    return {"kind": entry.kind, "input": input, "output": output}


def _detail(entry: Entry) -> str:
    if entry.body is None:
        return "" if entry.kind == "resume" else "(text removed)"
    body, output = entry.body, entry.body.get("output")
    if entry.kind == "model":
        message = output.get("reply", {}).get("message", {})
        calls = ", ".join(call["name"] for call in message.get("tool_calls", ()))
        text = f"calls {calls}" if calls else message.get("text") or output.get("failure") or ""
    elif entry.kind == "tool":
        text = msgspec.json.encode(body["input"]["arguments"]).decode()
        text += "" if entry.status == "ok" else f" {output['text']}"
    elif entry.kind == "recall":
        text = f"{len(entry.facts.get('reads', ()))} memories and messages"
    elif entry.kind == "failure":
        failure = read_as(entry, Failure, "output")
        step = body["input"].get("name", entry.facts["of"])
        text = f"{step} raised {failure.name}: {failure.message}"
    elif entry.kind == "setup":
        text = f"{len(output['tools'])} tools"
    else:
        given = body.get("input") and msgspec.json.encode(body["input"]).decode()
        text = body.get("message") or body.get("error") or given or ""
    text = " ".join(text[: 4 * _DETAIL_CHARS].split())
    return text if len(text) <= _DETAIL_CHARS else f"{text[:_DETAIL_CHARS]}..."
