"""Declare something wrong. It stays on record, but is no longer found."""

import msgspec

from agentdb.custody.selection import (
    entries_named,
    file_of,
    graph_of,
    readers_of_files,
    steps_shown,
    written_by,
)
from agentdb.journal import Entry
from agentdb.journal.kinds.bookkeeping import Grounds, TombstoneEntry
from agentdb.journal.kinds.knowledge import DecisionEntry, MessageEntry, Said, Version, is_renewal
from agentdb.journal.kinds.runs import RunEntry
from agentdb.memory.knowledge import Knowledge
from agentdb.runs.record import forks_of


class Retraction(msgspec.Struct, frozen=True):
    id: str
    kind: str
    runs: list[str]  # that depended on it, directly or not, oldest first
    decisions: list[str]


def invalidate(knowledge: Knowledge, name: str, by: str, reason: str) -> Retraction:
    """Doing it again adds nothing, and lists the dependents as they are now."""
    journal, accept = knowledge.journal, knowledge.host.accept_text
    grounds = Grounds(accept(by, "name of who retracts it"), accept(reason, "reason"))
    with journal.store.transaction():
        targets = entries_named(knowledge, name, only_current=True)
        runs, decisions = _dependents(knowledge, targets)
        knowledge = knowledge.of_owner(targets[0])
        for target in targets:
            if any(isinstance(e, TombstoneEntry) for e in journal.endings_of([target.seq])):
                continue
            if isinstance(target.body, Version):
                knowledge.library.remove([target.seq], "invalidated")
            elif owner := file_of(target):
                knowledge.graph.put(owner, [], [])
            journal.append(TombstoneEntry(ends=target.seq, status="invalidated", body=grounds))
            for entry in _conclusions(knowledge, target):
                if isinstance(entry.body, Version):
                    knowledge.of_owner(entry).library.remove([entry.seq], "invalidated")
                journal.end(entry.seq, "invalidated")
    return Retraction(str(targets[0].id), targets[0].kind, runs, decisions)


def _conclusions(knowledge: Knowledge, entry: Entry) -> list[Entry]:
    """The facts from a message. Or what a run concluded."""
    if isinstance(entry, MessageEntry):
        return [*knowledge.versions.distilled_from(entry)]
    written = written_by(knowledge.journal, str(entry.id)) if isinstance(entry, RunEntry) else []
    for version in (found := list(filter(is_a_conclusion, written))):
        found += filter(is_renewal, knowledge.journal.endings_of([version.seq]))
    return found


def is_a_conclusion(entry: Entry) -> bool:
    """Of what a run wrote, all but the user's words and their signals."""
    is_users = isinstance(entry.body, Said) and entry.body.role == "user"
    return entry.name != "residual" and not is_users


def _dependents(knowledge: Knowledge, targets: list[Entry]) -> tuple[list[str], list[str]]:
    """It errs toward listing: a run that was shown a thing counts as having relied on it."""
    journal, decisions = knowledge.journal, knowledge.decisions
    pending = [*targets, *(part for target in targets for part in graph_of(knowledge, target))]
    pending += journal.with_ids(step.run_id for step in readers_of_files(journal, pending))
    reached = {entry.seq: entry for entry in pending}
    for entry in pending:
        links = journal.links_to({entry.seq, entry.position})
        ids = [step.run_id for seq, some in links.items() for step in steps_shown(some, seq)]
        if isinstance(entry, RunEntry):
            ids += [fork.id for fork in forks_of(journal, str(entry.id))]
            ids += [entry.facts.parent_run, decisions.of_run(entry.id)]
        elif isinstance(entry, DecisionEntry):
            ids += [
                entry.run_id,
                *(link.target for link in decisions.links(str(entry.id), "source")),
            ]
        for other in [*_conclusions(knowledge, entry), *journal.with_ids(ids)]:
            if other.seq not in reached:
                reached[other.seq] = other
                pending.append(other)
    own = {target.id for target in targets}
    others = [
        entry
        for _, entry in sorted(reached.items())
        if entry.id not in own and journal.can_see(entry)
    ]
    runs = [str(entry.id) for entry in others if isinstance(entry, RunEntry)]
    return runs, list({str(entry.id): None for entry in others if isinstance(entry, DecisionEntry)})
