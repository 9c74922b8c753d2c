"""The tree of sources, memories and decisions behind an answer."""

from typing import NamedTuple

import msgspec

from agentdb.base.text import brief
from agentdb.errors import NotFoundError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import Decided, MemoryEntry, MessageEntry, Recallable
from agentdb.journal.kinds.runs import ProvenanceEntry
from agentdb.memory.decisions import DecisionLog

_TEXT_CHARS = 160
_MAX_DEPTH = 20  # `decisions chain` goes all the way


class Reason(msgspec.Struct):
    kind: str  # decision, source, memory, message or more
    id: str | None
    text: str
    relation: str | None = None  # to its parent in the tree
    ended: str | None = None  # how it stopped being current, if it has
    because: list["Reason"] = []


class _Open(NamedTuple):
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
    unexplained, seen = [_Open(start, 0)], set()
    for reason, depth in unexplained:  # breadth first, so each decision opens where it is nearest
        if reason.kind != "decision" or reason.id is None or reason.id in seen:
            continue
        seen.add(reason.id)
        links = decisions.links(reason.id, "target")
        causes = [_of_decision(journal, link.source, link.relation) for link in links]
        if causes and depth == _MAX_DEPTH:
            causes = [Reason("more", None, f"see `agentdb decisions chain {reason.id[:8]}`")]
        reason.because = [*_what_it_read(journal, reason.id), *causes]
        unexplained += [_Open(cause, depth + 1) for cause in causes]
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
