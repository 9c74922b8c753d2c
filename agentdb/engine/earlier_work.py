"""Choose the tool calls and results of a conversation's earlier turns that a new turn is shown."""

from collections.abc import Sequence
from itertools import zip_longest

from agentdb.index.chunking import CHARS_PER_TOKEN
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import TombstoneEntry
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.steps import EarlierWork, ModelEntry, ToolEntry
from agentdb.runs.record import RunRecord, load_record


def earlier_work(
    journal: Journal, messages: Sequence[MessageEntry], tokens: int
) -> tuple[EarlierWork, ...]:
    """Whole turns, from the latest back, until they have `tokens`."""
    turns: list[EarlierWork] = []
    for message, following in reversed(list(zip_longest(messages, messages[1:]))):
        if tokens <= 0:
            break
        if not (message.run_id and message.body and message.body.role == "user"):
            continue
        # The answer may come from a resumption of the run that the message began.
        is_answered = following and following.body and following.body.role == "assistant"
        record = load_record(journal, (is_answered and following.run_id) or message.run_id)
        steps = _exchanges(record)
        if steps and not _rests_on_a_retraction(journal, record, steps):
            turns.append(EarlierWork(message.seq, tuple(step.seq for step in steps)))
            tokens -= sum(_tokens_of(step) for step in steps)
    return tuple(reversed(turns))


def _exchanges(record: RunRecord) -> list[Entry]:
    """Each reply whose calls all have results, and those. Nothing, if any text is gone."""
    steps: list[Entry] = []
    for number, asking in [] if record.first_removed() else record.steps_of(ModelEntry):
        count = len(asking.message.tool_calls)
        results = record.steps[number + 1 : number + 1 + count]
        if count and sum(isinstance(step, ToolEntry) for step in results) == count:
            steps += [asking, *results]
    return steps


def _rests_on_a_retraction(journal: Journal, record: RunRecord, steps: list[Entry]) -> bool:
    sources = [record.opening.seq, *(seq for step in steps for seq in step.reads)]
    return any(isinstance(ending, TombstoneEntry) for ending in journal.endings_of(sources))


def _tokens_of(step: Entry) -> int:
    if isinstance(step, ToolEntry):
        output = step.payload.output
        attached = sum(item.tokens for item in output.attachments)
        return (output.shown or len(output.text)) // CHARS_PER_TOKEN + attached
    return (
        len(str(step.message.tool_calls)) // CHARS_PER_TOKEN if isinstance(step, ModelEntry) else 0
    )
