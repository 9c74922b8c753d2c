"""Copy another file's runs into this one."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agentdb.base.roles import Role
from agentdb.base.text import counted
from agentdb.core import Core, key_file_of
from agentdb.custody.erasure import finish
from agentdb.custody.lookups import Originals
from agentdb.custody.parcel import Parcel, is_withheld, pack, references_in
from agentdb.custody.threads import lacking_in, threads_in
from agentdb.custody.unpacking import Unpacked, unpack
from agentdb.errors import StoreError, UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import BaseEntry, BaseFacts, ReceiptEntry
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.verify import verify
from agentdb.memory.knowledge import Knowledge
from agentdb.redact import Redactor
from agentdb.redact.placeholders import is_personal
from agentdb.runs.locks import is_locked
from agentdb.runs.record import family_of, outermost
from agentdb.store import Store

_ENTRIES_AT_ONCE = 400  # in one transaction, so that other writers get their turn
_THREADS_AT_ONCE = 20
_CURRENT = """
SELECT entry FROM (SELECT entry FROM document_versions UNION SELECT entry FROM memory_versions
                   UNION SELECT entry FROM node_versions) AS m
WHERE NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry)
UNION SELECT seq FROM entries WHERE kind = 'distilled' AND step IS NULL
  AND NOT EXISTS (SELECT 1 FROM entries AS ending WHERE ending.ends = entries.seq)
ORDER BY 1
"""
_ERASED = """
SELECT seq FROM removals JOIN entries ON seq BETWEEN first_entry AND last_entry WHERE how = 'erased'
"""


class Merge(msgspec.Struct):
    runs: list[str] = []  # that were added, or that have gone on since they last were
    entries: int = 0
    diverged: list[str] = []  # left out, since they have gone another way in this file
    kept_out: list[str] = []  # came without some of their text, since it was erased in this file
    threads: list[str] = []  # LangGraph's, that were added or have gone on
    diverged_threads: list[str] = []  # left out, since they have gone on or lost text here


def merge(core: Core, path: Path, *, as_current: bool) -> Merge:
    if core.journal.user is not None:
        raise UsageError("A file may hold anybody's runs, so it cannot be merged for one user.")
    with closing(Store(path, readonly=True, notice=lambda _: None)) as store:
        if store.identity == core.store.identity:
            raise UsageError(f"{path} is the file itself. Name another to merge into it.")
        own_key = key_file_of(store).read()
        redactor = Redactor(lambda: own_key or core.host.key())
        source = Knowledge(core.host, Journal(store, lambda: redactor))
        with store.transaction(write=False):
            if not (found := verify(store)).valid:
                raise StoreError(f"{path} does not verify: {found.reason}. Nothing was merged.")
            result = _copy(core, source, as_current)
            _tell_what_differs(core, source.journal, path)
    return result


def _copy(core: Core, source: Knowledge, as_current: bool) -> Merge:
    journal, total, length = core.journal, Unpacked(), core.journal.length()
    runs: dict[str, None] = {}

    def is_busy(run_id: str) -> bool:
        return is_locked(core.store, outermost(journal, run_id))

    for entries in _batches(source.journal, journal, as_current):
        parcel = _under_our_key(core, source.journal, pack(source, entries))
        done = unpack(core.knowledge, parcel, as_current=as_current, is_busy=is_busy)
        runs |= dict.fromkeys(filter(None, (entry.run_id for entry in done.written)))
        total.diverged += done.diverged
        total.kept_out += done.kept_out
    threads, left_out = _copy_threads(core, source) if as_current else ([], [])
    if added := journal.length() - length:
        journal.append(BaseEntry(facts=BaseFacts(source.journal.file_id(), source.journal.head())))
    if total.kept_out:
        finish(core)
    if as_current:
        core.knowledge.embed_pending()
    kept_out = dict.fromkeys(filter(None, (entry.run_id for entry in total.kept_out)))
    diverged = dict.fromkeys(total.diverged)
    return Merge(list(runs), added, list(diverged), list(kept_out), threads, left_out)


def _copy_threads(core: Core, source: Knowledge) -> tuple[list[str], list[str]]:
    """The names of those that came, and of those that could not. None is split."""
    came, left_out, threads = [], [], threads_in(source)

    def packed(entries: list[Entry]) -> Parcel:
        return _under_our_key(core, source.journal, pack(source, entries))

    while some := list(islice(threads, _THREADS_AT_ONCE)):
        with core.store.transaction():
            entries: list[Entry] = []
            for thread in some:
                if (new := lacking_in(core.knowledge, source, thread, packed)) is None:
                    left_out.append(thread.name)
                elif new:
                    came.append(thread.name)
                    entries += new
            unpack(core.knowledge, packed(entries), as_current=True)
    return came, left_out


def _under_our_key(core: Core, source: Journal, parcel: Parcel) -> Parcel:
    """So that its values outlast the other file's key, and a user is known by the same name."""
    theirs = source.vaults.new()
    for number, entry in enumerate(parcel.entries):
        if entry.seals:
            seals = theirs.sealed_anew(entry.seals, core.host.key())
            parcel.entries[number] = replace(entry, seals=seals)
    personal = (name for entry in parcel.entries for name in entry.seals if is_personal(name))
    if any(personal) and source.marks.key != core.journal.marks.key:
        core.host.notice_once(
            "That file has another redaction key, so a look-up by a personal value misses its "
            "entries. Give files that you merge the same AGENTDB_REDACTION_KEY."
        )
    for id, user in parcel.users.items():
        if user.seals:
            ours = core.journal.vaults.new(user.seals)
            body = ours.sealing().record(source.vaults.new(user.seals).restored(user.body))
            parcel.users[id] = replace(user, body=body, seals=ours.seals_for(body))
    return parcel


def _batches(source: Journal, target: Journal, as_current: bool) -> Iterator[list[Entry]]:
    """A run is never split, so a merge that is stopped leaves none that could resume too early."""
    theirs, ours, batch, seen = Originals(source), Originals(target), list[Entry](), set[str]()

    def is_known(run_id: str) -> bool:
        seq = source.last_seq_of_run(run_id)
        ending = source.store.value(
            "SELECT max(seq) FROM entries WHERE ends = (SELECT seq FROM entries WHERE id = ?)",
            (run_id,),
        )
        return all(ours.find(origin, s) for s, origin in theirs.origins_of([seq, ending]).items())

    for run_id in source.run_ids():
        family = [] if run_id in seen else family_of(source, run_id)
        seen.update(family)
        if not all(map(is_known, family)):
            batch += _with_what_they_read(source, family)
        if len(batch) >= _ENTRIES_AT_ONCE:
            yield batch
            batch = []
    yield batch
    current = source.store.column(_CURRENT) if as_current else []
    for start in range(0, len(current), _ENTRIES_AT_ONCE):
        yield source.fetch(current[start : start + _ENTRIES_AT_ONCE])


def _with_what_they_read(journal: Journal, run_ids: list[str]) -> list[Entry]:
    """And what they wrote. An entry of another run comes with that run."""
    opening = journal.with_id(run_ids[0], RunEntry)
    if opening and is_withheld(journal, opening):
        run_ids = run_ids[1:]
    own = [entry for id in run_ids for entry in journal.of_run(id)]
    named = (seq for entry in own for seq in references_in(entry.facts, Role.REFERENCE))
    return [*own, *(e for e in journal.fetch(set(named)) if not (e.run_id or e.is_excerpt))]


def _tell_what_differs(core: Core, source: Journal, path: Path) -> None:
    """A file is only data, so its erasures erase nothing here."""
    notice, ours = core.host.listener.notice, Originals(core.journal)
    origins = Originals(source).origins_of(source.store.column(_ERASED))
    here = core.journal.fetch(filter(None, (ours.find(o, seq) for seq, o in origins.items())))
    if held := [entry for entry in here if entry.body is not None]:
        example = held[0].run_id or held[0].id or held[0].seq
        notice(
            f"{path} has erased the text of {counted(len(held), 'entry')} that this file still "
            f"holds, such as {example}. Run the same `forget` here."
        )
    receipts = (entry.facts.run for entry in source.of_kind(ReceiptEntry))
    if lacking := [id for id in receipts if not core.journal.with_id(id, RunEntry)]:
        notice(f"{path} has {counted(len(lacking), 'run')} in shards. Merge those files too.")
