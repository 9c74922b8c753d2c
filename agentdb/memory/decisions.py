"""Decisions, and the causal edges between them."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import msgspec

from agentdb.base.records import new_id
from agentdb.base.times import Moment
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Entry, json_list
from agentdb.memory.recall import Scope, recall
from agentdb.memory.versions import Shelf, occurred_at

Relation = Literal["CAUSED", "INFLUENCED", "PRECEDENT_FOR"]
_OTHER_END = {"source": "target", "target": "source"}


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


class Decisions:
    def __init__(self, shelf: Shelf, settle: Callable[[], None]) -> None:
        self._shelf = shelf
        self._store = shelf.store
        self._settle = settle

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
        body = {
            "rationale": rationale,
            "alternatives": alternatives,
            "outcome": outcome,
            "tags": tags,
        }
        with self._store.transaction():
            entry = self._put(task, decision, body, confidence)
            if caused_by:
                self._connect(self._resolve(caused_by), str(entry.id), "CAUSED")
        self._settle()
        return _decision(entry)

    def link(self, source: str, target: str, relation: Relation = "CAUSED") -> None:
        """`source` came first. An edge that would close a cycle is refused."""
        if relation not in get_args(Relation):
            raise UsageError(f'"{relation}" is no relation. Use {", ".join(get_args(Relation))}.')
        with self._store.transaction():
            source, target = self._resolve(source), self._resolve(target)
            if not self._connect(source, target, relation):
                raise UsageError(
                    f"That edge would close a cycle: {target} already leads to {source}."
                )
        self._settle()

    def get(self, id: str) -> Decision:
        return self._load([self._resolve(id)])[0]

    def latest(
        self, limit: int = 20, *, agent: str | None = None, as_of: Moment | None = None
    ) -> list[Decision]:
        seqs = self._shelf.valid(
            "tier = 'decision' AND namespace = '' AND (:agent IS NULL "
            "OR (SELECT name FROM entries WHERE seq = m.entry) = :agent)",
            {"agent": agent, "limit": limit},
            as_of,
            "ORDER BY position DESC LIMIT :limit",
        )
        entries = self._shelf.by_seq(seqs)
        return [_decision(entries[seq]) for seq in seqs]

    def search(self, query: str, top_k: int = 5, *, as_of: Moment | None = None) -> list[Decision]:
        """Precedents, by meaning."""
        hits = recall(self._shelf, query, top_k, Scope(tiers=("decision",)), as_of)
        entries = self._shelf.by_seq(hit.entry for hit in hits)
        return [_decision(entries[hit.entry], hit.score) for hit in hits]

    def chain(self, id: str, *, as_of: Moment | None = None) -> list[Decision]:
        """The decision's ancestors, roots first."""
        return self._load(self._reach(id, "target", as_of)[::-1])

    def impact(self, id: str, *, as_of: Moment | None = None) -> list[Decision]:
        """The decision's descendants, each after all that led to it."""
        return self._load(self._reach(id, "source", as_of))

    def edges(self, id: str, *, as_of: Moment | None = None) -> list[Link]:
        id, then = self._resolve(id), self._shelf.times(as_of)["then"]
        return [Link(other, r, id) for other, r in self._links(id, "target", then)] + [
            Link(id, r, other) for other, r in self._links(id, "source", then)
        ]

    def _resolve(self, id: str) -> str:
        """A decision's id, from a prefix of it or of its run's."""
        journal = self._shelf.journal
        try:
            return journal.resolve(id, "decision")
        except NotFoundError as error:
            try:
                found = self._of_run(journal.resolve_run(id))
            except NotFoundError:
                raise error from None
        if found is None:
            raise NotFoundError(f"Run {id} has not ended, so it has no decision yet.")
        return found

    def _of_run(self, run_id: str) -> str | None:
        sql = "SELECT id FROM entries WHERE run_id = ? AND step IS NULL AND +kind = 'decision'"
        id: str | None = self._store.value(sql, (run_id,))
        return id

    def _put(
        self,
        task: str,
        decision: str,
        fields: dict[str, Any],
        confidence: float | None,
        **columns: Any,
    ) -> Entry:
        """`record`, as part of the caller's transaction."""
        if confidence is not None and not 0 <= confidence <= 1:
            raise UsageError(f"Confidence is from 0 to 1, not {confidence}.")
        accept = self._shelf.host.accept_text
        body = {"task": accept(task, "task"), "decision": accept(decision, "decision"), **fields}
        for name in ("alternatives", "tags"):
            body[name] = [body[name]] if isinstance(body[name], str) else list(body[name])
        facts = {"confidence": confidence, **columns.pop("facts", {})}
        return self._shelf.add("decision", body, id=new_id(), facts=facts, **columns)

    def _connect(self, source: str, target: str, relation: Relation) -> bool:
        """`link`, as part of the caller's transaction. False if that would close a cycle."""
        if self._leads_to(target, source):
            return False
        known = self._store.value(
            "SELECT 1 FROM entries WHERE kind = 'link' AND facts ->> 'target' = ? "
            "AND +(facts ->> 'source') = ? AND name = ?",
            (target, source, relation),
        )
        if not known:
            self._shelf.journal.append(
                "link", name=relation, facts={"source": source, "target": target}
            )
        return True

    def _leads_to(self, start: str, goal: str) -> bool:
        if start == goal:
            return True
        then = self._shelf.times()["then"]
        # Without this test, building a long chain from its end would take quadratic time.
        return bool(self._links(goal, "target", then)) and goal in self._reach(
            start, "source", None
        )

    def _links(self, id: str, end: str, then: str) -> list[tuple[str, str]]:
        """The other ends and the relations of the edges that have `id` at this end."""
        return self._store.rows(
            f"SELECT facts ->> '{_OTHER_END[end]}', name FROM entries "
            f"WHERE kind = 'link' AND facts ->> '{end}' = ? AND recorded_at <= ?",
            (id, then),
        )

    def _reach(self, id: str, end: str, as_of: Moment | None) -> list[str]:
        """Everything reachable from `id`, in topological order, in time linear in its edges."""
        start, then = self._resolve(id), self._shelf.times(as_of)["then"]
        onward: dict[str, list[str]] = {}
        waiting_for: dict[str, int] = {}
        unvisited = [start]
        with self._store.transaction(write=False):
            while unvisited:
                if (current := unvisited.pop()) not in onward:
                    onward[current] = [other for other, _ in self._links(current, end, then)]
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

    def _load(self, ids: list[str]) -> list[Decision]:
        entries = self._shelf.journal.select(
            "id IN (SELECT value FROM json_each(?))", json_list(ids)
        )
        by_id = {entry.id: self._shelf.journal.revised(entry) for entry in entries}
        return [_decision(by_id[id]) for id in ids]


def _decision(entry: Entry, score: float | None = None) -> Decision:
    body = entry.body or {}
    return Decision(
        str(entry.id),
        entry.run_id or entry.facts.get("during"),
        entry.name,
        body.get("task"),
        body.get("decision"),
        body.get("rationale"),
        body.get("alternatives", []),
        entry.status or body.get("outcome"),
        body.get("tags", []),
        entry.facts.get("confidence"),
        occurred_at(entry),
        score,
    )
