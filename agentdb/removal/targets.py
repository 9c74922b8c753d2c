"""Find the entries that a person means, and those that belong with them."""

from collections.abc import Sequence

import msgspec

from agentdb.base.text import brief
from agentdb.documents.indexer import name_of, real_path
from agentdb.errors import NotFoundError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import (
    DecisionEntry,
    DocumentEntry,
    GraphPart,
    MemoryEntry,
    MessageEntry,
    Recallable,
    Remembered,
    Version,
)
from agentdb.journal.kinds.runs import AuthorshipEntry, RunEntry, Start
from agentdb.journal.kinds.steps import ToolEntry, ToolStep
from agentdb.journal.users import SHARED
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.project import is_from_a_file
from agentdb.memory.recall import STATED
from agentdb.memory.tiers import DEFAULT_NAMESPACE

_KINDS = (RunEntry, DecisionEntry, MemoryEntry, MessageEntry, DocumentEntry)


def entries_named(knowledge: Knowledge, name: str, *, only_current: bool) -> list[Entry]:
    """The documents with that source, else the memories with that key, else by id or `last`."""
    journal, library = knowledge.journal, knowledge.library
    find = library.named if only_current else library.every_version
    seqs = find(name.removeprefix("./"))
    if not seqs and "\0" not in name:
        seqs = find(name_of(real_path(name), knowledge.host.root))
    if seqs := seqs or knowledge.versions.with_key(name, only_current=only_current):
        return journal.fetch(seqs)
    try:  # a search hit's id ends in the number of its chunk
        prefix = name.partition(":")[0]
        id = journal.resolve_run(name) if name == "last" else journal.resolve(prefix, *_KINDS)
    except NotFoundError:
        raise NotFoundError(
            f'Nothing is called "{name}". Give the id of a run, decision, memory, message or '
            f"document, a document's path, or a memory's key.{hint_of_users(journal)}"
        ) from None
    (entry,) = journal.with_ids([id])
    journal.require_own(entry)
    return [journal.revised(entry)]


def hint_of_users(journal: Journal) -> str:
    return " For one of a user's, name that user." * (not journal.user and journal.users.exist())


def written_by(journal: Journal, run_id: str) -> list[Entry]:
    """What a run left for others to find, the user's own message included.

    That covers what its tools and steps wrote through the Python API, but for files they indexed.
    """
    own = journal.of_run(run_id, MemoryEntry, MessageEntry, DecisionEntry)
    notes = journal.of_run(run_id, ToolEntry, AuthorshipEntry)
    wrote = (note.facts.wrote for note in notes if isinstance(note, ToolEntry | AuthorshipEntry))
    found = {e.seq: e for e in map(journal.revised, [*own, *journal.fetch(filter(None, wrote))])}
    owner = opening.user if (opening := journal.with_id(run_id, RunEntry)) else SHARED
    # What a user's run wrote through another handle is no longer that user's to take back.
    kept = (entry for entry in found.values() if entry.body and owner in (SHARED, entry.user))
    return [entry for entry in kept if not (isinstance(entry, MemoryEntry) and file_of(entry))]


def file_of(entry: Entry) -> str | None:
    """The name of the document or of the project's file that the entry holds."""
    if isinstance(entry.body, Version):
        return entry.body.source
    if isinstance(entry.body, Remembered) and is_from_a_file(entry.body):
        return entry.body.key
    return None


def graph_of(knowledge: Knowledge, entry: Entry) -> list[Entry]:
    """The part of the graph that was read from it."""
    owner = file_of(entry)
    return (
        knowledge.journal.fetch(knowledge.of_owner(entry).graph.read_from(owner)) if owner else []
    )


def readers_of(journal: Journal, entries: Sequence[Entry]) -> dict[int, list[int]]:
    """For each entry from the first of these on, the steps that read it."""
    readers = journal.readers_since(min((entry.seq for entry in entries), default=2**62))
    # A run may have read a file before it was indexed, and format 1 has no reads for `grep`.
    files = {name: entry.seq for entry in entries if (name := file_of(entry))}
    names = [msgspec.json.encode(name).decode() for name in files]

    def may_name_one(kind: str, payload: str) -> bool:
        return kind == "tool" and '"readings"' in payload and any(n in payload for n in names)

    for step in journal.stored_since(0, may_name_one) if files else ():
        for reading in step.body.output.readings if isinstance(step.body, ToolStep) else ():
            if reading.entry is None and reading.span.source in files:
                readers.setdefault(files[reading.span.source], []).append(step.seq)
    return readers


def preview_of(entry: Entry) -> str:
    match entry.body:
        case Remembered(namespace=namespace, text=text) if namespace != DEFAULT_NAMESPACE and (
            entry.name in STATED
        ):
            return f"{brief(text, 80)} (namespace {brief(namespace, 40)})"
        case Version(source=text) | Start(task=text) | GraphPart(owner=str(text)):
            return brief(text, 80)
    return brief(entry.text, 80) if entry.body and isinstance(entry, Recallable) else ""
