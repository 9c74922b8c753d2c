"""Work out every payload that holds a thing, or a copy of it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from agentdb.base.words import content_words
from agentdb.engine.parts import Parts
from agentdb.journal import Entry
from agentdb.memory.versions import text_of
from agentdb.providers.local import FOOTER, NO_ANSWER
from agentdb.removal.needle import ERASED, Needle
from agentdb.removal.targets import graph_of, readers_by_entry, written_by
from agentdb.runs.record import children_of, family_of, forks_of

_PAGE = 500
_WITHOUT_TEXT = ("worklog", "signature", "setup", "publication")


def holding(parts: Parts, needle: Needle) -> list[Entry]:
    """The entries that hold the text, and the steps whose digests cover it."""
    matches = parts.journal.fetch(_scan(parts, needle))
    return _with_copies(parts, matches, lambda _entry, _task: False)


def copies_of(parts: Parts, targets: list[Entry]) -> list[Entry]:
    """The targets, and whatever a run that read one wrote with a word that its task lacked."""
    whole = [entry for target in targets for entry in _whole(parts, target) if entry.body]
    own = " ".join(map(_own_text, whole)).replace(FOOTER, "").replace(NO_ANSWER, "")
    words = set(content_words(own.replace(ERASED, "")))

    def repeats(entry: Entry, task: str) -> bool:
        said = {word for text in _texts(entry) for word in content_words(text)}
        return bool(words & said - set(content_words(task)))

    return _with_copies(parts, whole, repeats)


def _scan(parts: Parts, needle: Needle) -> Iterator[int]:
    sql = "SELECT seq, body FROM payloads WHERE seq > ? ORDER BY seq LIMIT ?"
    last = 0
    while rows := parts.journal.store.rows(sql, (last, _PAGE)):
        for last, body in rows:
            if needle.may_be_in(body) and needle.is_in(msgspec.json.decode(body)):
                yield last


def _whole(parts: Parts, target: Entry) -> list[Entry]:
    """A run with its children and all that they wrote; a document with its earlier versions."""
    journal = parts.journal
    if target.kind == "run":
        family = family_of(journal, str(target.id))
        return [
            e for id in family for e in (*journal.select("run_id = ?", id), *written_by(parts, id))
        ]
    versions = [target]
    if target.kind == "document" and target.body:
        where = "seq IN (SELECT entry FROM document_versions WHERE source = ? AND collection = ?)"
        versions = journal.select(where, target.body["source"], target.body["collection"])
    elif target.kind == "memory" and target.body:
        where = (
            "seq IN (SELECT entry FROM memory_versions WHERE fingerprint = ? AND +namespace = ?)"
        )
        versions = journal.select(where, target.body["fingerprint"], target.body["namespace"])
    return [*versions, *journal.fetch(graph_of(parts, target))]


def _with_copies(
    parts: Parts, seeds: list[Entry], repeats: Callable[[Entry, str], bool]
) -> list[Entry]:
    journal = parts.journal
    readers = readers_by_entry(parts, min((entry.seq for entry in seeds), default=2**62))
    doomed: dict[int, Entry] = {}
    pending: list[Entry] = []
    lost_from: dict[str, int] = {}  # by run: the first step that goes

    def doom(entries: Iterable[Entry]) -> None:
        fresh = {e.seq: e for e in entries if e.body is not None and e.seq not in doomed}
        doomed.update(fresh)
        pending.extend(fresh.values())

    def lose_steps(run_id: str, first: int) -> None:
        """Later steps hold a digest of the earlier ones, by which a short text could be guessed."""
        if first >= lost_from.get(run_id, first + 1):
            return
        lost_from[run_id] = first
        opening, *own = journal.select("run_id = ?", run_id)
        task = (opening.body or {}).get("task", "")
        doom(entry for entry in own if entry.step is not None and entry.step >= first)
        doom(
            e
            for e in (*own, *written_by(parts, run_id))
            if e.body and not e.step and repeats(e, task)
        )
        for child in children_of(journal, run_id):
            if repeats(start := journal.select("id = ?", child)[0], task):
                doom(_whole(parts, start))
        for fork in forks_of(journal, run_id):
            if journal.select("id = ?", fork)[0].facts["fork_at"] > first:
                lose_steps(fork, first)
        lost_outcome = any(entry.kind == "outcome" and entry.seq in doomed for entry in own)
        if lost_outcome and (parent := opening.facts.get("parent_run")):
            lose_steps(parent, opening.facts["parent_step"])

    doom(seeds)
    for entry in pending:
        if entry.step is not None:
            lose_steps(str(entry.run_id), entry.step)
        elif entry.kind == "run":  # its signals are the task's words, shuffled
            doom(e for e in written_by(parts, str(entry.id)) if e.name == "residual")
        for step in journal.fetch(seq for seq, _ in readers.get(entry.seq, ())):
            # A message is read by reference, so the step's own text need not show it.
            if step.body and (entry.kind == "message" or repeats(step, "")):
                doom([step])
    return [doomed[seq] for seq in sorted(doomed)]


def _own_text(entry: Entry) -> str:
    if entry.kind == "document":
        return f"{entry.body['title']} {entry.body['text']}"
    if entry.kind == "decision":
        return f"{entry.body['task']} {entry.body['decision']}"
    if entry.name == "residual" or entry.kind not in ("memory", "message"):
        return ""
    return text_of(entry).removeprefix("Task: ").replace("\nOutcome: ", " ")


def _texts(entry: Entry) -> list[str]:
    if entry.kind in _WITHOUT_TEXT or entry.body is None:
        return []
    if entry.kind in ("memory", "message", "decision"):
        return [_own_text(entry)]
    texts: list[str] = []
    pending: list[Any] = [entry.body]
    for value in pending:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return texts
