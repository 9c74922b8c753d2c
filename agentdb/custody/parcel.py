"""Pack entries to go to another file. A shared run, a merge and a cluster's runs all travel so."""

import functools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from agentdb.base.roles import Role, values_in
from agentdb.custody.lookups import Originals, removals_among
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.kinds import KINDS
from agentdb.journal.kinds.bookkeeping import (
    HISTORY,
    BaseEntry,
    BaselineEntry,
    EndEntry,
    ErasureEntry,
    FileEntry,
    ReceiptEntry,
    RedactionKeyEntry,
    RemovalEntry,
    SignatureEntry,
    TombstoneEntry,
    UserEntry,
)
from agentdb.journal.kinds.entry import Origin
from agentdb.journal.kinds.knowledge import (
    DecisionEntry,
    DecisionFacts,
    MemoryEntry,
    MemoryFacts,
    MessageEntry,
    MessageFacts,
    Said,
)
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.kinds.steps import (
    ModelEntry,
    ModelFacts,
    ModelOutput,
    ModelStep,
    SetupStep,
    ToolEntry,
    ToolFacts,
)
from agentdb.memory.knowledge import Knowledge

if TYPE_CHECKING:
    AnyEntry = Entry
else:
    AnyEntry = functools.reduce(operator.or_, KINDS.values())

# Its steps and these say how far a run has got. Two files must agree on that.
PROGRESS_KINDS = ("run", "intent", "pause", "resume", "verdict", "outcome", "cancel")
PROGRESS = f"(step IS NOT NULL OR +kind IN {PROGRESS_KINDS})"
_IN = "IN (SELECT value FROM json_each(?))"
_OF_THE_FILE = (
    *(FileEntry, UserEntry, RemovalEntry, ErasureEntry, SignatureEntry, BaseEntry),
    *(BaselineEntry, ReceiptEntry),
)


class Parcel(msgspec.Struct):
    """Entries have the numbers of the file that they were packed in."""

    entries: list[AnyEntry]  # each with its origin
    outside: dict[int, Origin]  # others that they refer to, or that come before them in their runs
    earlier: dict[str, list[int]]  # by run: its progress that is not among `entries`
    inherited: dict[str, list[int]]  # by fork: the opening and the steps that it inherits
    removed: dict[int, str]  # how an entry lost its payload
    removal_hashes: set[str]  # of the entries that say so
    digests: dict[int, str]
    ended: dict[int, str]  # how an entry stopped being current
    users: dict[str, UserEntry]  # by id
    blobs: dict[str, bytes]  # of attachments, by digest


def pack(knowledge: Knowledge, entries: Iterable[Entry]) -> Parcel:
    """These and what belongs with them, and an excerpt of whatever else their steps were shown."""
    journal, store = knowledge.journal, knowledge.journal.store
    whole = {entry.seq: entry for entry in _with_belongings(knowledge, entries)}
    for seq, loss in removals_among(journal, whole).items():
        if loss.how == "withheld":
            del whole[seq]
    needed = {seq for entry in whole.values() for seq in references_in(entry.body, Role.NEEDED)}
    steps = (entry for entry in whole.values() if entry.step is not None)
    shown = {seq for step in steps for seq in (*step.reads, *getattr(step.facts, "hints", ()))}
    excerpts = journal.fetch((needed | shown) - whole.keys())
    runs = {entry.run_id for entry in whole.values() if entry.run_id}
    sql = f"SELECT seq FROM entries WHERE run_id = ? AND seq < ? AND {PROGRESS}"
    last = {entry.run_id: entry.seq for entry in sorted(whole.values(), key=lambda e: e.seq)}
    earlier = {id: [s for s in store.column(sql, (id, last[id])) if s not in whole] for id in runs}
    forks = (e for e in whole.values() if isinstance(e, RunEntry) and e.facts.fork_of)
    inherited = {str(fork.id): _inherited_by(knowledge, fork) for fork in forks}
    named = {seq for some in (*earlier.values(), *inherited.values()) for seq in some}
    for entry in whole.values():
        named.update(references_in([entry.facts, entry.body], Role.REFERENCE), [entry.ends or 0])
    origins = Originals(journal).origins_of({*whole, *named, *needed, *shown})
    packed = [replace(entry, origin=origins[seq]) for seq, entry in whole.items()]
    excerpts = [excerpt_of(e, origins[e.seq], is_needed=e.seq in needed) for e in excerpts]
    # A handler is given whole messages. A model never sees their metadata.
    setups = (entry.body.output for entry in whole.values() if isinstance(entry.body, SetupStep))
    has_handler = any(setup.handler for setup in setups)
    packed += excerpts if has_handler else map(without_metadata, excerpts)
    losses = removals_among(journal, origins)
    users = journal.with_ids({entry.user for entry in packed})
    carried = json_list(entry.seq for entry in packed)
    return Parcel(
        sorted(packed, key=lambda entry: entry.seq),
        {seq: origin for seq, origin in origins.items() if seq not in whole},
        earlier,
        inherited,
        {seq: loss.how for seq, loss in losses.items()},
        {loss.hash for loss in losses.values()},
        dict(
            store.rows(
                f"SELECT seq, digest FROM entries WHERE seq {_IN} AND digest != ''", (carried,)
            )
        ),
        {
            int(e.ends or 0): str(e.status) if isinstance(e, EndEntry) else "ended"
            for e in journal.endings_of(whole)
        },
        {user.user: user for user in users if isinstance(user, UserEntry) and user.body},
        journal.attachments.named_by(entry.body for entry in packed),
    )


def excerpt_of(entry: Entry, origin: Origin, *, is_needed: bool) -> Entry:
    """It has text only if a replay reads it. Otherwise the step itself holds what it was shown."""
    body, facts, id = entry.body if is_needed else None, entry.facts, entry.id
    if isinstance(entry, ModelEntry):
        facts = ModelFacts()
        if body and (reply := entry.payload.output.reply):
            message = replace(reply.message, reasoning=None)
            body = ModelStep(output=ModelOutput(replace(reply, message=message)))
    elif isinstance(entry, ToolEntry):
        facts = ToolFacts()
        if body:
            output = entry.payload.output
            total = output.shown and (output.total or len(output.text))
            output = replace(output, text=output.text[: output.shown], total=total, scores=())
            body = replace(entry.payload, output=output)
    elif isinstance(entry, MessageEntry):
        facts = MessageFacts(entry.occurred_at, utc_offset=entry.facts.utc_offset)
    elif isinstance(entry, MemoryEntry):
        facts = MemoryFacts()
    elif isinstance(entry, DecisionEntry):
        facts, id = DecisionFacts(), None
    elif entry.is_revision:
        facts = replace(facts, revises=None)
    origin = replace(origin, excerpt=True, id=id)
    # `ends` keeps the place of a revision, until it is unpacked.
    place = entry.ends if entry.is_revision else None
    return replace(
        entry, id=id, run_id=None, step=None, ends=place, origin=origin, facts=facts, body=body
    )


def without_metadata(entry: Entry) -> Entry:
    said = entry.body
    return replace(entry, body=replace(said, metadata={})) if isinstance(said, Said) else entry


def is_withheld(journal: Journal, entry: Entry) -> bool:
    """By a snapshot of format 1 or 2."""
    return any(loss.how == "withheld" for loss in removals_among(journal, [entry.seq]).values())


def references_in(value: object, role: Role) -> list[int]:
    return [seq for found, seq in values_in(value) if found is role]


def _with_belongings(knowledge: Knowledge, given: Iterable[Entry]) -> list[Entry]:
    """Their revisions and retractions, the edges between their decisions, keys and salts."""
    journal, entries = knowledge.journal, list(given)
    entries += journal.fetch(entry.position for entry in entries if entry.is_revision)
    entries += [e for e in journal.endings_of(e.seq for e in entries) if e.is_revision]
    endings = journal.endings_of(entry.seq for entry in entries)
    entries += [e for e in endings if isinstance(e, EndEntry | TombstoneEntry)]
    entries += knowledge.decisions.links_into(e.id for e in entries if isinstance(e, DecisionEntry))
    entries += journal.fetch({e.facts.key_salt or 0 for e in entries if isinstance(e, RunEntry)})
    entries += journal.of_kind(RedactionKeyEntry) if entries else []
    return [e for e in entries if not isinstance(e, _OF_THE_FILE) and e.status != HISTORY]


def _inherited_by(knowledge: Knowledge, fork: RunEntry) -> list[int]:
    seqs, line, before = [], [fork], fork.facts.fork_at or 0
    sql = "SELECT seq FROM entries WHERE run_id = ? AND step < ?"
    while (parent := knowledge.journal.with_id(line[-1].facts.fork_of, RunEntry)) and (
        parent.seq < line[-1].seq
    ):
        seqs += [parent.seq, *knowledge.journal.store.column(sql, (parent.id, before))]
        line.append(parent)
        before = min(before, parent.facts.fork_at or before)
    return seqs
