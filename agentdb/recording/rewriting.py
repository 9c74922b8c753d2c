"""Give a program's requests the model, the instruction or the result that a fork has changed."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from agentdb.errors import UsageError
from agentdb.journal.kinds.runs import Rewrite
from agentdb.journal.kinds.steps import ToolEntry
from agentdb.recording.bodies import ProgramRequest
from agentdb.runs.record import RunRecord
from agentdb.wire.editing import with_instruction, with_result
from agentdb.wire.formats import APIS, CONVERSATIONS
from agentdb.wire.streams import decoded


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
    call, function = step.payload.input, step.name if step.facts.intent else None
    return Rewrite(at, model, instruction, result, call.id, step.payload.output.text, function)


def forms_of(request: ProgramRequest, rewrites: Sequence[Rewrite]) -> Iterator[ProgramRequest]:
    """As the program sent it, and as each fork in turn would have sent it."""
    yield request
    for rewrite in rewrites if request.api in CONVERSATIONS else ():
        request = request.with_model(rewrite.model) if rewrite.model else request
        fields = {name: decoded(value) for name, value in request.fields.items()}
        messages = list(map(decoded, request.messages))
        if rewrite.instruction:
            fields, messages = with_instruction(request.api, fields, messages, rewrite.instruction)
        if rewrite.result is not None:
            messages = with_result(messages, rewrite.call_id, rewrite.replaces, rewrite.result)
        yield (request := _with_pieces(request, fields, messages))


def body_of(request: ProgramRequest) -> bytes:
    fields: dict[str, Any] = {name: msgspec.Raw(value) for name, value in request.fields.items()}
    fields.pop("$model", None)  # its path has that
    if request.messages:
        fields[APIS[request.api].messages_field] = list(map(msgspec.Raw, request.messages))
    return msgspec.json.encode(fields)


def _with_pieces(
    request: ProgramRequest, fields: dict[str, Any], messages: list[Any]
) -> ProgramRequest:
    encode = msgspec.json.encode
    encoded = {name: encode(value) for name, value in fields.items()}
    return request._replace(fields=encoded, messages=list(map(encode, messages)))
