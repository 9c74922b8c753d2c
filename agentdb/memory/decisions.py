"""Decisions, the causal edges between them, and the tree of reasons behind an answer."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, cast, get_args

import msgspec
from msgspec.structs import replace

from agentdb.base.records import as_list, new_id
from agentdb.base.text import brief
from agentdb.base.times import Moment
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.kinds.knowledge import (
    Decided,
    DecisionEntry,
    DecisionFacts,
    LinkEntry,
    LinkFacts,
    MemoryEntry,
    MessageEntry,
    Recallable,
)
from agentdb.journal.kinds.runs import ProvenanceEntry
from agentdb.journal.rows import WRITTEN_AT
from agentdb.journal.users import FOR_ALL, SHARED
from agentdb.memory.recall import Scope, recall
from agentdb.memory.versions import Versions

Relation = Literal["CAUSED", "INFLUENCED", "PRECEDENT_FOR"]
End = Literal["source", "target"]

_TEXT_CHARS = 160
_MAX_DEPTH = 20  # `decisions chain` goes all the way


class Decision(msgspec.Struct, frozen=True):
    id: str
    run_id: str | None
    agent: str | None
    task: str | None  # like the other texts, None once it has been erased
    decision: str | None
    rationale: str | None
    alternatives: list[str]
    outcome: str | None
    tags: list[str]
    confidence: float | None
    recorded_at: str
    score: float | None = None  # from `search`


class Link(msgspec.Struct, frozen=True):
    source: str
    relation: str
    target: str


class DecisionLog:
    """Stores decisions and links, in the caller's transaction. It takes whole ids only."""

    def __init__(self, versions: Versions) -> None:
        self.versions = versions
        self._journal = versions.journal
        self._store = versions.store

    def put(self, entry: DecisionEntry) -> DecisionEntry:
        accept, body, confidence = (
            self.versions.host.accept_text,
            entry.payload,
            entry.facts.confidence,
        )
        if confidence is not None and not 0 <= confidence <= 1:
            raise UsageError(f"Confidence is from 0 to 1, not {confidence}.")
        body = replace(
            body,
            task=accept(body.task, "task"),
            decision=accept(body.decision, "decision"),
            alternatives=as_list(body.alternatives),
            tags=as_list(body.tags),
        )
        if entry.run_id is None:  # the one that ends a run is ours, and must not fail it
            self.versions.host.require_within_limit(
                {
                    "rationale": body.rationale,
                    "list of alternatives": body.alternatives,
                    "list of tags": body.tags,
                    "outcome": body.outcome,
                }
            )
        vault = self._journal.vaults.current()
        body = vault.record(body)
        return self.versions.add(
            replace(entry, id=new_id(), body=body, seals=vault.seals_for(body))
        )

    def connect(self, source: str, target: str, relation: Relation) -> bool:
        """Add an edge. False if it would close a cycle."""
        if self._leads_to(target, source):
            return False
        known = self._store.value(
            "SELECT 1 FROM entries WHERE kind = 'link' AND facts ->> 'target' = ? "
            "AND +(facts ->> 'source') = ? AND name = ?",
            (target, source, relation),
        )
        if not known:
            self._journal.append(LinkEntry(name=relation, facts=LinkFacts(source, target)))
        return True

    def resolve(self, id: str) -> str:
        """A decision's id, from a prefix of it or of its run's."""
        try:
            return self._journal.resolve(id, DecisionEntry)
        except NotFoundError as error:
            try:
                found = self.of_run(self._journal.resolve_run(id))
            except NotFoundError:
                raise error from None
        if found is None:
            raise NotFoundError(f"Run {id} has not ended, so it has no decision yet.")
        return found

    def of_run(self, run_id: str | None) -> str | None:
        sql = "SELECT id FROM entries WHERE run_id = ? AND step IS NULL AND +kind = 'decision'"
        return cast(str | None, self._store.value(sql, (run_id,)))

    def links(self, id: str, end: End, as_of: Moment | None = None) -> list[Link]:
        """The edges that have `id` at this end."""
        return self._links(id, end, self.versions.times(as_of)["then"], self._journal.user_id)

    def links_into(self, ids: Iterable[str | None]) -> list[LinkEntry]:
        sql = (
            "SELECT seq FROM json_each(?) CROSS JOIN entries "
            "ON kind = 'link' AND facts ->> 'target' = value"
        )
        return self._journal.fetch(self._store.column(sql, (json_list(ids),)), LinkEntry)

    def reach(
        self, start: str, end: End, as_of: Moment | None = None, *, everybodys: bool = False
    ) -> list[str]:
        """Everything reachable from `start`, in topological order, in time linear in its edges."""
        then = self.versions.times(as_of)["then"]
        user = SHARED if everybodys else self._journal.user_id
        onward: dict[str, list[str]] = {}
        waiting_for: dict[str, int] = {}
        unvisited = [start]
        with self._store.transaction(write=False):
            while unvisited:
                if (current := unvisited.pop()) not in onward:
                    links = self._links(current, end, then, user)
                    onward[current] = [e.target if end == "source" else e.source for e in links]
                    for other in onward[current]:
                        waiting_for[other] = waiting_for.get(other, 0) + 1
                    unvisited += onward[current]
        order, ready = [], deque([start])
        while ready:
            for other in onward.pop(ready.popleft(), ()):
                waiting_for[other] -= 1
                if not waiting_for[other]:
                    order.append(other)
                    ready.append(other)
        return order

    def _leads_to(self, start: str, goal: str) -> bool:
        # Without the test for edges, building a long chain from its end would take quadratic time.
        return start == goal or bool(
            self._links(goal, "target", "9999", SHARED)
            and goal in self.reach(start, "source", everybodys=True)
        )

    def _links(self, id: str, end: End, then: str, user: str) -> list[Link]:
        """A user sees no edge that another has made, nor one that leads to another's decision."""
        far_end = "target" if end == "source" else "source"
        is_visible = (
            "AND coalesce(facts ->> 'user', '') IN ('', :user) "
            f"AND (SELECT coalesce(facts ->> 'user' = :user, {FOR_ALL}) "
            f"FROM entries WHERE id = link.facts ->> '{far_end}')"
        )
        rows = self._store.rows(
            "SELECT facts ->> 'source', name, facts ->> 'target' FROM entries AS link "
            f"WHERE kind = 'link' AND facts ->> '{end}' = :id AND {WRITTEN_AT('')} <= :then "
            f"{is_visible if user else ''}",
            {"id": id, "then": then, "user": user},
        )
        return [Link(*row) for row in rows]


class Decisions:
    """`db.decisions`. An id may be cut to a unique prefix, or be that of the decision's run."""

    def __init__(self, log: Callable[[], DecisionLog]) -> None:
        """`log` is asked each time: the file's own shows everybody's, but not in a user's run."""
        self._get_log = log

    @property
    def _log(self) -> DecisionLog:
        return self._get_log()

    @property
    def _versions(self) -> Versions:
        return self._log.versions

    @property
    def _journal(self) -> Journal:
        return self._versions.journal

    def record(
        self,
        task: str,
        decision: str,
        *,
        rationale: str = "",
        alternatives: Sequence[str] = (),
        outcome: str | None = None,
        tags: Sequence[str] = (),
        confidence: float | None = None,
        caused_by: str | None = None,
    ) -> Decision:
        body = Decided(task, decision, rationale, alternatives, tags, outcome)
        with self._versions.writing(), self._journal.store.transaction():
            entry = self._log.put(DecisionEntry(facts=DecisionFacts(confidence), body=body))
            if caused_by:
                self._log.connect(self._log.resolve(caused_by), str(entry.id), "CAUSED")
        return self._journal.vaults.opened(_decision(entry), [entry.seq])

    def link(self, source: str, target: str, relation: Relation = "CAUSED") -> None:
        """`source` came first. An edge that would close a cycle is refused."""
        if relation not in get_args(Relation):
            raise UsageError(f'"{relation}" is no relation. Use {", ".join(get_args(Relation))}.')
        with self._journal.store.transaction():
            source, target = self._log.resolve(source), self._log.resolve(target)
            if not self._log.connect(source, target, relation):
                raise UsageError(
                    f"That edge would close a cycle: {target} already leads to {source}."
                )

    def get(self, id: str) -> Decision:
        return self._with_ids([self._log.resolve(id)])[0]

    def latest(
        self, limit: int = 20, *, agent: str | None = None, as_of: Moment | None = None
    ) -> list[Decision]:
        return self._at(dict.fromkeys(self._versions.latest_decisions(agent, limit, as_of)))

    def search(self, query: str, top_k: int = 5, *, as_of: Moment | None = None) -> list[Decision]:
        """Precedents, by meaning."""
        hits = recall(self._versions, query, top_k, Scope(tiers=("decision",)), as_of)
        return self._at({hit.entry: hit.score for hit in hits})

    def chain(self, id: str, *, as_of: Moment | None = None) -> list[Decision]:
        """The decision's ancestors, roots first."""
        return self._with_ids(self._log.reach(self._log.resolve(id), "target", as_of)[::-1])

    def impact(self, id: str, *, as_of: Moment | None = None) -> list[Decision]:
        """The decision's descendants, each after all that led to it."""
        return self._with_ids(self._log.reach(self._log.resolve(id), "source", as_of))

    def edges(self, id: str, *, as_of: Moment | None = None) -> list[Link]:
        id = self._log.resolve(id)
        return self._log.links(id, "target", as_of) + self._log.links(id, "source", as_of)

    def _with_ids(self, ids: list[str]) -> list[Decision]:
        seqs = {entry.id: self._journal.revised(entry).seq for entry in self._journal.with_ids(ids)}
        return self._at({seqs[id]: None for id in ids})

    def _at(self, scores: Mapping[int, float | None]) -> list[Decision]:
        entries = {entry.seq: entry for entry in self._journal.fetch(scores, DecisionEntry)}
        found = [_decision(entries[seq], score) for seq, score in scores.items()]
        return self._journal.hand_out(found, list(scores))


def _decision(entry: DecisionEntry, score: float | None = None) -> Decision:
    body = entry.body
    return Decision(
        str(entry.id),
        entry.run_id or entry.facts.during,
        entry.name,
        body.task if body else None,
        body.decision if body else None,
        body.rationale if body else None,
        body.alternatives if body else [],
        entry.status or (body.outcome if body else None),
        body.tags if body else [],
        entry.facts.confidence,
        entry.occurred_at,
        score,
    )


class Reason(msgspec.Struct):
    kind: str  # decision, source, memory, message or more
    id: str | None
    text: str
    relation: str | None = None  # to its parent in the tree
    ended: str | None = None  # how it stopped being current, if it has
    because: list["Reason"] = []


class _Unexplained(NamedTuple):
    reason: Reason
    depth: int


def reasons_for(decisions: DecisionLog, id: str) -> Reason:
    """`id` names a run, a decision, a memory or a message."""
    journal = decisions.versions.journal
    try:
        root = start = _of_decision(journal, decisions.resolve(id), None)
    except NotFoundError as error:
        try:
            (entry,) = journal.with_ids([journal.resolve(id, MemoryEntry, MessageEntry)])
        except NotFoundError:
            raise error from None
        root = start = _of_entry(journal, entry, None)
        if author := decisions.of_run(entry.run_id):
            start = _of_decision(journal, author, "written by")
            root.because = [*root.because, start]
    unexplained, seen = [_Unexplained(start, 0)], set()
    for reason, depth in unexplained:  # breadth first, so each decision opens where it is nearest
        if reason.kind != "decision" or reason.id is None or reason.id in seen:
            continue
        seen.add(reason.id)
        links = decisions.links(reason.id, "target")
        causes = [_of_decision(journal, link.source, link.relation) for link in links]
        if causes and depth == _MAX_DEPTH:
            causes = [Reason("more", None, f"see `agentdb decisions chain {reason.id[:8]}`")]
        reason.because = [*_what_it_read(journal, reason.id), *causes]
        unexplained += [_Unexplained(cause, depth + 1) for cause in causes]
    return root


def _what_it_read(journal: Journal, decision_id: str) -> list[Reason]:
    (decision,) = journal.with_ids([decision_id])
    if (provenance := journal.last_of_run(decision.run_id, ProvenanceEntry)) is None:
        return []
    reasons = []
    for source in provenance.body.sources if provenance.body else ():
        cited = "cited" if source.verified else "cited, never read"
        ended = journal.how_ended(source.entry)
        reasons.append(
            Reason("source", None, source.span.citation, cited if source.cited else "read", ended)
        )
    read = journal.fetch(provenance.reads)
    recalled = (entry for entry in read if isinstance(entry, MemoryEntry | MessageEntry))
    return reasons + [_of_entry(journal, entry, "recalled") for entry in recalled]


def _of_decision(journal: Journal, id: str, relation: str | None) -> Reason:
    return _of_entry(journal, journal.with_ids([id])[0], relation)


def _of_entry(journal: Journal, entry: Entry, relation: str | None) -> Reason:
    entry, text = journal.revised(entry), "(text removed)"
    if isinstance(entry.body, Decided):
        text = f"{brief(entry.body.task, _TEXT_CHARS)} -> {brief(entry.body.decision, _TEXT_CHARS)}"
    elif entry.body and isinstance(entry, Recallable):
        text = brief(entry.text, _TEXT_CHARS)
    journal.note_reads([entry.seq])
    reason = Reason(entry.kind, entry.id, text, relation, journal.how_ended(entry.seq))
    if isinstance(entry, MemoryEntry) and entry.name == "long_term" and entry.reads:
        reason.because = [_of_entry(journal, m, "said") for m in journal.fetch(entry.reads)]
    return reason
