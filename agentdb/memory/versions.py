"""What memories, messages and decisions share: versions in time, and one search index."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

from agentdb.base.text import one_line
from agentdb.base.times import Moment, format_time, parse_time
from agentdb.base.words import sentences
from agentdb.host import Host
from agentdb.host.settings import Chunking
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.kinds.bookkeeping import HISTORY, Removal
from agentdb.journal.kinds.knowledge import (
    Decided,
    DecisionEntry,
    MemoryEntry,
    MessageEntry,
    Recallable,
    Remembered,
    Said,
)
from agentdb.journal.rows import WRITTEN_AT
from agentdb.journal.users import FOR_ALL, SHARED, acting_on
from agentdb.search.chunking import split
from agentdb.search.hybrid import HybridIndex
from agentdb.search.items import Searcher
from agentdb.search.models import Models
from agentdb.search.vector_queue import MEMORIES, Embeddable

R = TypeVar("R", bound=Recallable)

EXPERIENCE = ("episodic", "pattern")  # tiers that hold runs, by their ids
IS_FOR_ALL = f"(SELECT {FOR_ALL} FROM entries WHERE seq = m.entry)"
_UNSEARCHED = ("residual", "preference")
_PIECES = Chunking("fixed", 256, 32)  # not a setting: the index must be told the same text again
_LEAST_REMARK, _MOST_REMARKS = 16, 8  # in characters, and for one piece
_END_OF_TIME = "9999"

# Whether a row `m` of a projection was current at the time :then. Ending is an entry too.
KNOWN = (
    f"(:then = '{_END_OF_TIME}' "
    f"OR (SELECT {WRITTEN_AT('')} FROM entries WHERE seq = m.entry) <= :then) "
    "AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry "
    f"AND (status = '{HISTORY}' OR {WRITTEN_AT('')} <= :then))"
)
_VALID = f"coalesce(m.expires_at > :now, 1) AND {KNOWN}"
# A user's key hides a shared one, and their conversation a shared one of the same id.
_OF_THE_READER = (
    "SELECT 1 FROM memory_versions AS own WHERE own.user_id = :reader AND own.tier = m.tier "
    "AND own.namespace = m.namespace"
)
_NOT_HIDDEN = (
    f"NOT iif(m.tier = 'message', EXISTS ({_OF_THE_READER}), "
    f"EXISTS ({_OF_THE_READER} AND own.key = m.key AND {_VALID.replace('m.', 'own.')}))"
)

_UNIT_LETTERS = 3  # up to here, as in Mb and MB, any difference of case may be one of meaning


class Versions:
    """The table `memory_versions` and its index. Only the modules of this folder give it SQL."""

    def __init__(
        self, journal: Journal, host: Host, models: Models, index: HybridIndex | None = None
    ) -> None:
        """A user's versions are given the file's `index`, since all users share one."""
        self.journal = journal
        self.store = journal.store
        self.host = host
        self.models = models
        self.index = index or HybridIndex(
            self.store, host, models, MEMORIES, "memory_terms", self._pieces
        )
        if index is None:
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

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A caller's own write. What is new gets its vectors."""
        with self.store.call():
            yield
            self.index.queue.embed_pending()

    def make_findable(self, entry: Entry) -> None:
        if pieces := self.in_context(entry):
            self.index.add(entry.seq, pieces)

    def own(
        self, where: str, parameters: dict[str, Any], as_of: Moment | None = None, tail: str = ""
    ) -> list[int]:
        """The valid versions of the journal's user or, without one, the shared versions."""
        return self._valid(where, parameters | {"user": self.journal.user_id}, as_of, tail)

    def valid(
        self, where: str, parameters: dict[str, Any], as_of: Moment | None = None, tail: str = ""
    ) -> list[int]:
        """`own`, and then the shared versions that those do not hide. `tail` applies to each."""
        user = self.journal.user_id
        for_all = f"({where}) AND (+tier = 'message' OR {IS_FOR_ALL})"
        if not user:
            return self.own(for_all if self.is_among_strangers else where, parameters, as_of, tail)
        found = self._valid(where, parameters | {"user": user}, as_of, tail)
        shared = parameters | {"user": SHARED, "reader": user}
        return found + self._valid(f"{for_all} AND {_NOT_HIDDEN}", shared, as_of, tail)

    @property
    def is_among_strangers(self) -> bool:
        """Whether the runs without a user may be other people's."""
        return self.journal.user is not None or acting_on(self.store).is_anonymous

    def latest_decisions(self, agent: str | None, limit: int, as_of: Moment | None) -> list[int]:
        """The entries, newest first. Without a user, they are everybody's."""
        where = "(:agent IS NULL OR (SELECT name FROM entries WHERE seq = m.entry) = :agent)"
        given, tail = {"agent": agent, "limit": limit}, "ORDER BY position DESC LIMIT :limit"
        if not self.is_among_strangers:
            sql = f"SELECT entry FROM memory_versions AS m WHERE tier = 'decision' AND {where}"
            return self.store.column(f"{sql} AND {_VALID} {tail}", given | self.times(as_of))
        found = self.valid(f"tier = 'decision' AND namespace = '' AND {where}", given, as_of, tail)
        return sorted(found, reverse=True)[:limit]

    def reader(self, own: Sequence[int]) -> Searcher | None:
        if not self.journal.users.exist():
            return None
        user, sql = (
            self.journal.user_id,
            "SELECT count(*) FROM memory_versions WHERE user_id IN ('', ?)",
        )
        return Searcher(user, own, int(self.store.value(sql, (user,))))

    def with_key(self, key: str, *, only_current: bool) -> list[int]:
        """Its user's own memories under a key, in any namespace."""
        where = f"key IN (SELECT value FROM json_each(:keys)) AND tier NOT IN {EXPERIENCE}"
        parameters = {
            "keys": json_list(self.host.redactor.forms_of(key)),
            "user": self.journal.user_id,
        }
        if only_current:
            return self.own(where, parameters)
        sql = f"SELECT entry FROM memory_versions WHERE user_id = :user AND {where}"
        each = (parameters | {"user": user} for user in self.journal.user_ids)
        return [seq for given in each for seq in self.store.column(sql, given)]

    def duplicates_of(self, memory: Remembered) -> list[int]:
        """Every version that says the same in its namespace, whether or not it has ended."""
        where = "fingerprint = ? AND user_id = ? AND +namespace = ?"
        sql = f"SELECT entry FROM memory_versions WHERE {where}"
        seqs = self.store.column(sql, (memory.fingerprint, self.journal.user_id, memory.namespace))
        return [seq for seq, e in self.by_seq(seqs).items() if says_the_same(e.text, memory.text)]

    def every_value_of(self, memory: MemoryEntry) -> list[int]:
        """Under its key, whether or not they have ended."""
        return self.store.column(
            "SELECT entry FROM memory_versions "
            "WHERE user_id = ? AND tier = ? AND namespace = ? AND key = ?",
            (memory.user, memory.name, memory.payload.namespace, memory.payload.key),
        )

    def distilled_from(self, message: MessageEntry) -> list[MemoryEntry]:
        """The facts that came from it, whether or not they have ended."""
        links = self.journal.links_to({message.position, message.seq}).values()
        return [e for some in links for e in some if isinstance(e, MemoryEntry) and e.body]

    def _valid(
        self, where: str, parameters: dict[str, Any], as_of: Moment | None, tail: str
    ) -> list[int]:
        """`where` may name the user itself, to choose how that is looked up."""
        where = where if ":user" in where else f"user_id = :user AND ({where})"
        sql = f"SELECT entry FROM memory_versions AS m WHERE ({where}) AND {_VALID} {tail}"
        return self.store.column(sql, parameters | self.times(as_of))

    def remove_payloads(self, entries: Sequence[Entry], why: Removal) -> int:
        """Remove these payloads, of whatever kind, and their words from this index."""
        gone = {entry.seq for entry in entries}
        with self.store.transaction():
            # A reply is indexed together with the end of the message that it answers.
            messages = [entry.seq for entry in entries if isinstance(entry, MessageEntry)]
            replies = [reply for reply in self._replies_to(messages) if reply.seq not in gone]
            self.index.remove({e.seq: some for e in entries if (some := self.in_context(e))})
            self.index.keywords.remove({reply.seq: self.in_context(reply) for reply in replies})
            count = self.journal.remove_payloads(gone, why)
            for reply in replies:
                self.index.keywords.add(reply.seq, self.in_context(reply))
        return count

    def in_context(self, entry: Entry, shorten: Callable[[str], str] = str) -> list[str]:
        """Its pieces, the first of them after the message that it answers."""
        pieces = _pieces_of(entry)
        if pieces and isinstance(entry, MessageEntry) and entry.facts.previous:
            for before in self.by_seq([entry.facts.previous]).values():
                pieces[0] = "\n".join([*map(shorten, _pieces_of(before)[-1:]), pieces[0]])
        return pieces

    def all_pieces(self) -> Iterator[tuple[int, list[str]]]:
        for seq in self.store.column("SELECT entry FROM memory_versions"):
            yield seq, self.in_context(self.journal.get(seq, Entry))

    def namespaces_of(self, seqs: Iterable[int]) -> list[str]:
        sql = (
            "SELECT DISTINCT namespace FROM memory_versions "
            "WHERE entry IN (SELECT value FROM json_each(?))"
        )
        return self.store.column(sql, (json_list(seqs),))

    def by_seq(self, seqs: Iterable[int]) -> dict[int, Recallable]:
        """Those that still have their text."""
        return {e.seq: e for e in self.journal.fetch(seqs) if e.body and isinstance(e, Recallable)}

    def _replies_to(self, messages: list[int]) -> list[Recallable]:
        sql = (
            "SELECT seq FROM entries WHERE kind = 'message' "
            "AND facts ->> 'previous' IN (SELECT value FROM json_each(?))"
        )
        seqs = self.store.column(sql, (json_list(messages),)) if messages else []
        return list(self.by_seq(seqs).values())

    def _pieces(self, seq: int) -> Embeddable:
        entry = self.journal.get(seq, Entry)
        if isinstance(entry, MessageEntry) and entry.body:
            chunks = split(entry.text, _PIECES)
            pieces = [_remarks(entry.text[chunk.start : chunk.end]) for chunk in chunks]
        else:
            pieces = [[piece] for piece in _pieces_of(entry)]
        return Embeddable(f"{entry.kind} {entry.id}", pieces)


def _remarks(text: str) -> list[str]:
    """A turn often changes its subject, and one vector for all of it would be near to none."""
    least = max(_LEAST_REMARK, len(text) // _MOST_REMARKS)
    remarks = [""]
    for sentence in sentences(text):
        if len(remarks[-1]) >= least:
            remarks.append("")
        remarks[-1] = f"{remarks[-1]} {sentence}".lstrip()
    if len(remarks) > 1 and len(remarks[-1]) < _LEAST_REMARK:
        remarks[-2:] = [" ".join(remarks[-2:])]
    return remarks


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
    return [lead + text[c.start : c.end] for c in split(text, _PIECES)]


def days_between(earlier: str, later: str) -> float:
    span = datetime.fromisoformat(later) - datetime.fromisoformat(earlier)
    return max(span.total_seconds(), 0) / 86400


def fingerprint_of(text: str) -> str:
    """The same for texts that differ only in case, spacing and a final full stop."""
    return hashlib.sha256(one_line(text.casefold()).rstrip(".!").encode()).hexdigest()[:32]


def says_the_same(one: str, other: str) -> bool:
    """For texts with the same fingerprint. Only the case of plain words may differ."""
    pairs = zip(one.rstrip(".! \n").split(), other.rstrip(".! \n").split(), strict=False)
    return all(a == b or _is_plain(a, b, is_first=n == 0) for n, (a, b) in enumerate(pairs))


def _is_plain(a: str, b: str, *, is_first: bool) -> bool:
    letters = a.strip(",;:\"'()")
    if not (letters.isalpha() and a[1:] == b[1:]):
        return False
    return is_first or len(letters) > _UNIT_LETTERS
