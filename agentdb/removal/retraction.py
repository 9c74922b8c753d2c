"""Declare something wrong. It stays on record, but is no longer found."""

import msgspec

from agentdb.engine.parts import Parts
from agentdb.journal import Entry
from agentdb.removal.targets import entries_named, graph_of, readers_by_entry, written_by
from agentdb.runs.record import forks_of


class Retraction(msgspec.Struct, frozen=True):
    id: str
    kind: str
    runs: list[str]  # that depended on it, directly or not, oldest first
    decisions: list[str]


def invalidate(parts: Parts, name: str, by: str, reason: str) -> Retraction:
    """Doing it again adds nothing, and lists the dependents as they are now."""
    journal, accept = parts.journal, parts.host.accept_text
    body = {"by": accept(by, "name of who retracts it"), "reason": accept(reason, "reason")}
    with journal.store.transaction():
        targets = entries_named(parts, name)
        runs, decisions = _dependents(parts, targets)
        for target in targets:
            if journal.store.value(
                "SELECT 1 FROM retractions WHERE retracted_entry = ?", (target.seq,)
            ):
                continue
            if target.kind == "document" and target.body:
                parts.library.remove([target.seq], "invalidated")
            elif target.kind == "memory" and target.name == "project" and target.body:
                parts.graph._put(target.body["key"], [], [])
            journal.append("tombstone", body, ends=target.seq, status="invalidated")
            for entry in _conclusions(parts, str(target.id)) if target.kind == "run" else ():
                journal.end(entry.seq, "invalidated")
    return Retraction(str(targets[0].id), targets[0].kind, runs, decisions)


def _conclusions(parts: Parts, run_id: str) -> list[Entry]:
    """What a run wrote, but for the user's own words and the signals that come from them."""
    written = written_by(parts, run_id)
    return [e for e in written if e.body.get("role") != "user" and e.name != "residual"]


def _dependents(parts: Parts, targets: list[Entry]) -> tuple[list[str], list[str]]:
    """It errs toward listing: a run that was shown a thing counts as having relied on it."""
    journal, decisions = parts.journal, parts.decisions
    edges = [seq for target in targets for seq in graph_of(parts, target)]
    readers = readers_by_entry(parts, min([*edges, *(target.seq for target in targets)]))
    reached = {entry.seq: entry for entry in (*targets, *journal.fetch(edges))}
    pending = list(reached.values())
    for entry in pending:
        ids, found = [run_id for _, run_id in readers.get(entry.seq, ())], []
        if entry.kind == "run":
            ids += [*forks_of(journal, str(entry.id)), entry.facts.get("parent_run", "")]
            ids.append(decisions._of_run(str(entry.id)) or "")
            found = _conclusions(parts, str(entry.id))
        elif entry.kind == "decision":
            ids += [
                link.target for link in decisions.edges(str(entry.id)) if link.source == entry.id
            ]
            ids.append(entry.run_id or "")
        for other in [*found, *(e for id in set(ids) for e in journal.select("id = ?", id))]:
            if other.seq not in reached:
                reached[other.seq] = other
                pending.append(other)
    own = {target.id for target in targets}
    others = [entry for _, entry in sorted(reached.items()) if entry.id not in own]
    runs, made = ([str(e.id) for e in others if e.kind == kind] for kind in ("run", "decision"))
    return runs, list(dict.fromkeys(made))
