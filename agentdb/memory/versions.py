"""What memories, messages and decisions share: versions in time, and one search index."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

from agentdb.base.times import Moment, format_time, parse_time
from agentdb.host import Host
from agentdb.host.settings import Chunking
from agentdb.index.chunking import split
from agentdb.index.hybrid import HybridIndex
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.kinds.bookkeeping import Removal
from agentdb.journal.kinds.knowledge import (
    Decided,
    DecisionEntry,
    MemoryEntry,
    MessageEntry,
    Recallable,
    Remembered,
    Said,
)
from agentdb.models.loading import Models

R = TypeVar("R", bound=Recallable)

EXPERIENCE = ("episodic", "pattern")  # tiers that hold runs, by their ids
_UNSEARCHED = ("residual", "preference")
_SPACE = 1
_PIECES = Chunking("fixed", 256, 32)  # not a setting: the index must be told the same text again
_END_OF_TIME = "9999"

# Whether a row `m` of a projection was current at the time :then. Ending is an entry too.
KNOWN = (
    "(SELECT recorded_at FROM entries WHERE seq = m.entry) <= :then "
    "AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry AND recorded_at <= :then)"
)
_VALID = f"coalesce(m.expires_at > :now, 1) AND {KNOWN}"


class Versions:
    """The table `memory_versions` and its index. Only the modules of this folder give it SQL."""

    def __init__(self, journal: Journal, host: Host, models: Models) -> None:
        self.journal = journal
        self.store = journal.store
        self.host = host
        self.models = models
        self.index = HybridIndex(self.store, host, models, _SPACE, "memory_terms", self._pieces)
        self.index.require_current_terms(self.all_pieces)

    def times(self, as_of: Moment | None = None) -> dict[str, str]:
        """The parameters :now, at which values expire, and :then, up to which entries count."""
        now = self.journal.clock()
        if as_of is None:  # whatever is recorded counts, even if the clock was set back since
            return {"now": format_time(now), "then": _END_OF_TIME}
        return dict.fromkeys(("now", "then"), parse_time(as_of, now))

    def add(self, entry: R) -> R:
        with self.store.transaction():
            stored = self.journal.append(entry)
            self.make_findable(stored)
        return stored

    def settle(self) -> None:
        """After a caller's own write: embed what is new, and make a plain copy whole."""
        try:
            self.index.embed_pending()
        finally:
            self.store.checkpoint()

    def make_findable(self, entry: Entry) -> None:
        if pieces := self.in_context(entry):
            self.index.add(entry.seq, pieces)

    def valid(
        self, where: str, parameters: dict[str, Any], as_of: Moment | None = None, tail: str = ""
    ) -> list[int]:
        sql = f"SELECT entry FROM memory_versions AS m WHERE ({where}) AND {_VALID} {tail}"
        return self.store.column(sql, parameters | self.times(as_of))

    def with_key(self, key: str, *, only_current: bool) -> list[int]:
        """The memories under a key, in any namespace."""
        where = f"key = :key AND tier NOT IN {EXPERIENCE}"
        parameters = {"key": self.host.redactor.text(key)}
        if only_current:
            return self.valid(where, parameters)
        return self.store.column(f"SELECT entry FROM memory_versions WHERE {where}", parameters)

    def duplicates_of(self, memory: Remembered) -> list[int]:
        """Every version that says the same in its namespace, whether or not it has ended."""
        sql = "SELECT entry FROM memory_versions WHERE fingerprint = ? AND +namespace = ?"
        return self.store.column(sql, (memory.fingerprint, memory.namespace))

    def remove_payloads(self, entries: Sequence[Entry], why: Removal) -> int:
        """Remove these payloads, of whatever kind, and their words from this index."""
        gone = {entry.seq for entry in entries}
        with self.store.transaction():
            # A reply is indexed together with the end of the message that it answers.
            messages = [entry.seq for entry in entries if isinstance(entry, MessageEntry)]
            replies = [reply for reply in self._replies_to(messages) if reply.seq not in gone]
            for entry in entries:
                if pieces := self.in_context(entry):
                    self.index.remove(entry.seq, pieces)
            for reply in replies:
                self.index.keywords.remove(reply.seq, self.in_context(reply))
            count = self.journal.remove_payloads(gone, why)
            for reply in replies:
                self.index.keywords.add(reply.seq, self.in_context(reply))
            if entries:
                self.index.keywords.compact()
        return count

    def in_context(self, entry: Entry) -> list[str]:
        """Its pieces, the first of them after the message that it answers."""
        pieces = _pieces_of(entry)
        if pieces and isinstance(entry, MessageEntry) and entry.facts.previous:
            for before in self.by_seq([entry.facts.previous]).values():
                pieces[0] = "\n".join([*_pieces_of(before)[-1:], pieces[0]])
        return pieces

    def all_pieces(self) -> Iterator[tuple[int, list[str]]]:
        for seq in self.store.column("SELECT entry FROM memory_versions"):
            yield seq, self.in_context(self.journal.get(seq, Entry))

    def by_seq(self, seqs: Iterable[int]) -> dict[int, Recallable]:
        """Those that still have their text."""
        return {e.seq: e for e in self.journal.fetch(seqs) if e.body and isinstance(e, Recallable)}

    def _replies_to(self, messages: list[int]) -> list[Recallable]:
        sql = (
            "SELECT seq FROM entries WHERE kind = 'message' AND step IS NULL AND seq > ? "
            "AND facts ->> 'previous' IN (SELECT value FROM json_each(?))"
        )
        seqs = self.store.column(sql, (min(messages), json_list(messages))) if messages else []
        return list(self.by_seq(seqs).values())

    def _pieces(self, seq: int) -> tuple[str, list[str]]:
        entry = self.journal.get(seq, Entry)
        return f"{entry.kind} {entry.id}", _pieces_of(entry)


def _pieces_of(entry: Entry) -> list[str]:
    """The texts by which an entry is found."""
    match entry:
        case MessageEntry(body=Said(speaker=label)):
            pass
        case MemoryEntry(body=Remembered(key=key)) if entry.name not in _UNSEARCHED:
            label = None if entry.name in EXPERIENCE else key
        case DecisionEntry(body=Decided()) if not entry.facts.trial:
            label = None
        case _:
            return []
    lead, text = f"{label}: " if label else "", entry.text
    return [lead + text[c.start : c.end] for c in split(text, _PIECES, markdown=False)]


def days_between(earlier: str, later: str) -> float:
    span = datetime.fromisoformat(later) - datetime.fromisoformat(earlier)
    return max(span.total_seconds(), 0) / 86400
