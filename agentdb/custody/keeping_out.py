"""Know, among the entries that come from another file, what was erased in this one."""

from collections.abc import Collection, Iterable

from agentdb.base.compat import lazy
from agentdb.custody.copies import Copies
from agentdb.custody.erasure import remove
from agentdb.custody.lookups import Originals, removals_among
from agentdb.custody.parcel import Parcel
from agentdb.journal import Entry
from agentdb.journal.kinds.bookkeeping import ErasureEntry, UserEntry
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.kinds.steps import ToolStep
from agentdb.memory.knowledge import Knowledge


class KeepingOut:
    """Make it before the parcel's entries are appended."""

    def __init__(self, knowledge: Knowledge, parcel: Parcel, originals: Originals) -> None:
        self._knowledge = knowledge
        self._journal = knowledge.journal
        self._parcel = parcel
        self._originals = originals
        self._length = self._journal.length()
        self._has_marks = self._journal.marks.exist()
        self._bare = {e.seq for e in parcel.entries if e.is_excerpt and e.body is None}

    def erased_among(self, seqs: Collection[int]) -> list[int]:
        """Of this file's entries. Not those that came erased, nor by an erasure that both have."""
        removals = removals_among(self._journal, seqs)
        bare = (
            (e.seq for e in self._journal.fetch(seqs) if e.body is None) if self._has_marks else ()
        )
        erased = {
            seq
            for seq, removal in removals.items()
            if removal.how == "erased" and not removal.is_copied
            if removal.hash not in self._parcel.removal_hashes
        }
        # A step that had been pruned, or an excerpt without text, can have shown it too.
        unerased = (s for s in bare if s not in removals or removals[s].how != "erased")
        return sorted(erased | {seq for seq in unerased if seq in self._held})

    def knows(self, entry: Entry) -> bool:
        """Whether a new entry's user, source or excerpt was erased here."""
        journal, enrolled = self._journal, self._parcel.users.get(entry.user)
        if entry.user and (owner := journal.with_id(entry.user, UserEntry)) and owner.body is None:
            return True
        if not self._has_marks:
            return False
        marks = journal.marks
        vault = journal.vaults.new(enrolled.seals if enrolled else {})
        user = vault.restored(enrolled.payload.name) if enrolled else None
        names = marks.of_user(user) if user else []
        # A shared run has the passages that it was shown, but not their documents.
        for reading in entry.body.output.readings if isinstance(entry.body, ToolStep) else ():
            if reading.entry in self._bare:
                names += [marks.of_name("name", of, reading.span.source) for of in {user, None}]
        erasures = marks.erasures(names) if names else []
        if erasures and entry.recorded_at <= journal.get(max(erasures), Entry).recorded_at:
            return True
        if entry.origin and self.erased_among(self._originals.excerpts(entry.origin)):
            return True
        if isinstance(entry, RunEntry) or (
            isinstance(entry, MessageEntry) and not entry.facts.history
        ):
            return False
        return bool(marks.counts([marks.of_entry(entry, user)]))

    def remove_copies_of(self, erased: Iterable[Entry]) -> list[Entry]:
        """Among the new entries. A run that was shown it may have repeated it, so its words go."""
        copies = Copies(self._knowledge, None, lambda _: True, spared=self._length)
        copies.add_erased(erased, whole=True, after=self._length)
        if doomed := copies.doomed:
            remove(self._knowledge, doomed)
        return doomed

    @lazy
    def _held(self) -> set[int]:
        erasures = self._journal.of_kind(ErasureEntry)
        return {seq for erasure in erasures for seq in erasure.payload.seqs}
