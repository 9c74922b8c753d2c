"""Erase text from the file's bytes. The chain stays valid, and says that it happened.

It works in rounds: plan without a lock, erase in short transactions, and plan again, until nothing
is left. So it keeps no other writer waiting, and a step that read the text meanwhile is found.
"""

import time
from collections.abc import Callable, Iterable, Sequence

from agentdb.core import Core
from agentdb.custody.copies import Copies
from agentdb.custody.mentions import Mentions
from agentdb.custody.report import Erasure, Report
from agentdb.custody.revision import is_revisable, rest_of, revise
from agentdb.custody.selection import Selection, Target, file_of, target_of
from agentdb.errors import NotFoundError, RunLockedError
from agentdb.journal import Entry, Journal
from agentdb.journal.attachments import attachments_of
from agentdb.journal.kinds.bookkeeping import ErasureEntry, ErasureFacts, Traces
from agentdb.journal.kinds.knowledge import (
    DocumentEntry,
    MemoryEntry,
    MessageEntry,
    Recallable,
    Version,
)
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.rows import ranges_of
from agentdb.memory.distilled import read_again
from agentdb.memory.knowledge import Knowledge
from agentdb.runs.locks import is_locked
from agentdb.runs.record import outermost
from agentdb.search.indexer import Folders, forget_file
from agentdb.store.connection import TURN_SECONDS
from agentdb.store.query import drop_statistics

WAIT_SECONDS = 60  # for runs that hold the text
_UNFINISHED = "unfinished erasure"
_BATCH_ENTRIES, _BATCH_CHARS = 500, 30_000  # of one transaction
_QUICKER_IN_BULK = 10
_POLL_SECONDS = 0.01


def forget(core: Core, selection: Selection, *, derived: bool, dry_run: bool) -> Erasure:
    journal, target = core.journal, target_of(core, selection)
    _require_found(target, goes_on=derived or bool(core.store.cached(_UNFINISHED)))

    def derives(run: RunEntry) -> bool:
        return derived and (journal.user is None or run.user in journal.user_ids)

    def plan() -> tuple[Copies, int]:
        return journal.undisturbed(lambda: _plan(target, derives))

    copies, horizon = plan()
    if dry_run:
        return Report(core, target, copies).preview(copies)
    core.store.require_writable()
    if executing := _executing(journal, copies):
        _wait_for(journal, executing, "Nothing was erased")
        copies, horizon = plan()
    report, target.cutoff = Report(core, target, copies), horizon
    while copies.doomed:
        # A run that began meanwhile would write the text again, so its turn is the next round.
        executing = _executing(journal, copies)
        _erase_in_batches(target, copies, horizon, executing, report)
        _wait_for(journal, executing, "Not finished")
        copies, horizon = plan()
    if selection.matching:
        _mend_keywords(core.knowledge, selection.matching)
    finish(core)
    return report.result(copies)


def remove(knowledge: Knowledge, entries: Sequence[Entry]) -> None:
    """Call it in a transaction, and `finish` once that has committed."""
    store, root = knowledge.journal.store, knowledge.host.root
    knowledge.remove_payloads(entries, "erased")
    for entry in entries:
        if isinstance(entry.body, Version):
            forget_file(store, root, entry.body, entry.user)
        elif isinstance(entry, MemoryEntry) and not entry.user and (name := file_of(entry)):
            Folders(store, root).forget([name])
    drop_statistics(store)
    store.cache(_UNFINISHED, "yes")


def finish(core: Core) -> None:
    core.store.scrub()
    if core.store.cached(_UNFINISHED):
        core.store.cache(_UNFINISHED, None)
    core.knowledge.embed_pending()


def _require_found(target: Target, *, goes_on: bool) -> None:
    """goes_on: a thing that is gone will do, if it was erased."""
    for mark, lack in target.lacking:
        if not target.core.journal.marks.counts([mark]):
            raise NotFoundError(f"{lack} Nothing was erased.")
        if not goes_on:
            raise NotFoundError(
                f"{lack} It was erased earlier, and nothing more was erased now. To erase what "
                "runs wrote after they were shown it, add --derived."
            )


def _plan(target: Target, derives: Callable[[RunEntry], bool]) -> tuple[Copies, int]:
    """Also returns how long the chain was before it looked."""
    journal, horizon = target.core.journal, target.core.journal.length()
    whole, mentioned = target.find(), target.mentioned()
    copies = Copies(target.core.shared.knowledge, target.mentions, derives)
    copies.add(whole, whole=True)
    copies.add(mentioned, whole=False)
    for earlier in journal.fetch(journal.marks.erasures(target.names), ErasureEntry):
        held = journal.fetch(earlier.payload.seqs)
        if target.mentions and journal.user is not None:  # that erasure may have been everybody's
            held = [entry for entry in held if entry.user in journal.user_ids]
        held = [entry for entry in held if entry.seq not in copies.whole]
        copies.add_erased(held, whole=earlier.facts.whole, after=earlier.facts.horizon)
    return copies, horizon


def _executing(journal: Journal, copies: Copies) -> dict[str, str]:
    """The runs that hold it and are under way, each with the run whose lock it is under."""
    runs = {*copies.shown, *filter(None, (entry.run_id for entry in copies.doomed))}
    outer = {run_id: outermost(journal, run_id) for run_id in sorted(runs)}
    return {run_id: id for run_id, id in outer.items() if is_locked(journal.store, id)}


def _wait_for(journal: Journal, executing: dict[str, str], state: str) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    own = journal.calling_run and outermost(journal, journal.calling_run)
    for run_id in executing.values():
        while is_locked(journal.store, run_id):
            if run_id == own or time.monotonic() > deadline:
                raise RunLockedError(
                    f"Run {run_id} holds that text, and is being executed right now. {state}. "
                    "Let it end or stop it, and try again."
                )
            time.sleep(_POLL_SECONDS)


def _erase_in_batches(
    target: Target, copies: Copies, horizon: int, executing: dict[str, str], report: Report
) -> None:
    """Newest first: copies go before what they copy, so a second try finds whatever is left."""
    doomed = [entry for entry in copies.doomed if entry.run_id not in executing]
    later = [entry.seq - 1 for entry in copies.doomed if entry.run_id in executing]
    journal, knowledge = target.core.journal, target.core.shared.knowledge
    facts = ErasureFacts(journal.marks.key, min([horizon, *later]), whole=not target.mentions)
    bare = [
        seq
        for seq, entry in copies.held.items()
        if entry.body is None and entry.seq not in report.erased
    ]
    documents, memories = (index.keywords for index in knowledge.indexes)
    bulk = [
        index
        for index, kind in ((documents, DocumentEntry), (memories, Recallable))
        if index.is_large_share(sum(_indexed_chars(e) for e in doomed if isinstance(e, kind)))
    ]
    while doomed:
        batch, room = list[Entry](), _BATCH_CHARS
        while (
            doomed
            and len(batch) < _BATCH_ENTRIES
            and (room > _indexed_chars(doomed[-1]) or not batch)
        ):
            batch.append(entry := doomed.pop())
            is_quick = (documents if isinstance(entry, DocumentEntry) else memories) in bulk
            room -= _indexed_chars(entry) // (_QUICKER_IN_BULK if is_quick else 1)
        with (
            journal.store.transaction(),
            documents.in_bulk(documents in bulk),
            memories.in_bulk(memories in bulk),
        ):
            # Read again, since another erasure may have come first.
            batch = [e for e in journal.fetch(e.seq for e in batch) if e.body is not None]
            rests = _rests_of(batch, copies, target.mentions)
            revised = {
                e.seq: rests.pop(e.seq)
                for e in batch
                if e.seq in rests and is_revisable(journal, e)
            }
            marks = [*target.names, *_marks_of_sources(journal, batch)]
            marks += map(journal.marks.of_rest, rests.values())
            traces = Traces(ranges_of([*bare, *(entry.seq for entry in batch)]), marks)
            _erase(knowledge, batch, revised, copies)
            knowledge.journal.append(ErasureEntry(facts=facts, body=traces))
        report.note(batch, set(revised))
        bare = []
        time.sleep(TURN_SECONDS if doomed else 0)


def _indexed_chars(entry: Entry) -> int:
    if isinstance(entry.body, Version):
        return len(entry.body.text)
    return len(entry.text) if isinstance(entry, Recallable) else 0


def _rests_of(entries: list[Entry], copies: Copies, mentions: Mentions | None) -> dict[int, object]:
    return {
        entry.seq: rest
        for entry in entries
        if mentions and entry.seq not in copies.whole
        if (rest := rest_of(entry, mentions, copies.originals.get(entry.seq, ())))
    }


def _erase(
    knowledge: Knowledge, entries: list[Entry], rests: dict[int, object], copies: Copies
) -> None:
    """rests: the payloads that take the place of some."""
    journal, seqs = knowledge.journal, {entry.seq for entry in entries}
    cut = [entry for entry in entries if entry.seq in rests]
    blobs = journal.attachments.named_by(rests.values())
    owners = {entry.user: entry for entry in cut}
    remove(knowledge, entries)
    parts = {user: knowledge.of_owner(entry) for user, entry in owners.items()}
    for entry in cut:
        files = attachments_of(rests[entry.seq])
        journal.attachments.add({a.digest: blobs[a.digest] for a in files if a.digest})
        revise(parts[entry.user], entry, rests[entry.seq])
    unasked = {fact.seq for fact in copies.unasked}
    if lost := [fact for fact in entries if fact.seq in unasked & seqs]:
        # The messages of a fact that was named would only give it again.
        named = (e for e in copies.held.values() if e.name == "long_term" and e.seq in copies.whole)
        barred = {seq for fact in named if fact.seq not in unasked for seq in fact.reads}
        read_again(journal, {seq for fact in lost for seq in fact.reads} - barred)


def _marks_of_sources(journal: Journal, entries: Sequence[Entry]) -> Iterable[str]:
    names = {id: journal.users.name_of(id) for id in {entry.user for entry in entries}}
    for entry in entries:
        is_said_in_a_run = isinstance(entry, MessageEntry) and entry.run_id
        if not (entry.is_revision or is_said_in_a_run):
            yield from filter(None, [journal.marks.of_entry(entry, names[entry.user])])


def _mend_keywords(knowledge: Knowledge, text: str) -> None:
    """An index that is out of step with the journal would keep terms of the text."""
    if any(index.keywords.holds_removed(text) for index in knowledge.indexes):
        knowledge.rebuild_keywords()
