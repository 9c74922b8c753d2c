"""The program of a run that draws facts from a conversation. It takes some messages at a time."""

from typing import Any, Literal, TypeVar, cast

import msgspec

from agentdb.base.records import Json
from agentdb.base.shapes import Mismatch, shape_of, with_root_inlined
from agentdb.base.text import one_line
from agentdb.engine.model_call import ask
from agentdb.engine.run import Run
from agentdb.engine.steps import Done
from agentdb.journal import Entry
from agentdb.journal.kinds.knowledge import MessageEntry, Recollection
from agentdb.journal.kinds.steps import (
    HistoryEntry,
    MemoryRequest,
    Output,
    Page,
    ReadingFacts,
    RecallEntry,
    RecallFacts,
    ValueEntry,
    ValueInput,
)
from agentdb.memory.dates import day_of
from agentdb.memory.distilled import Counts, NewFact, related_facts, store_facts, unread_messages
from agentdb.runs.result import read_output
from agentdb.runs.stops import RunFailed

T = TypeVar("T")

_BATCH = 20
_FACT_CHARS = 1000


class _Fact(msgspec.Struct):
    text: str
    messages: list[int]


class _Facts(msgspec.Struct):
    facts: list[_Fact]


class _Change(msgspec.Struct):
    action: Literal["add", "replace", "skip"]
    old: list[int] = []


class _Unusable(RunFailed):
    def __init__(self, why: object) -> None:
        super().__init__(f"The model's reply is unusable, so nothing of it was stored: {why}.")


def distil(run: Run) -> str:
    run.steps.stage = "distil"
    while messages := _next_messages(run):
        found = _extract(run, messages)
        known = _related(run, found) if found else []
        changes = _compare(run, found, known, messages)
        _store(run, messages, known, found, changes)
    counts = counts_of(run.steps.record)
    return (
        f"Messages read: {counts.messages}. Facts added: {counts.added}, "
        f"replaced: {counts.replaced}, skipped: {counts.skipped}."
    )


def counts_of(steps: list[Entry]) -> Counts:
    batches = [step.body.output for step in steps if isinstance(step, ValueEntry) and step.body]
    return Counts(*map(sum, zip(*batches, strict=True)))


def _next_messages(run: Run) -> list[MessageEntry]:
    page = Page(run.record.steps[0].seq, _BATCH)  # a fork has that step too

    def read() -> Done:
        seqs = unread_messages(run.core.knowledge, str(run.start.distils), page.before, page.limit)
        return Done(seqs, ReadingFacts(reads=tuple(seqs)))

    return run.messages(run.steps.step(HistoryEntry, page, read, repeatable=True).payload.output)


def _extract(run: Run, messages: list[MessageEntry]) -> list[_Fact]:
    lines = (
        f"{number}. ({day_of(m)}) {m.payload.speaker or 'The user'}: {one_line(m.text)}"
        for number, m in enumerate(messages, 1)
    )
    schema = _schema_of(_Facts, len(messages))
    facts = _ask(run, run.words("extract", messages="\n".join(lines)), _Facts, schema).facts
    for fact in facts:
        if not 0 < len(fact.text.strip()) <= _FACT_CHARS:
            raise _Unusable(f"a fact is empty, or over {_FACT_CHARS:,} characters")
        if not fact.messages or not all(1 <= number <= len(messages) for number in fact.messages):
            raise _Unusable("a fact names no message, or one that was not shown")
    return facts


def _related(run: Run, found: list[_Fact]) -> list[Recollection]:
    texts = [fact.text for fact in found]

    def read() -> Done:
        hits = related_facts(run.core.knowledge, texts)
        return Done(hits, RecallFacts(reads=tuple(hit.entry for hit in hits)))

    step = run.steps.step(RecallEntry, MemoryRequest(search=texts), read, repeatable=True)
    return cast(list[Recollection], step.payload.output)


def _compare(
    run: Run, found: list[_Fact], known: list[Recollection], messages: list[MessageEntry]
) -> list[_Change]:
    """One for each new fact, in order."""
    numbers = list(range(len(known) + 1, len(known) + len(found) + 1))
    if len(known) + len(found) < 2:
        return [_Change("add") for _ in found]
    dated = [(hit.metadata.get("said", hit.day), hit.content) for hit in known]
    dated += [(day_of(messages[max(fact.messages) - 1]), fact.text) for fact in found]
    lines = [f"{n}. ({day}) {one_line(text)}" for n, (day, text) in enumerate(dated, 1)]
    prompt = run.words(
        "compare",
        known="\n".join(lines[: len(known)]) or "(none)",
        new="\n".join(lines[len(known) :]),
    )
    each = {str(number): _schema_of(_Change, max(number - 1, 1)) for number in numbers}
    schema = {"type": "object", "properties": each, "required": list(each)}
    changes = _ask(run, prompt, dict[str, _Change], schema | {"additionalProperties": False})
    if not changes.keys() >= each.keys():
        raise _Unusable("it does not have one change for each new fact")
    if not known:  # the first of all has nothing to repeat or to replace
        changes["1"] = _Change("add")
    for number in numbers:
        change = changes[str(number)]
        if change.action == "replace" and not (
            change.old and all(1 <= old < number for old in change.old)
        ):
            raise _Unusable("it replaces no fact, or one that does not come before")
    return [changes[number] for number in each]


def _store(
    run: Run,
    messages: list[MessageEntry],
    known: list[Recollection],
    found: list[_Fact],
    changes: list[_Change],
) -> None:
    facts = [
        NewFact(
            fact.text.strip(),
            [messages[number - 1] for number in fact.messages],
            change.action == "skip",
            [old - 1 for old in change.old if 1 <= old < number and change.action != "add"],
        )
        for number, (fact, change) in enumerate(zip(found, changes, strict=True), len(known) + 1)
    ]

    def write() -> Done:
        entries = [hit.entry for hit in known]
        counts = store_facts(run.core.knowledge, run.record.id, messages, entries, facts)
        return Done(list(counts), ReadingFacts())

    run.steps.step(ValueEntry, ValueInput("store"), write, atomic=True)


def _ask(run: Run, prompt: str, kind: type[T], schema: Json) -> T:
    transcript, shape = run.transcript(prompt, tools=()), shape_of(kind)
    transcript.output = Output(schema, retries=0)
    try:
        return cast(T, read_output(ask(run, transcript).message.text, shape))
    except Mismatch as mismatch:
        raise _Unusable(mismatch) from None


def _schema_of(kind: type, highest: int) -> Json:
    return cast(Json, _bounded(with_root_inlined(shape_of(kind).schema), highest))


def _bounded(schema: Any, highest: int) -> Any:
    """A small model numbers its own facts, unless the server holds it to the numbers shown."""
    if not isinstance(schema, dict):
        return schema
    bounds = {"minimum": 1, "maximum": highest} if schema.get("type") == "integer" else {}
    return {name: _bounded(part, highest) for name, part in schema.items()} | bounds
