"""The tree of sources, memories and decisions behind an answer."""

from typing import NamedTuple

import msgspec

from agentdb.base.passages import Span
from agentdb.errors import NotFoundError
from agentdb.journal import Entry, Journal
from agentdb.memory.decisions import Decisions
from agentdb.memory.versions import text_of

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


def explain(journal: Journal, decisions: Decisions, id: str) -> Reason:
    """`id` names a run, a decision, a memory or a message."""
    try:
        root = _of_decision(journal, decisions._resolve(id), None)
        start = root
    except NotFoundError as error:
        entry = _memory_named(journal, id, error)
        root = start = _of_entry(journal, entry, None)
        if author := entry.run_id and decisions._of_run(entry.run_id):
            start = _of_decision(journal, author, "written by")
            root.because = [start]
    unexplained, seen = [_Open(start, 0)], set()
    for reason, depth in unexplained:  # breadth first, so each decision opens where it is nearest
        if reason.kind != "decision" or reason.id is None or reason.id in seen:
            continue
        seen.add(reason.id)
        links = [link for link in decisions.edges(reason.id) if link.target == reason.id]
        causes = [_of_decision(journal, link.source, link.relation) for link in links]
        if causes and depth == _MAX_DEPTH:
            causes = [Reason("more", None, f"see `agentdb decisions chain {reason.id[:8]}`")]
        reason.because = [*_what_it_read(journal, reason.id), *causes]
        unexplained += [_Open(cause, depth + 1) for cause in causes]
    return root


def _memory_named(journal: Journal, id: str, otherwise: NotFoundError) -> Entry:
    try:
        return journal.select("id = ?", journal.resolve(id, "memory", "message"))[0]
    except NotFoundError:
        raise otherwise from None


def _what_it_read(journal: Journal, decision_id: str) -> list[Reason]:
    (decision,) = journal.select("id = ?", decision_id)
    where = "run_id = ? AND step IS NULL AND +kind = 'provenance'"
    reasons = []
    for provenance in journal.select(where, decision.run_id):
        for source in (provenance.body or {}).get("sources", ()):
            relation = (
                "read"
                if not source["cited"]
                else "cited"
                if source["verified"]
                else "cited, never read"
            )
            text = Span(source["source"], source["start_line"], source["end_line"]).citation
            reasons.append(Reason("source", None, text, relation, _ended(journal, source["entry"])))
        recalled = journal.select(
            "seq IN (SELECT value FROM json_each(?)) AND +kind IN ('memory', 'message')",
            msgspec.json.encode(provenance.facts["reads"]).decode(),
        )
        reasons += [_of_entry(journal, entry, "recalled") for entry in recalled]
    return reasons


def _of_decision(journal: Journal, id: str, relation: str | None) -> Reason:
    return _of_entry(journal, journal.select("id = ?", id)[0], relation)


def _of_entry(journal: Journal, entry: Entry, relation: str | None) -> Reason:
    entry, text = journal.revised(entry), "(text removed)"
    if entry.body and entry.kind == "decision":
        text = f"{_short(entry.body['task'])} -> {_short(entry.body['decision'])}"
    elif entry.body:
        text = _short(text_of(entry))
    return Reason(entry.kind, entry.id, text, relation, _ended(journal, entry.seq))


def _ended(journal: Journal, seq: int | None) -> str | None:
    sql = (
        "SELECT iif(kind IN ('end', 'tombstone'), status, 'superseded') FROM entries "
        "WHERE ends = ? ORDER BY seq DESC"
    )
    how: str | None = journal.store.value(sql, (seq,))
    return how


def _short(text: str) -> str:
    text = " ".join(text[: 4 * _TEXT_CHARS].split())
    return text if len(text) <= _TEXT_CHARS else f"{text[:_TEXT_CHARS]}..."
