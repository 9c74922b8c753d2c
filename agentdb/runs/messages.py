"""Build the messages that a model sees from what the file holds, and shorten them if need be.

Shortening takes no model call, so it is free and exact. Old tool results go first, then old
exchanges, and the newest results are cut last. The task stays, and no tool result loses its call.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from string import Template
from typing import cast

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Attached, Message
from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.entry import DamagedEntryError, RemovedError
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.steps import (
    Added,
    Compaction,
    ModelEntry,
    Prompt,
    Recalled,
    RecallEntry,
    Setup,
    ToolEntry,
)
from agentdb.providers.tool_fallbacks import without_tools
from agentdb.runs.exchanges import exchanges_in, request_of
from agentdb.runs.record import RunRecord, load_record, setup_at
from agentdb.wire.requests import Request

_SMALLEST_CAP = 400
_CALLS_NAMED = 8


def system_prompt(setup: Setup, recalled: Recalled, *, typed: bool = False) -> str:
    """typed: it asks for the run's output type."""
    parts = [setup.prompt, recalled.prompt]
    if typed and setup.output:
        schema = msgspec.json.encode(setup.output.schema).decode()
        parts.append(Template(setup.wording["output"]).safe_substitute(schema=schema))
    return "\n\n".join(filter(None, parts))


def with_attachments(message: Message, attachments: Sequence[Attached]) -> Message:
    """A text goes into the message's own. Images and PDFs go beside it."""
    if not attachments:
        return message
    texts = (
        f"<attachment name={msgspec.json.encode(item.name).decode()}>\n{item.text}\n</attachment>"
        for item in attachments
        if item.text is not None
    )
    text = "\n\n".join(filter(None, [message.text, *texts]))
    return replace(message, text=text, attachments=tuple(a for a in attachments if a.digest))


def result_message(entry: ToolEntry, wording: Mapping[str, str]) -> Message:
    call, output = entry.payload.input, entry.payload.output
    text = output.text
    if output.shown is not None:
        text = _cut_text(text, output.shown, output.total or len(text), wording)
    failed = entry.status not in ("ok", "replaced")
    message = Message("tool", text, call_id=call.id, tool=call.tool, is_error=failed)
    return with_attachments(message, output.attachments)


def history_message(entry: Entry, wording: Mapping[str, str]) -> Message:
    """A message of the conversation, or a call or a result from one of its earlier runs."""
    if isinstance(entry, ToolEntry):
        return replace(result_message(entry, wording), is_earlier=True)
    if isinstance(entry, ModelEntry):  # its reasoning was tied to another prompt
        return replace(entry.message, reasoning=None, is_earlier=True)
    if not isinstance(entry, MessageEntry):
        raise DamagedEntryError(entry.seq)
    said = entry.payload
    if said.role == "assistant":
        return Message("assistant", said.content)
    # An imported system message has no authority here.
    label = said.speaker or (None if said.role == "user" else said.role)
    text = f"{label}: {said.content}" if label and said.content else said.content
    return with_attachments(Message("user", text), said.attachments)


def compacted(
    messages: list[Message], task_at: int, how: Compaction | None, wording: Mapping[str, str]
) -> list[Message]:
    if how is None:
        return list(messages)
    kept: list[Message] = []
    dropped: list[Message] = []
    for position, message in enumerate(messages):
        if position < how.dropped and not (message.role == "user" and position >= task_at):
            dropped.append(message)
        else:
            kept.append(
                _shortened(message, position, how, wording) if position < how.at else message
            )
    if dropped:
        calls = [call for message in dropped for call in message.tool_calls][-_CALLS_NAMED:]
        named = "; ".join(
            f"{c.name} {msgspec.json.encode(c.arguments).decode()[:60]}" for c in calls
        )
        note = Template(wording["dropped"]).safe_substitute(
            count=len(dropped), calls=named or "none"
        )
        kept[0] = replace(kept[0], text=f"{kept[0].text}\n\n{note}")
    return kept


def compact_further(
    messages: list[Message],
    task_at: int,
    so_far: Compaction | None,
    fits: Callable[[Compaction], bool],
) -> Compaction | None:
    """The mildest compaction beyond `so_far` that fits, or None if none does."""
    base = replace(so_far or Compaction(), at=len(messages))
    # An exchange starts with the user in the earlier conversation, and with the model after it.
    starts = [
        position
        for position, message in enumerate(messages)
        if message.role == ("user" if position <= task_at else "assistant")
    ]
    newest = starts[-1]
    longest = max(len(message.text) for message in messages[newest:])
    steps = [replace(base, cleared=start) for start in starts if start > base.cleared]
    base = steps[-1] if steps else base
    steps += [replace(base, dropped=start) for start in starts if start > base.dropped]
    base = steps[-1] if steps else base
    cap = min(base.cap or longest, longest)
    while (cap := cap * 3 // 4) >= _SMALLEST_CAP:
        steps.append(replace(base, cap=cap))
    if any(
        message.tool_calls and len(str(message.tool_calls)) > _SMALLEST_CAP
        for message in messages[newest:]
    ):
        steps.append(replace(base, dropped=len(messages)))  # the call itself is what is too long
    first = bisect_left(steps, True, key=fits)
    return steps[first] if first < len(steps) else None


def _cut_text(text: str, shown: int, total: int, wording: Mapping[str, str]) -> str:
    return f"{text[:shown]}\n{Template(wording['cut']).safe_substitute(shown=shown, total=total)}"


def _shortened(
    message: Message, position: int, how: Compaction, wording: Mapping[str, str]
) -> Message:
    if message.reasoning and message.reasoning.tied_to_history:
        return replace(message, reasoning=None)
    if message.role != "tool":
        return message
    is_large = message.attachments or len(message.text) > len(wording["cleared"])
    if position < how.cleared and is_large:
        return replace(message, text=wording["cleared"], attachments=())
    if how.cap and len(message.text) > how.cap:
        return replace(message, text=_cut_text(message.text, how.cap, len(message.text), wording))
    return message


def prompt_of(journal: Journal, run_id: str, step: int) -> Request:
    record = load_record(journal, run_id)
    asked = dict(record.steps_of(ModelEntry))
    if step not in asked:
        raise UsageError(
            f"Step {step} is no model call. Those are: {', '.join(map(str, asked)) or 'none'}."
        )
    try:
        if record.facts.program:
            return _sent_by_program(record, step)
        request = _rebuilt(journal, record, step)
    except RemovedError as lost:
        raise UsageError(
            f"That prompt needs entry {lost.seq}, whose text has been removed."
        ) from None
    return without_tools(request) if asked[step].facts.attempts[-1].without_tools else request


def _sent_by_program(record: RunRecord, step: int) -> Request:
    exchanges = exchanges_in(record.steps[: step + 1])
    files = (file for earlier in exchanges.values() for file in earlier.exchange.attachments)
    return request_of(exchanges[step], {str(file.digest): file for file in files})


def _rebuilt(journal: Journal, record: RunRecord, step: int) -> Request:
    prompts = _prompts_up_to(record, step)
    added = [item for prompt in prompts for item in prompt.adds]
    task_at = next(position for position, item in enumerate(added) if item.text is not None)
    latest = [prompt for prompt in prompts if prompt.tools is not None][-1]
    setup, recalled = setup_at(record.setups, step), Recalled()
    if isinstance(first := record.steps[1], RecallEntry) and first.facts.stage == "recall":
        recalled = cast(Recalled, first.payload.output)
    messages = [_message(journal, record, item, setup) for item in added]
    compaction = record.step(step, ModelEntry).payload.output.compaction
    return Request(
        prompts[0].system or system_prompt(setup, recalled, typed=latest.typed),
        compacted(messages, task_at, compaction, setup.wording),
        tuple(tool for tool in setup.tools if tool.name in (latest.tools or ())),
        settings=setup.all_settings,
        output_schema=setup.output.schema if setup.output and latest.typed else None,
    )


def _prompts_up_to(record: RunRecord, step: int) -> list[Prompt]:
    """The input of that step and of each that it continues, oldest first."""
    prompts: list[Prompt] = []
    number: int | None = step
    while number is not None and len(prompts) <= step:
        entry = record.step(number, ModelEntry)
        if (prompt := entry.payload.input) is None:
            raise DamagedEntryError(entry.seq)
        prompts.append(prompt)
        number = prompt.continues
    return prompts[::-1]


def _message(journal: Journal, record: RunRecord, item: Added, setup: Setup) -> Message:
    if item.entry is not None:
        return history_message(journal.get(item.entry, Entry), setup.wording)
    if item.step is None:
        return with_attachments(Message("user", item.text or ""), item.attachments)
    if isinstance(entry := record.steps[item.step], ToolEntry):
        return result_message(entry, setup_at(record.setups, item.step + 1).wording)
    return record.step(item.step, ModelEntry).message
