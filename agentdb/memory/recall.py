"""Rank facts, episodes and messages together, using speakers, dates and neighbouring turns.

The weights were chosen on the first two LoCoMo conversations.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import msgspec

from agentdb.base.times import Moment
from agentdb.base.words import content_words
from agentdb.index.items import item_of, parts_of
from agentdb.index.ranking import Candidate, best_first, rerank
from agentdb.journal import json_list
from agentdb.journal.kinds.knowledge import MessageEntry, Recallable, Recollection, Remembered, Said
from agentdb.memory.dates import day_of, periods_of, zone_of
from agentdb.memory.versions import EXPERIENCE, Versions

STATED = ("long_term", "short_term", "project")  # the tiers that hold statements, not runs
_OTHER_SPEAKER = 1.0  # taken from a message whose speaker the question does not name
_OTHER_TIME = 1.5
_SHARE_FROM = {-1: 0.1, 1: 0.25, 2: 0.15}  # of a nearby turn's evidence, by its distance
_BACKGROUND = 0.6  # the evidence of a turn that merely belongs to the same chat
_PER_LOGIT = 0.12
_DEPTH = 32
_SPREADING = 40  # the best turns, whose neighbours gain from them
_FEW = 2000  # up to this many allowed entries, filter before ranking; past it, afterwards

# An episode that rests on a fact or a document is as stale as they are.
_FRESH = (
    f"(tier NOT IN {EXPERIENCE} OR NOT EXISTS (SELECT 1 FROM entries AS episode, "
    "json_each(episode.facts, '$.reads') AS ground CROSS JOIN entries AS ending "
    "WHERE episode.seq = m.entry AND ending.ends = ground.value AND ending.recorded_at <= :then))"
)
# A run without memory leaves a decision for audits, but no episode. Other runs are not shown it.
_FROM_A_RUN_WITH_MEMORY = (
    "NOT EXISTS (SELECT 1 FROM entries AS d WHERE d.seq = m.entry AND (d.facts ->> 'private' OR "
    "(SELECT max(kind = 'outcome') > max(kind = 'memory' AND name = 'episodic') FROM entries "
    "WHERE run_id = coalesce(d.run_id, d.facts ->> 'during') AND step IS NULL)))"
)


class Scope(msgspec.Struct, frozen=True):
    tiers: Sequence[str] = (*STATED, "episodic", "message")
    namespaces: dict[str, str] = {}  # a tier that is named here is searched in that one alone
    before: int | None = None  # only messages before this entry
    for_run: bool = False  # a model will be shown the result


def recall(
    versions: Versions, query: str, top_k: int, scope: Scope, as_of: Moment | None = None
) -> list[Recollection]:
    query = versions.host.redactor.text(query).strip()
    return versions.journal.undisturbed(lambda: _recall(versions, query, top_k, scope, as_of))


def _recall(
    versions: Versions, query: str, top_k: int, scope: Scope, as_of: Moment | None
) -> list[Recollection]:
    search = _Search(versions, query, scope, as_of)
    candidates = search.candidates(top_k) if query else []
    if not candidates:
        return []
    candidates = search.weigh_messages(candidates)
    if scorer := versions.models.scorer:
        candidates = rerank(
            candidates,
            max(top_k, _DEPTH),
            lambda some: scorer.relevance(query, [search.text(c) for c in some]),
            _PER_LOGIT,
        )
    best = candidates[:top_k]
    entries = search.entries([_entry(candidate) for candidate in best])
    return [recollection_of(entry, c.score) for entry, c in zip(entries, best, strict=True)]


class _Search:
    def __init__(self, versions: Versions, query: str, scope: Scope, as_of: Moment | None) -> None:
        self._versions = versions
        self._query = query
        self._scope = scope
        self._as_of = as_of
        self._loaded: dict[int, Recallable] = {}
        self._speakers: set[str] = set()

    def entries(self, seqs: Sequence[int]) -> list[Recallable]:
        self._load(seqs)
        return [self._loaded[seq] for seq in seqs]

    def _load(self, seqs: Iterable[int]) -> None:
        self._loaded |= self._versions.by_seq(seq for seq in seqs if seq not in self._loaded)

    def text(self, candidate: Candidate) -> str:
        seq, ordinal = parts_of(candidate.item)
        pieces = self._versions.in_context(self.entries([seq])[0])
        return pieces[ordinal] if ordinal < len(pieces) else ""

    def candidates(self, top_k: int) -> list[Candidate]:
        """Each allowed entry's best piece."""
        allowed = self._allowed(None, f"LIMIT {_FEW + 1}")
        entries, pool = allowed if len(allowed) <= _FEW else None, 3 * top_k
        is_user = self._versions.journal.user is not None
        reader = self._versions.reader(self._allowed(None, own=True) if is_user else ())
        while allowed:
            found = self._versions.index.search(
                self._query, pool, entries, self._without_speakers, reader
            )
            valid = set(allowed if entries else self._allowed([_entry(c) for c in found]))
            best = {_entry(c): c for c in reversed(found) if _entry(c) in valid}
            if len(best) >= min(top_k, len(allowed)) or len(found) < pool:
                return best_first(list(best.values()))
            pool = 4 * len(found)
        return []

    def weigh_messages(self, candidates: list[Candidate]) -> list[Candidate]:
        if "message" not in self._scope.tiers:
            return candidates
        by_entry = {_entry(candidate): candidate for candidate in candidates}
        gains: dict[int, float] = {}
        for entry in self.entries(list(by_entry)[:_SPREADING]):
            surplus = by_entry[entry.seq].evidence - _BACKGROUND
            if isinstance(entry, MessageEntry) and surplus > 0:
                for distance, seq in self._around(entry).items():
                    gains[seq] = gains.get(seq, 0) + _SHARE_FROM[-distance] * surplus
        for seq in self._allowed(list(gains)):
            by_entry.setdefault(seq, Candidate(item_of(seq, 0), 0, 0.1)).evidence += gains[seq]
        now = datetime.fromisoformat(self._versions.times(self._as_of)["now"])
        for entry in self.entries(list(by_entry)):
            if isinstance(entry, MessageEntry):
                if self._speakers and entry.payload.speaker not in self._speakers:
                    by_entry[entry.seq].evidence -= _OTHER_SPEAKER
                periods = periods_of(self._query, now.astimezone(zone_of(entry)).date())
                if periods and not any(p.days_until(day_of(entry)) in range(8) for p in periods):
                    by_entry[entry.seq].evidence -= _OTHER_TIME
        return best_first(list(by_entry.values()))

    def _around(self, message: MessageEntry) -> dict[int, int]:
        """The two turns before a message and the one after it, by their distance."""
        around = {}
        if previous := message.facts.previous:
            around[-1] = previous
            sql = "SELECT facts ->> 'previous' FROM entries WHERE seq = ?"
            around[-2] = self._versions.store.value(sql, (previous,))
        around[1] = self._versions.store.value(
            "SELECT seq FROM entries WHERE facts ->> 'previous' = ?2 AND seq = (SELECT entry "
            "FROM memory_versions WHERE user_id = ?3 AND tier = 'message' AND namespace = ?1 "
            "AND position > ?2 ORDER BY position)",
            (message.payload.conversation, message.position, message.user),
        )
        return {distance: seq for distance, seq in around.items() if seq}

    def _without_speakers(self, items: list[int]) -> str:
        """A name would pull the query's vector toward every greeting that holds it."""
        if "message" not in self._scope.tiers:
            return self._query
        self._load(parts_of(item)[0] for item in items)
        entries = [self._loaded.get(parts_of(item)[0]) for item in items]
        rest = self._query
        messages = (entry for entry in entries if isinstance(entry, MessageEntry))
        for speaker in filter(None, {message.payload.speaker for message in messages}):
            for name in (speaker, *content_words(speaker)[:1]):
                pattern = rf"(?<!\w){re.escape(name)}(?:['\u2019]s)?(?!\w)"
                if re.search(pattern, self._query, re.IGNORECASE):
                    self._speakers.add(speaker)
                    rest = re.sub(pattern, "", rest, flags=re.IGNORECASE)
        return rest if content_words(rest) else self._query

    def _allowed(self, among: list[int] | None, tail: str = "", *, own: bool = False) -> list[int]:
        clauses = []
        parameters: dict[str, Any] = {"among": json_list(among or ()), "before": self._scope.before}
        hint = "" if among is None else "+"  # look the few entries up; do not scan their tier
        for i, tier in enumerate(self._scope.tiers):
            clause = f"{hint}user_id = :user AND {hint}tier = :tier{i}"
            parameters[f"tier{i}"] = tier
            if (namespace := self._scope.namespaces.get(tier)) is not None:
                clause += f" AND {hint}namespace = :namespace{i}"
                parameters[f"namespace{i}"] = self._versions.host.redactor.text(namespace)
            if tier == "message" and self._scope.before:
                clause += " AND +position < :before"
            if tier == "decision":
                clause += " AND (SELECT facts ->> 'trial' FROM entries WHERE seq = m.entry) IS NULL"
                clause += f" AND {_FROM_A_RUN_WITH_MEMORY}" if self._scope.for_run else ""
            clauses.append(f"({clause})")
        where = f"({' OR '.join(clauses) or 0}) AND {_FRESH}"
        if among is not None:
            where += " AND entry IN (SELECT value FROM json_each(:among))"
        find = self._versions.own if own else self._versions.valid
        return find(where, parameters, self._as_of, tail)


def _entry(candidate: Candidate) -> int:
    return parts_of(candidate.item)[0]


def recollection_of(entry: Recallable, score: float) -> Recollection:
    match entry.payload:
        case Remembered(namespace=namespace, key=key, source=source, metadata=metadata):
            tier, speaker = str(entry.name), None
        case Said(conversation=namespace, role=role, speaker=speaker, metadata=metadata):
            tier, key, source, speaker = "message", None, namespace, speaker or role
        case _:
            tier, namespace, key, source, speaker, metadata = "decision", "", None, None, None, {}
    return Recollection(
        id=str(entry.id),
        content=entry.text,
        score=round(score, 6),
        source=source or tier,
        metadata=metadata,
        tier=tier,
        namespace=namespace,
        key=key,
        speaker=speaker,
        at=entry.occurred_at,
        run_id=entry.run_id,
        entry=entry.seq,
        day=day_of(entry).isoformat(),
    )
