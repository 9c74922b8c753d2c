"""What memories, messages and decisions share: versions in time, and one search index."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from agentdb.base.times import Moment, format_time, parse_time
from agentdb.host import Host
from agentdb.host.settings import Chunking
from agentdb.index.chunking import split
from agentdb.index.hybrid import HybridIndex
from agentdb.journal import Entry, Journal
from agentdb.journal.chain import PROJECTIONS
from agentdb.journal.removal import remove_payloads
from agentdb.models.loading import Models

_SPACE = 1
_PIECES = Chunking("fixed", 256, 32)  # not a setting: the index must be told the same text again
EXPERIENCE = ("episodic", "pattern")  # tiers that hold runs, by their ids
_UNSEARCHED = ("residual", "preference")
_END_OF_TIME = "9999"

# Whether a row `m` of a projection was current at the time :then. Ending is an entry too.
KNOWN = (
    "(SELECT recorded_at FROM entries WHERE seq = m.entry) <= :then "
    "AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry AND recorded_at <= :then)"
)
VALID = f"coalesce(m.expires_at > :now, 1) AND {KNOWN}"


class Shelf:
    def __init__(self, journal: Journal, host: Host, models: Models) -> None:
        self.journal = journal
        self.store = journal.store
        self.host = host
        self.models = models
        self.index = HybridIndex(self.store, host, models, _SPACE, "memory_terms", self._pieces)

    def times(self, as_of: Moment | None = None) -> dict[str, str]:
        """The parameters of KNOWN and VALID."""
        now = self.journal.clock()
        if as_of is None:  # whatever is recorded counts, even if the clock was set back since
            return {"now": format_time(now), "then": _END_OF_TIME}
        return dict.fromkeys(("now", "then"), parse_time(as_of, now))

    def add(self, kind: str, body: Any, **columns: Any) -> Entry:
        with self.store.transaction():
            entry = self.journal.append(kind, body, **columns)
            self.make_findable(entry)
        return entry

    def make_findable(self, entry: Entry) -> None:
        if pieces := self.in_context(entry):
            self.index.add(entry.seq, pieces)

    def valid(
        self, where: str, parameters: dict[str, Any], as_of: Moment | None = None, tail: str = ""
    ) -> list[int]:
        sql = f"SELECT entry FROM memory_versions AS m WHERE ({where}) AND {VALID} {tail}"
        return [entry for (entry,) in self.store.rows(sql, parameters | self.times(as_of))]

    def prune(self, entries: Sequence[int]) -> int:
        with self.store.transaction():
            for entry in self.journal.fetch(entries):
                if entry.body and (pieces := self.in_context(entry)):
                    self.index.remove(entry.seq, pieces)
            if entries:
                self.index.keywords.compact()
            return remove_payloads(self.journal, entries, "pruned")

    def in_context(self, entry: Entry) -> list[str]:
        """Its pieces, the first of them after the message that it answers."""
        pieces = pieces_of(entry)
        if pieces and (previous := entry.facts.get("previous")):
            for before in self.by_seq([previous]).values():
                pieces[0] = "\n".join([*pieces_of(before)[-1:], pieces[0]])
        return pieces

    def rebuild_caches(self, *, queue: bool) -> None:
        with self.store.transaction():
            seqs = self.store.rows("SELECT entry FROM memory_versions")
            entries = (self.journal.fetch(seq)[0] for seq in seqs)
            self.index.rebuild(((e.seq, self.in_context(e)) for e in entries), queue=queue)

    def by_seq(self, seqs: Iterable[int]) -> dict[int, Entry]:
        return {entry.seq: entry for entry in self.journal.fetch(seqs) if entry.body}

    def _pieces(self, seq: int) -> tuple[str, list[str]]:
        (entry,) = self.journal.fetch([seq])
        return f"{entry.kind} {entry.id}", pieces_of(entry)


def occurred_at(entry: Entry) -> str:
    return str(entry.facts.get("occurred_at", entry.recorded_at))


def position_of(entry: Entry) -> int:
    """Its place in a conversation: a revision stands where its original stood."""
    return entry.ends if entry.ends and "revises" in entry.facts else entry.seq


def text_of(entry: Entry) -> str:
    body = entry.body
    if entry.kind == "decision":
        return "\n".join(filter(None, (body["task"], body["decision"], body["rationale"])))
    return str(body["content" if entry.kind == "message" else "text"])


def pieces_of(entry: Entry) -> list[str]:
    """The texts by which an entry is found."""
    if entry.kind not in PROJECTIONS["memory_versions"] or entry.body is None:
        return []
    if (entry.kind == "memory" and entry.name in _UNSEARCHED) or entry.facts.get("trial"):
        return []
    lead = ""
    if entry.kind == "message" and entry.body["speaker"]:
        lead = f"{entry.body['speaker']}: "
    elif entry.kind == "memory" and entry.body["key"] and entry.name not in EXPERIENCE:
        lead = f"{entry.body['key']}: "
    text = text_of(entry)
    return [lead + text[c.start : c.end] for c in split(text, _PIECES, markdown=False)]


def days_between(earlier: str, later: str) -> float:
    span = datetime.fromisoformat(later) - datetime.fromisoformat(earlier)
    return max(span.total_seconds(), 0) / 86400
