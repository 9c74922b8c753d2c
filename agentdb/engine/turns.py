"""What became of a conversation's earlier turns, which may end late, in a fork, or not at all."""

from collections.abc import Iterator, Sequence, Set

import msgspec

from agentdb.base.text import one_line, shortened
from agentdb.engine.run import Run
from agentdb.journal import Journal
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry
from agentdb.runs.record import RunRecord, family_of, forks_of, last_attempt_of, load_record
from agentdb.runs.result import runs_not_over
from agentdb.runs.waiting import pending_calls

UNSETTLED = "Calls of earlier turns that have not ended. Do not make them again:"
_STATES = {
    "approval": "waits for approval",
    "result": "has begun, and waits for its result",
    "unknown_outcome": "has begun, and waits for someone to check its outcome",
}
_CALL_CHARS = 1000
_MESSAGES_READ = 2000  # a call may wait for longer than its message is in the history
_MOST_DONE = 10  # of one run
_Call = tuple[int, str, object, str]  # the entry that holds it, its tool, its arguments, its state


def runs_of_turns(journal: Journal, messages: Sequence[MessageEntry]) -> dict[int, str]:
    """For each message that began a run: the run that answered it, or else its latest attempt."""
    asked = {m.seq: m.run_id for m in messages if m.run_id and m.payload.role == "user"}
    first_runs, answered = set(asked.values()), dict[str | None, str]()
    for reply in messages:
        if (id := reply.run_id) and reply.payload.role == "assistant":
            opening = None if id in first_runs else journal.with_id(id, RunEntry)
            while opening and (parent := journal.with_id(opening.facts.fork_of, RunEntry)):
                opening = parent if parent.seq < opening.seq else None
            answered.setdefault(opening.id if opening else id, id)
    return {seq: answered.get(id) or _latest_attempt(journal, id) for seq, id in asked.items()}


def _latest_attempt(journal: Journal, id: str) -> str:
    return last_attempt_of(journal, id).id if forks_of(journal, id) else id  # most need no loading


def unsettled_calls(run: Run, shown: Set[int]) -> dict[int, list[str]]:
    """By entry: a line for each call of an unfinished turn that the history has not `shown`."""
    journal, found = run.core.journal, dict[int, list[str]]()
    if not (conversation := run.start.conversation):
        return found
    conversations = run.core.knowledge.conversations
    seqs = conversations.latest(conversation, _MESSAGES_READ, run.record.opening.seq)
    for first in runs_not_over(journal, seqs):
        if not journal.has_ended(id := _latest_attempt(journal, first)):
            for entry, tool, arguments, state in _calls_of(journal, id, shown):
                given = shortened(msgspec.json.encode(arguments).decode(), _CALL_CHARS)
                found.setdefault(entry, []).append(one_line(f"- {tool} {given} {state}"))
    return found


def _calls_of(journal: Journal, run_id: str, shown: Set[int]) -> Iterator[_Call]:
    pending = pending_calls(journal, run_id)
    for id in family_of(journal, run_id):
        if not (record := load_record(journal, id)).has_ended:
            yield from [call for call in _done(record) if call[0] not in shown][-_MOST_DONE:]
            yield from () if pending else _begun(record)
    for call, entry in pending:
        yield entry, call.tool, call.arguments, _STATES[call.waits_for]


def _done(record: RunRecord) -> Iterator[_Call]:
    """Those with effects."""
    readonly = () if record.first_removed(1) else record.setup.readonly_tools
    for step in (*record.steps, *record.ahead.values()):
        if isinstance(step, ToolEntry) and step.body and step.status == "ok":
            call, edit = step.body.input, step.body.output.arguments
            if call.tool not in readonly:
                yield step.seq, call.tool, call.arguments if edit is None else edit, "is done"


def _begun(record: RunRecord) -> Iterator[_Call]:
    begun = {intent.facts.step for intent in record.open_intents()}
    for asked_by, asking in record.steps_of(ModelEntry)[-1:]:
        for step, made in enumerate(asking.message.tool_calls if asking.body else (), asked_by + 1):
            if step in begun:
                yield asking.seq, made.name, made.arguments, _STATES["unknown_outcome"]
