"""Which tools a program would run again, since it runs them itself and the file cannot stand in."""

import re
from collections.abc import Collection

from agentdb.base.text import brief
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.journal.kinds.runs import IntentEntry
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry
from agentdb.runs.record import RunRecord


def is_call_of(asked_for: str, function: str) -> bool:
    """A client puts its server's name before that of an MCP tool, as in `mcp__shop__pay`."""
    return bool(re.search(rf"(?:^|[\W_]){re.escape(function)}\Z", asked_for))


def require_leave(host: Host, record: RunRecord, before: int, allowed: Collection[str]) -> None:
    """For going on with the steps `before` that one."""
    tools = [] if "all" in allowed else [t for t in _own_tools(record, before) if t not in allowed]
    names = ", ".join(tools := [brief(tool, 64) for tool in tools])
    question = f"The program would run its own tools again: {names}. Go on?"
    if tools and host.listener.ask(question, ("no", "yes")) != "yes":
        flags = " ".join(f"--repeat {tool}" for tool in tools)
        raise UsageError(
            f"Run {record.id} was not started, since the program would run its own tools again: "
            f"{names}. If that does no harm, add {flags}, or repeat= in Python. A tool that is "
            "recorded, by @agentdb.recorded or `agentdb tap`, never runs twice."
        )


def _own_tools(record: RunRecord, before: int) -> list[str]:
    """Also those of the last reply, which may have run though no later request says so."""
    recorded = [step for _, step in record.steps_of(ToolEntry) if step.facts.intent]
    answered = {(step.facts.asked_by, step.payload.input.id) for step in recorded if step.body}
    intents = [event for event in record.events if isinstance(event, IntentEntry)]
    functions = {str(step.name) for step in recorded} | {str(intent.name) for intent in intents}
    ran_itself = {s.name for _, s in record.steps_of(ToolEntry) if not s.facts.intent}
    calls = (
        call.name
        for number, step in record.steps_of(ModelEntry)
        if number < before and step.status == "ok"
        for call in step.message.tool_calls
        if (number, call.id) not in answered or not call.id
        if call.name not in functions
        if call.name in ran_itself or not any(is_call_of(call.name, name) for name in functions)
    )
    return list(dict.fromkeys(calls))
