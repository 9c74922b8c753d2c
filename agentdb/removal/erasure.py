"""Erase text from the file's bytes. The chain stays valid, and says that it happened."""

import re
from collections import Counter
from typing import NamedTuple

import msgspec

from agentdb.documents.readers import Document
from agentdb.engine.parts import Parts
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Entry, json_list
from agentdb.journal.removal import remove_payloads
from agentdb.memory.versions import occurred_at, position_of, text_of
from agentdb.removal.copies import exports_holding
from agentdb.removal.needle import ERASED, Needle
from agentdb.removal.targets import entries_named
from agentdb.removal.tracking import copies_of, holding
from agentdb.runs.record import forks_of

_UNFINISHED = "unfinished erasure"
_LISTED = ("document", "memory", "message", "decision", "run")
_PREVIEW_CHARS = 80


class Selection(NamedTuple):
    id: str | None
    conversation: str | None
    matching: str | None


class Erased(msgspec.Struct, frozen=True):
    id: str
    kind: str
    preview: str | None  # only before it is done
    revised: bool  # a version without the text takes its place


class Erasure(msgspec.Struct, frozen=True):
    done: bool
    erased: int  # payloads
    kinds: dict[str, int]
    items: list[Erased]
    unreplayable_runs: list[str]
    source_files: list[str]  # from which the text was read, or to which a run wrote it
    exports: list[str]
    names: list[str]  # of agents, tools and models: the chain itself holds those


def forget(parts: Parts, selection: Selection, *, dry_run: bool) -> Erasure:
    if sum(part is not None for part in selection) != 1:
        raise UsageError("Name one thing to forget: an id, a conversation or a matching text.")
    store, text = parts.journal.store, selection.matching
    needle = None if text is None else Needle(text, parts.host.redactor.text(text))
    with store.transaction(write=not dry_run):
        doomed = holding(parts, needle) if needle else copies_of(parts, _chosen(parts, selection))
        revised = [entry for entry in doomed if needle and _is_worth_revising(parts, entry, needle)]
        report = _report(parts, doomed, {entry.seq for entry in revised}, needle, dry_run)
        if dry_run:
            return report
        remove_payloads(parts.journal, [entry.seq for entry in doomed], "erased")
        for entry in revised:
            assert needle
            _revise(parts, entry, needle)
        # Even with nothing left to remove: a kill or a reader may have stopped the last try here.
        parts.purge_caches()
        store.cache(_UNFINISHED, "yes")
    store.scrub()
    store.cache(_UNFINISHED, None)
    for part in (parts.library, parts.shelf):
        part.index.embed_pending()
    return report


def _chosen(parts: Parts, selection: Selection) -> list[Entry]:
    try:
        if selection.id is not None:
            return entries_named(parts, selection.id)
        name = parts.host.redactor.text(str(selection.conversation))
        where = (
            "seq IN (SELECT entry FROM memory_versions WHERE tier = 'message' AND namespace = ?)"
        )
        entries = parts.journal.select(where, name)
        entries += parts.journal.select(
            "kind = 'run' AND step IS NULL AND body ->> 'conversation' = ?", name
        )
        # An earlier erasure may have taken a run's own note of its conversation.
        runs = json_list(entry.run_id for entry in entries if entry.kind == "message")
        entries += parts.journal.select("id IN (SELECT value FROM json_each(?))", runs)
        if not entries:
            raise NotFoundError(f'There is no conversation "{selection.conversation}".')
    except NotFoundError:
        if not parts.journal.store.cached(_UNFINISHED):
            raise
        return []
    return entries


def _is_worth_revising(parts: Parts, entry: Entry, needle: Needle) -> bool:
    """It is current, and says more than the text that goes."""
    if entry.kind not in ("document", "message", "decision", "graph"):
        return False
    if parts.journal.store.value("SELECT 1 FROM entries WHERE ends = ?", (entry.seq,)):
        return False
    if entry.kind == "graph":
        return True
    text = entry.body["text"] if entry.kind == "document" else text_of(entry)
    return bool(re.search(r"\w", needle.without(text).replace(ERASED, "")))


def _revise(parts: Parts, entry: Entry, needle: Needle) -> None:
    body = needle.without(entry.body)
    if entry.kind == "document":
        fields = (body[name] for name in ("source", "text", "title", "metadata", "origin"))
        parts.library.put([Document(*fields)], body["collection"], parts.host.config.chunking)
    elif entry.kind == "graph":
        nodes = [node for node in body["nodes"] if ERASED not in node["id"]]
        edges = [edge for edge in body["edges"] if ERASED not in edge["source"] + edge["target"]]
        owned = parts.journal.store.value(
            "SELECT 1 FROM graph_nodes JOIN node_versions USING (entry) WHERE owner = ?",
            (body["owner"],),
        )
        if nodes and not owned:  # else the revised document has brought its own
            parts.journal.append("graph", body | {"nodes": nodes, "edges": edges})
    else:
        facts = entry.facts | {"revises": entry.id, "occurred_at": occurred_at(entry)}
        run_id = entry.run_id
        if entry.kind == "decision" and run_id:  # a run has one decision: the original
            facts["during"], run_id = run_id, None
        parts.shelf.add(
            entry.kind,
            body,
            run_id=run_id,
            ends=position_of(entry),
            status=entry.status,
            name=entry.name,
            facts=facts,
        )


def _report(
    parts: Parts, doomed: list[Entry], revised: set[int], needle: Needle | None, dry_run: bool
) -> Erasure:
    journal = parts.journal
    listed = [entry for entry in doomed if entry.kind in _LISTED]
    runs = _unreplayable(parts, doomed)
    marks = [*runs, *(str(entry.id) for entry in listed)]
    # A snapshot names every run, but has a payload's salt only where it has its text.
    sql = "SELECT salt FROM payloads WHERE seq IN (SELECT value FROM json_each(?))"
    salts = [salt for (salt,) in journal.store.rows(sql, (json_list(e.seq for e in doomed),))]

    def holds(text: str, is_database: bool) -> bool:
        if needle:
            return needle.is_in(text)
        return any(mark in text for mark in (salts if is_database else marks))

    published = journal.store.rows(
        "SELECT DISTINCT run_id FROM entries WHERE kind = 'publication' AND step IS NULL "
        "AND run_id IN (SELECT value FROM json_each(?))",
        (json_list(entry.run_id for entry in doomed if entry.kind == "finding"),),
    )
    names = journal.store.rows(
        "SELECT DISTINCT name FROM entries WHERE kind IN ('run', 'tool', 'model')"
    )
    return Erasure(
        not dry_run,
        len(doomed),
        dict(Counter(entry.kind for entry in doomed)),
        [
            Erased(str(e.id), e.kind, _preview(e) if dry_run else None, e.seq in revised)
            for e in listed
        ],
        runs,
        sorted(filter(None, {_file_of(entry, needle) for entry in doomed})),
        exports_holding(journal, parts.host, holds)
        + [f"the published finding of run {id}" for (id,) in published],
        [name for (name,) in names if needle and name and needle.is_in(name)],
    )


def _unreplayable(parts: Parts, doomed: list[Entry]) -> list[str]:
    needed = [
        entry for entry in doomed if entry.step is not None or entry.kind in ("run", "outcome")
    ]
    runs = {str(entry.run_id): None for entry in needed}
    for run_id, step in (losses := [(str(e.run_id), e.step) for e in needed if e.step is not None]):
        for fork in forks_of(parts.journal, run_id):
            if parts.journal.select("id = ?", fork)[0].facts["fork_at"] > step:
                runs[fork] = None
                losses.append((fork, step))
    return list(runs)


def _file_of(entry: Entry, needle: Needle | None) -> str | None:
    path: str | None = None
    if entry.kind == "document":
        path = entry.body["origin"]
    elif entry.kind == "memory" and entry.body["metadata"].get("file"):
        path = entry.body["source"]
    elif (
        entry.kind == "tool" and entry.name in ("write_file", "edit_file") and entry.status == "ok"
    ):
        arguments = entry.body["input"]["arguments"]
        path = arguments.get("path") if needle is None or needle.is_in(arguments) else None
    return path


def _preview(entry: Entry) -> str:
    field = {"document": "source", "run": "task"}.get(entry.kind)
    text = entry.body[field] if field else text_of(entry)
    return " ".join(text[: 4 * _PREVIEW_CHARS].split())[:_PREVIEW_CHARS]
