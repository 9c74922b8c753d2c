"""Rebuild what the model was sent at a step, from what each step added."""

from typing import cast

from agentdb.base.records import Message
from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.entry import DamagedEntryError, RemovedError
from agentdb.journal.kinds.steps import (
    Added,
    ModelEntry,
    Prompt,
    Recalled,
    RecallEntry,
    Setup,
    ToolEntry,
)
from agentdb.providers.exchange import Request
from agentdb.providers.toolless import without_tools
from agentdb.runs.exchanges import exchanges_in
from agentdb.runs.messages import (
    compacted,
    history_message,
    result_message,
    system_prompt,
    with_attachments,
)
from agentdb.runs.record import RunRecord, load_record, setup_at
from agentdb.runs.wire_messages import request_of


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
