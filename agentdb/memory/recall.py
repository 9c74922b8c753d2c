"""Rank facts, episodes and messages together.

A conversation's turns are also weighed by who spoke, and by what was said around them. Those
weights were chosen on the first two LoCoMo conversations.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any

import msgspec

from agentdb.base.times import Moment
from agentdb.base.words import content_words, sentences
from agentdb.journal import json_list
from agentdb.journal.kinds.knowledge import MessageEntry, Recallable, Recollection, Remembered, Said
from agentdb.journal.rows import WRITTEN_AT
from agentdb.memory.dates import asks_when, day_of, periods_of, tells_when, zone_of
from agentdb.memory.versions import EXPERIENCE, IS_FOR_ALL, Versions
from agentdb.search.items import item_of, parts_of
from agentdb.search.ranking import (
    LOWEST_LOGIT,
    Candidate,
    best_excerpts,
    best_first,
    highest_logit,
    rerank,
    score_of,
)

STATED = ("long_term", "short_term", "project")  # the tiers that hold statements, not runs
_DATED = ("message", "episodic")  # the tiers whose time is that of what they tell of
_TOLD_LATER, _OTHER_TIME = 0.8, 1.8  # taken from one that is not of the days asked about
_DAYS_TO_TELL = 7
_PER_LOGIT = 0.12
_POOL, _DEPTH = 100, 32  # candidates that each index gives, and that the reranker reads
_EPISODE_CHARS = 200
_RIVALS = 2  # episodes that the reranker reads for each place in a prompt
_LABEL_CHARS = 100  # with which a prompt cites and dates a memory, at most
_SPREADING = 40  # the best turns, whose neighbours gain from them
_FEW = 2000  # up to this many allowed entries, filter before ranking; past it, afterwards

# An episode that rests on a fact or a document is as stale as they are.
_FRESH = (
    f"(tier NOT IN {EXPERIENCE} OR NOT EXISTS (SELECT 1 FROM entries AS episode, "
    "json_each(episode.facts, '$.reads') AS ground CROSS JOIN entries AS ending "
    "WHERE episode.seq = m.entry AND ending.ends = ground.value "
    f"AND {WRITTEN_AT('ending.')} <= :then))"
)
# A run without memory leaves a decision for audits, but no episode. Other runs are not shown it.
_FROM_A_RUN_WITH_MEMORY = (
    "NOT EXISTS (SELECT 1 FROM entries AS d WHERE d.seq = m.entry AND (d.facts ->> 'private' OR "
    "(SELECT max(kind = 'outcome') > max(kind = 'memory' AND name = 'episodic') FROM entries "
    "WHERE run_id = coalesce(d.run_id, d.facts ->> 'during') AND step IS NULL)))"
)
_ON_THE_DAYS = (
    "EXISTS (SELECT 1 FROM entries AS e, json_each(:days) AS days WHERE e.seq = m.entry AND "
    f"substr(coalesce(e.facts ->> 'occurred_at', {WRITTEN_AT('e.')}), 1, 10) "
    "BETWEEN days.value ->> 0 AND days.value ->> 1)"
)

Turn = tuple[Candidate, MessageEntry]

_OTHER_SPEAKER = 1.1  # taken from a turn whose speaker the question does not name
_TELLS_WHEN = 0.7
_OTHER_SITTING = 0.6  # of what the best turn of its day lacks against the best of all
_BACKGROUND = 0.6  # the evidence of a turn that merely belongs to the same chat
_TO_NEIGHBOUR = 0.14  # of a turn's evidence above that
_TO_ANSWER = 0.5
_TURN_PER_LOGIT = 0.08  # besides what the reranker's opinion counts for every tier


class Room(msgspec.Struct, frozen=True):
    least_scores: dict[str, float]  # by tier
    episodes: int
    chars: int


class Scope(msgspec.Struct, frozen=True):
    tiers: Sequence[str] = (*STATED, "episodic", "message")
    namespaces: dict[str, str] = {}  # a tier that is named here is searched in that one alone
    before: int | None = None  # only messages before this entry
    for_run: bool = False  # a model will be shown the result
    among: list[int] | None = None  # only these entries
    room: Room | None = None  # of a prompt. Only what may get into it needs the reranker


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
    room = scope.room if versions.models.are_the_defaults else None
    if room and "message" not in scope.tiers:  # so most need not even be read from the file
        least = min(room.least_scores.values())
        candidates = [c for c in candidates if _highest_score(c) >= least]
    if not candidates:
        return []
    candidates = search.with_neighbours(candidates)
    weigh_words(search.turns_among(candidates), query, search.speakers)
    search.weigh_dates(candidates)
    candidates = best_first(candidates)
    settled: list[Candidate] = []
    if room:
        settled, candidates = search.settled_and_in_doubt(candidates, room, top_k)
    if candidates and (scorer := versions.models.scorer_for(query)):
        candidates = rerank(
            candidates,
            max(top_k, _DEPTH),
            lambda some: scorer.relevance(query, search.to_rerank(some)),
            _PER_LOGIT,
        )
        weigh_logits(search.turns_among(candidates))
    best = best_first([*settled, *candidates])[:top_k]
    entries = search.entries([_entry(candidate) for candidate in best])
    return [recollection_of(entry, c.score) for entry, c in zip(entries, best, strict=True)]


class _Search:
    def __init__(self, versions: Versions, query: str, scope: Scope, as_of: Moment | None) -> None:
        self._versions = versions
        self._query = query
        self._scope = scope
        self._as_of = as_of
        self._now = datetime.fromisoformat(versions.times(as_of)["now"])
        self._periods = cache(partial(periods_of, query))  # by the day that it is for the asker
        self._loaded: dict[int, Recallable] = {}
        self.speakers: set[str] = set()

    def entries(self, seqs: Sequence[int]) -> list[Recallable]:
        self._load(seqs)
        return [self._loaded[seq] for seq in seqs]

    def _load(self, seqs: Iterable[int]) -> None:
        self._loaded |= self._versions.by_seq(seq for seq in seqs if seq not in self._loaded)

    def to_rerank(self, candidates: list[Candidate]) -> list[str]:
        """An episode holds a whole answer, of which the part that bears on the query will do."""
        texts = list(map(self._text, candidates))
        entries = self.entries([_entry(candidate) for candidate in candidates])
        episodes = [number for number, entry in enumerate(entries) if entry.name == "episodic"]
        excerpts = best_excerpts(self._query, [texts[n] for n in episodes], _EPISODE_CHARS)
        for number, excerpt in zip(episodes, excerpts, strict=True):
            texts[number] = excerpt
        return texts

    def _text(self, candidate: Candidate) -> str:
        seq, ordinal = parts_of(candidate.item)
        pieces = self._versions.in_context(self.entries([seq])[0], prompt_in)
        return pieces[ordinal] if ordinal < len(pieces) else ""

    def candidates(self, top_k: int) -> list[Candidate]:
        """Each allowed entry's best piece."""
        allowed = self._allowed(None, f"LIMIT {_FEW + 1}")
        entries, pool = allowed if len(allowed) <= _FEW else None, max(_POOL, 3 * top_k)
        is_user = self._versions.journal.user is not None
        reader = self._versions.reader(self._allowed(None, own=True) if is_user else ())
        of_the_days = self._of_the_days_asked_about()
        rephrase = self._without_speakers if "message" in self._scope.tiers else None
        while allowed:
            found = self._versions.index.search(
                self._query, pool, entries, rephrase, reader, of_the_days
            )
            valid = set(allowed if entries else self._allowed([_entry(c) for c in found]))
            best = {_entry(c): c for c in reversed(found) if _entry(c) in valid}
            if len(best) >= min(top_k, len(allowed)) or len(found) < pool:
                return best_first(list(best.values()))
            pool = 4 * len(found)
        return []

    def turns_among(self, candidates: list[Candidate]) -> list[Turn]:
        pairs = zip(candidates, self.entries([_entry(c) for c in candidates]), strict=True)
        return [(candidate, entry) for candidate, entry in pairs if isinstance(entry, MessageEntry)]

    def with_neighbours(self, candidates: list[Candidate]) -> list[Candidate]:
        by_entry = {_entry(candidate): candidate for candidate in candidates}
        gains = gains_of_neighbours(self._versions, self.turns_among(candidates[:_SPREADING]))
        neighbours = self._allowed(list(gains)) if gains else []
        for seq in neighbours:
            by_entry.setdefault(seq, Candidate(item_of(seq, 0), 0, 0.1))
        weigh_sittings(self.turns_among(list(by_entry.values())))
        for seq in neighbours:
            by_entry[seq].evidence += gains[seq]
        return list(by_entry.values())

    def settled_and_in_doubt(
        self, candidates: list[Candidate], room: Room, top_k: int
    ) -> tuple[list[Candidate], list[Candidate]]:
        """Those that are shown whatever the reranker says, and those whose fate it decides."""
        entries = self.entries([_entry(candidate) for candidate in candidates])
        if any(isinstance(entry, MessageEntry) for entry in entries):
            return [], candidates  # turns are weighed against each other's logits
        settled: list[Candidate] = []
        in_doubt: list[Candidate] = []
        episodes: set[str] = set()
        chars = 0
        for candidate, entry in zip(candidates, entries, strict=True):
            least = room.least_scores[str(entry.name)]
            if _highest_score(candidate) < least:
                continue
            if entry.name == "episodic":
                if len(episodes) == _RIVALS * room.episodes:
                    continue
                episodes.add(entry.text)
            chars += len(entry.text) + _LABEL_CHARS
            is_sure = score_of(candidate.evidence + _PER_LOGIT * LOWEST_LOGIT) >= least
            (settled if is_sure else in_doubt).append(candidate)
        both = best_first([*settled, *in_doubt])
        is_crowded = len(both) > top_k or len(episodes) > room.episodes or chars > room.chars
        return ([], both) if is_crowded else (settled, in_doubt)

    def weigh_dates(self, candidates: list[Candidate]) -> None:
        entries = self.entries([_entry(candidate) for candidate in candidates])
        for candidate, entry in zip(candidates, entries, strict=True):
            if not isinstance(entry, MessageEntry) and entry.name not in _DATED:
                continue
            periods = self._periods(self._now.astimezone(zone_of(entry)).date())
            delays = {period.days_until(day_of(entry)) for period in periods}
            if periods and 0 not in delays:
                is_told_later = not delays.isdisjoint(range(_DAYS_TO_TELL + 1))
                candidate.evidence -= _TOLD_LATER if is_told_later else _OTHER_TIME

    def _of_the_days_asked_about(self) -> list[int]:
        """Among many that say much the same, these might not be found by their words alone."""
        leeway = timedelta(days=2)  # for the zones of the asker and the teller
        spans = [
            (str(period.first - leeway), str(period.last + leeway))
            for period in self._periods(self._now.date())
        ]
        return self._allowed(None, days=spans) if spans else []

    def _without_speakers(self, items: list[int]) -> str:
        """A name would pull the query's vector toward every greeting that holds it."""
        self._load(parts_of(item)[0] for item in items)
        entries = (self._loaded.get(parts_of(item)[0]) for item in items)
        messages = (entry for entry in entries if isinstance(entry, MessageEntry))
        self.speakers, rest = named_speakers(self._query, messages)
        return rest

    def _allowed(
        self,
        among: list[int] | None,
        tail: str = "",
        *,
        own: bool = False,
        days: Sequence[tuple[str, str]] = (),
    ) -> list[int]:
        if self._scope.among is not None:
            among = self._scope.among if among is None else [*{*among} & {*self._scope.among}]
        clauses = []
        parameters: dict[str, Any] = {"among": json_list(among or ()), "before": self._scope.before}
        hint = "" if among is None else "+"  # look the few entries up; do not scan their tier
        for i, tier in enumerate(t for t in self._scope.tiers if t in _DATED or not days):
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
            if tier == "message" and namespace is None and self._versions.is_among_strangers:
                clause += f" AND (+user_id != '' OR {IS_FOR_ALL})"
            clauses.append(f"({clause})")
        where = f"({' OR '.join(clauses) or 0}) AND {_FRESH}"
        if among is not None:
            where += " AND entry IN (SELECT value FROM json_each(:among))"
        if days:
            where, parameters["days"] = f"{_ON_THE_DAYS} AND {where}", json_list(days)
        find = self._versions.own if own else self._versions.valid
        return find(where, parameters, self._as_of, tail)


def _highest_score(candidate: Candidate) -> float:
    return score_of(candidate.evidence + _PER_LOGIT * highest_logit(candidate))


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


def named_speakers(query: str, messages: Iterable[MessageEntry]) -> tuple[set[str], str]:
    """Those that the query names, and the query without them."""
    named, rest = set(), query
    for speaker in filter(None, {message.payload.speaker for message in messages}):
        for name in (speaker, *content_words(speaker)[:1]):
            pattern = rf"(?<!\w){re.escape(name)}(?:['\u2019]s)?(?!\w)"
            if re.search(pattern, query, re.IGNORECASE):
                named.add(speaker)
                rest = re.sub(pattern, "", rest, flags=re.IGNORECASE)
    return named, rest if content_words(rest) else query


def gains_of_neighbours(versions: Versions, best: list[Turn]) -> dict[int, float]:
    """The evidence that each turn gains from a good match beside it, by entry."""
    gains: dict[int, float] = {}
    for candidate, message in best:
        if (surplus := candidate.evidence - _BACKGROUND) > 0:
            for distance, seq in _around(versions, message).items():
                share = _TO_ANSWER if distance == 1 and "?" in message.text else _TO_NEIGHBOUR
                gains[seq] = gains.get(seq, 0) + share * surplus
    return gains


def weigh_sittings(turns: list[Turn]) -> None:
    """A day that has a good match is likely to have the rest of the answer."""
    sittings = [(message.payload.conversation, day_of(message)) for _, message in turns]
    best: dict[object, float] = {}
    for sitting, (candidate, _) in zip(sittings, turns, strict=True):
        best[sitting] = max(best.get(sitting, 0), candidate.evidence)
    best_of_all = max(best.values(), default=0)
    for sitting, (candidate, _) in zip(sittings, turns, strict=True):
        candidate.evidence -= _OTHER_SITTING * (best_of_all - best[sitting])


def weigh_words(turns: list[Turn], query: str, speakers: set[str]) -> None:
    wants_a_time = asks_when(query)
    for candidate, message in turns:
        if speakers and message.payload.speaker not in speakers:
            candidate.evidence -= _OTHER_SPEAKER
        if wants_a_time and tells_when(message.text):
            candidate.evidence += _TELLS_WHEN


def weigh_logits(turns: list[Turn]) -> None:
    """Lower each turn by how far its logit is below the best, so turns do not push out facts."""
    logits = [candidate.logit for candidate, _ in turns if candidate.logit is not None]
    for candidate, _ in turns if logits else ():
        logit = min(logits) if candidate.logit is None else candidate.logit
        candidate.evidence -= _TURN_PER_LOGIT * (max(logits) - logit)


def prompt_in(previous: str) -> str:
    """The part of a turn that the next one answers: its questions, or else its end."""
    parts = sentences(previous)
    return " ".join([part for part in parts if part.endswith("?")][-2:] or parts[-1:])


def _around(versions: Versions, message: MessageEntry) -> dict[int, int]:
    """The two turns before a message and the two after it, by their distance."""
    around = {}
    if previous := message.facts.previous:
        around[-1] = previous
        sql = "SELECT facts ->> 'previous' FROM entries WHERE seq = ?"
        around[-2] = versions.store.value(sql, (previous,))
    later = versions.store.rows(
        "SELECT position, entry, (SELECT facts ->> 'previous' FROM entries WHERE seq = entry) "
        "FROM memory_versions WHERE user_id = ? AND tier = 'message' AND namespace = ? "
        "AND position > ? ORDER BY position LIMIT 2",
        (message.user, message.payload.conversation, message.position),
    )
    last = message.position
    for distance, (position, seq, follows) in enumerate(later, 1):
        if follows != last:
            break
        around[distance], last = seq, position
    return {distance: seq for distance, seq in around.items() if seq}
