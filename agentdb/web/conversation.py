"""What was said at each of a run's model calls, alike for our own runs and for recorded ones."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from agentdb.base.records import Json, Message, as_json
from agentdb.journal import Entry
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry
from agentdb.runs.exchanges import exchanges_in, request_of
from agentdb.runs.record import RunRecord
from agentdb.web.markdown_tree import markdown_tree

_THOUGHT_FIELDS = ("thinking", "reasoning", "reasoning_content")
_THOUGHT_TYPES = ("summary_text", "reasoning_text", "reasoning.text", "reasoning.summary")


class Conversation(NamedTuple):
    # By entry: what the model was newly told, what it thought, and its reply as Markdown.
    turns: dict[int, Json]
    # By a program's lane: the system prompt that its agent was first sent, and its tools.
    lanes: dict[str, Json]


def conversation_of(record: RunRecord) -> Conversation:
    kept = list(takewhile(lambda step: step.body, record.steps)) if record.facts.program else []
    exchanges = exchanges_in(kept)
    lanes: dict[str, Json] = {}
    turns: dict[int, Json] = {}
    files = {
        str(f.digest): f for rebuilt in exchanges.values() for f in rebuilt.exchange.attachments
    }
    results = _Results(kept)
    task = record.opening.body.task if record.opening.body else None
    for number, step in record.steps_of(ModelEntry):
        if step.body is None:
            continue
        if rebuilt := exchanges.get(number):
            request = request_of(rebuilt, files)
            if step.facts.lane:
                lane = lanes.setdefault(
                    str(step.facts.lane), {"system": request.system, "tools": []}
                )
                lane["tools"] = list(
                    dict.fromkeys([*lane["tools"], *(t.name for t in request.tools)])
                )
            sent = reversed(request.messages)
            new = list(takewhile(lambda message: message.role != "assistant", sent))[::-1]
            told = [message for message in new if not results.has(message)]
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
    return Conversation(turns, lanes)


class _Results:
    """The tools' results that are steps of a program's run, and so are shown as those."""

    def __init__(self, steps: list[Entry]) -> None:
        tools = [step for step in steps if isinstance(step, ToolEntry)]
        answered = {(step.facts.asked_by, step.payload.input.id) for step in tools}
        self._texts = {step.payload.output.text for step in tools}
        calls = [
            call
            for number, step in enumerate(steps)
            if isinstance(step, ModelEntry)
            for call in step.message.tool_calls
            if (number, call.id) in answered
        ]
        self._ids = {call.id for call in calls if call.id}
        self._names = {call.name for call in calls}

    def has(self, message: Message) -> bool:
        """A program words a result as it likes, and may drop or replace the call's id."""
        return message.role == "tool" and (
            message.call_id in self._ids
            or message.tool in self._names
            or message.text in self._texts
        )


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
