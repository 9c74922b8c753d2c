"""Give a program's requests the model, the instruction or the result that a fork has changed."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Message
from agentdb.errors import UsageError
from agentdb.journal.kinds.runs import Rewrite
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry
from agentdb.recording.bodies import ProgramRequest
from agentdb.runs.exchanges import exchanges_in
from agentdb.runs.record import RunRecord
from agentdb.wire.editing import put_result, results_in, with_instruction
from agentdb.wire.formats import APIS, CONVERSATIONS
from agentdb.wire.streams import decoded

_PATH = re.compile(r"(?:[/\\]+[\w.~-]+){2,}")  # a fork works in another folder


def rewrite_of(
    parent: RunRecord, at: int, model: str | None, instruction: str | None, result: str | None
) -> Rewrite | None:
    if result is None:
        return Rewrite(at, model, instruction) if model or instruction else None
    if at not in (tool_steps := dict(parent.steps_of(ToolEntry))):
        listed = ", ".join(map(str, tool_steps)) or "none"
        raise UsageError(
            f"Step {at} is no tool call, so it has no result to replace. Tool steps: {listed}."
        )
    step = tool_steps[at]
    id, function = step.payload.input.id, step.name if step.facts.intent else None
    rewrite = Rewrite(at, model, instruction, result, id, step.payload.output.text, function)
    if (sent := _as_sent(parent, at, step)) is None:
        return rewrite
    place, message = sent
    calls = (call for _, each in parent.steps_of(ModelEntry) for call in each.message.tool_calls)
    is_known_by_id = message.call_id == id and sum(call.id == id for call in calls) == 1
    rewrite = replace(rewrite, call_id=id if is_known_by_id else "", place=place)
    return rewrite if function else replace(rewrite, replaces=message.text)


def _as_sent(parent: RunRecord, at: int, step: ToolEntry) -> tuple[int, Message] | None:
    """The result in the request that first had it, and how many results stood before it there."""
    asked = dict(parent.steps_of(ModelEntry)).get(step.facts.asked_by or 0)
    if asked is None:
        return None
    given, calls = step.payload.input, asked.message.tool_calls
    twins = (
        each
        for number, each in parent.steps_of(ToolEntry)
        if number < at and each.facts.asked_by == step.facts.asked_by
        if each.payload.input == given
    )
    alike = [n for n, c in enumerate(calls) if (c.id, c.arguments) == (given.id, given.arguments)]
    position = next(iter(alike[len(list(twins)) :]), 0)
    for number, rebuilt in exchanges_in(parent.steps).items():
        if number < at or getattr(parent.steps[number].facts, "lane", None) != step.facts.lane:
            continue
        results = results_in(rebuilt.messages)
        latest = list(enumerate(results))[-len(calls) :]
        by_id = [pair for pair in latest if given.id and pair[1].call_id == given.id]
        by_order = latest[position : position + 1]
        by_text = [pair for pair in latest if pair[1].text == step.payload.output.text]
        for found in (by_id, by_text):
            if found:
                return by_order[0] if by_order and by_order[0] in found else found[0]
    return None


def _place_of(rewrite: Rewrite, results: list[Message]) -> int | None:
    """Without an id it is known by its text and place, which is less once a history is cut."""
    if rewrite.call_id:
        return next((n for n, r in enumerate(results) if r.call_id == rewrite.call_id), None)
    old, earlier = _PATH.sub("", rewrite.replaces or ""), results[: rewrite.place + 1]
    return max((n for n, r in enumerate(earlier) if _PATH.sub("", r.text) == old), default=None)


def forms_of(request: ProgramRequest, rewrites: Sequence[Rewrite]) -> Iterator[ProgramRequest]:
    """As the program sent it, and as each fork in turn would have sent it."""
    yield request
    for rewrite in rewrites if request.api in CONVERSATIONS else ():
        request = request.with_model(rewrite.model) if rewrite.model else request
        fields = {name: decoded(value) for name, value in request.fields.items()}
        messages = list(map(decoded, request.messages))
        if rewrite.instruction:
            fields, messages = with_instruction(request.api, fields, messages, rewrite.instruction)
        place = None if rewrite.result is None else _place_of(rewrite, results_in(messages))
        if place is not None:
            put_result(messages, place, str(rewrite.result))
        yield (request := request.with_pieces(fields, messages))


def body_of(request: ProgramRequest) -> bytes:
    fields: dict[str, Any] = {name: msgspec.Raw(value) for name, value in request.fields.items()}
    fields.pop("$model", None)  # its path has that
    if request.messages:
        fields[APIS[request.api].messages_field] = list(map(msgspec.Raw, request.messages))
    return msgspec.json.encode(fields)
