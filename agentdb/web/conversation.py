"""What was said at each of a run's model calls, alike for our own runs and for recorded ones."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from agentdb.base.records import Json, Message, as_json
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry
from agentdb.runs.exchanges import exchanges_in, request_of
from agentdb.runs.record import RunRecord
from agentdb.web.markdown_tree import markdown_tree

_THOUGHT_FIELDS = ("thinking", "reasoning", "reasoning_content")
_THOUGHT_TYPES = ("summary_text", "reasoning_text", "reasoning.text", "reasoning.summary")


def turns_of(record: RunRecord) -> dict[int, Json]:
    """By entry: what the model was newly told, what it thought, and its reply as Markdown."""
    kept = list(takewhile(lambda step: step.body, record.steps)) if record.facts.program else []
    exchanges = exchanges_in(kept)
    turns: dict[int, Json] = {}
    files = {
        str(f.digest): f for rebuilt in exchanges.values() for f in rebuilt.exchange.attachments
    }
    results = {step.payload.output.text for step in kept if isinstance(step, ToolEntry)}
    task = record.opening.body.task if record.opening.body else None
    for number, step in record.steps_of(ModelEntry):
        if step.body is None:
            continue
        if rebuilt := exchanges.get(number):
            sent = reversed(request_of(rebuilt, files).messages)
            new = list(takewhile(lambda message: message.role != "assistant", sent))[::-1]
            told = [m for m in new if m.role != "tool" or m.text not in results]  # else a step
            blocks = rebuilt.reply
        else:
            adds = step.body.input.adds if step.body.input else ()
            told = [Message("user", a.text, attachments=a.attachments) for a in adds if a.text]
            told = [message for message in told if message.text != task or turns]
            blocks = step.message.reasoning.blocks if step.message.reasoning else []
        turns[step.seq] = {
            "told": as_json(told),
            "reasoning": "\n\n".join(dict.fromkeys(_thoughts_in(blocks))),
            "markdown": markdown_tree(step.message.text),
        }
    return turns


def _thoughts_in(value: Any) -> Iterator[str]:
    """The readable parts of any vendor's reasoning."""
    if isinstance(value, dict):
        is_thought = value.get("type") in _THOUGHT_TYPES
        for name, item in value.items():
            if not isinstance(item, str):
                yield from _thoughts_in(item) if name not in ("input", "arguments") else ()
            elif item and (name in _THOUGHT_FIELDS or (is_thought and name in ("text", "summary"))):
                yield item
    elif isinstance(value, list):
        for item in value:
            yield from _thoughts_in(item)
