"""Decide which of the documents, memories and messages that come from another file are current."""

from msgspec.structs import replace

from agentdb.custody.lookups import removals_among
from agentdb.custody.retraction import is_a_conclusion
from agentdb.custody.revision import revise
from agentdb.journal import Entry
from agentdb.journal.kinds.bookkeeping import HISTORY
from agentdb.journal.kinds.knowledge import (
    DocumentEntry,
    GraphEntry,
    GraphPart,
    Recallable,
    Remembered,
    Version,
)
from agentdb.journal.kinds.runs import RunEntry
from agentdb.memory.knowledge import Knowledge

Findable = Recallable | DocumentEntry | GraphEntry

_CURRENT = "user_id = ? AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry)"


class Arrivals:
    """`length` is the chain's before they came. Unless `as_current`, all of them are history."""

    def __init__(self, knowledge: Knowledge, length: int, as_current: bool) -> None:
        self._knowledge = knowledge
        self._journal = knowledge.journal
        self._length = length
        self._as_current = as_current
        self._ended: set[int] = set()  # in the other file

    def may_end(self, seq: int, by: Entry, ended: str | None) -> bool:
        """Whether a new entry, which has `ended` in that way there, may end this one here."""
        if seq > self._length or (self._as_current and ended != HISTORY):
            return True
        entry = self._journal.get(seq, Entry)
        retracts_a_copy = by.status == "invalidated" and entry.origin is not None
        return retracts_a_copy or entry.body is None or bool(self._journal.how_ended(seq))

    def before(self, entry: Entry) -> None:
        """Call it before the entry is appended."""
        if entry.ends and entry.ends not in self._ended:  # else it has never been indexed
            self._knowledge.library.unindex(e for e in self._journal.fetch([entry.ends]) if e.body)

    def after(self, entry: Entry, ended: str | None) -> None:
        if not isinstance(entry, Findable) or entry.body is None:
            return
        if entry.is_excerpt or not self._as_current:
            self._journal.end(entry.seq, HISTORY)
        elif ended:
            self._ended.add(entry.seq)
        elif self._was_retracted(entry):
            self._journal.end(entry.seq, "invalidated")
        elif not self._displaces_rivals(entry):
            self._journal.end(entry.seq, "superseded")
        versions = self._knowledge.versions
        if ended or self._journal.how_ended(entry.seq):
            if pieces := versions.in_context(entry):  # as any memory that has ended, for `as_of`
                versions.index.keywords.add(entry.seq, pieces)
        elif isinstance(entry, DocumentEntry):
            self._knowledge.library.make_findable(entry)
        else:
            versions.make_findable(entry)

    def meet_again(self, seq: int, there: Entry, ended: str | None) -> None:
        """One that came as history becomes current, as a revision, when that is asked for."""
        journal = self._journal
        if not self._as_current or ended or there.is_excerpt or not isinstance(there, Findable):
            return
        entry = journal.get(seq, Entry)
        is_history = (
            journal.how_ended(seq) == HISTORY and journal.with_revisions(entry)[-1].seq == seq
        )
        loss, current = removals_among(journal, [seq]).get(seq), replace(entry, body=there.body)
        if not (is_history and there.body) or (loss and loss.how == "erased") or entry.is_excerpt:
            return
        if not self._was_retracted(current) and self._displaces_rivals(current):
            revise(self._knowledge.of_owner(entry), entry, there.body)

    def settle(self) -> None:
        """What ended them there may not have come along."""
        for seq in sorted(self._ended):
            self._journal.end(seq, HISTORY)

    def _was_retracted(self, entry: Entry) -> bool:
        """Here: the same text of that document, or the run that concluded it."""
        if isinstance(entry.body, Version):
            return bool(self._knowledge.of_owner(entry).library.retraction_of_text(entry.body))
        run = self._journal.with_id(entry.run_id, RunEntry) if entry.run_id else None
        return bool(run and self._journal.how_ended(run.seq) and is_a_conclusion(entry))

    def _displaces_rivals(self, entry: Entry) -> bool:
        """Of several values of one key, the latest is current, in whatever order they came."""
        rivals = self._journal.fetch(set(self._rivals_of(entry)) - self._ended - {entry.seq})
        if any(self._rank(rival) > self._rank(entry) for rival in rivals):
            return False
        self._knowledge.library.unindex(rivals)
        for rival in rivals:
            self._journal.end(rival.seq, "superseded")
        return True

    def _rank(self, entry: Entry) -> tuple[str, str]:
        return self._journal.get(entry.position, Entry).recorded_at, entry.id or ""

    def _rivals_of(self, entry: Entry) -> list[int]:
        values: tuple[str | None, ...]
        match entry.body:
            case Version(source=source, collection=collection):
                where, values = (
                    "document_versions AS m WHERE source = ? AND collection = ?",
                    (source, collection),
                )
            case GraphPart(owner=str(owner)):
                where, values = "node_versions AS m WHERE owner = ?", (owner,)
            case Remembered(key=str(key), namespace=namespace):
                where = "memory_versions AS m WHERE key = ? AND tier = ? AND namespace = ?"
                values = (key, entry.name, namespace)
            case Remembered(fingerprint=fingerprint, namespace=namespace):
                where = "memory_versions AS m WHERE fingerprint = ? AND +key IS NULL "
                where += "AND +tier = ? AND +namespace = ?"
                values = (fingerprint, entry.name, namespace)
            case _:
                return []
        return self._journal.store.column(
            f"SELECT entry FROM {where} AND {_CURRENT}", (*values, entry.user)
        )
