"""Find the entries that a person means, and those that belong with them."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from agentdb.base.text import brief, one_line
from agentdb.custody.lookups import stored_since
from agentdb.custody.texts import texts_of
from agentdb.custody.wording import sums_up_its_run
from agentdb.documents.indexer import name_of, real_path
from agentdb.errors import NotFoundError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import User
from agentdb.journal.kinds.knowledge import (
    Decided,
    DecisionEntry,
    DocumentEntry,
    GraphPart,
    MemoryEntry,
    MessageEntry,
    Recallable,
    Remembered,
    Said,
    Version,
    is_authored,
    is_from_a_file,
)
from agentdb.journal.kinds.runs import AuthorshipEntry, OutcomeEntry, RunEntry, Start
from agentdb.journal.kinds.steps import ToolEntry, ToolStep
from agentdb.journal.users import SHARED
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.recall import STATED
from agentdb.memory.tiers import DEFAULT_NAMESPACE

_KINDS = (RunEntry, DecisionEntry, MemoryEntry, MessageEntry, DocumentEntry)
# A shorter start of an id could be anybody's. A search hit's id ends in the number of its chunk.
_ID = re.compile(r"([0-9a-f]{8,})(?::\d+)?", re.IGNORECASE)


def entries_named(knowledge: Knowledge, name: str, *, only_current: bool) -> list[Entry]:
    """The documents with that source, else the memories with that key, else by id or `last`."""
    journal, library = knowledge.journal, knowledge.library
    find = library.named if only_current else library.every_version
    seqs = find(name.removeprefix("./"))
    if not seqs and name and "\0" not in name:
        seqs = find(name_of(real_path(name), knowledge.host.root))
    if seqs := seqs or knowledge.versions.with_key(name, only_current=only_current):
        return journal.fetch(seqs)
    try:
        prefix = match[1] if (match := _ID.fullmatch(name)) else ""
        id = journal.resolve_run(name) if name == "last" else journal.resolve(prefix, *_KINDS)
    except NotFoundError:
        raise NotFoundError(
            f"Nothing is called \"{name}\". Give a document's path, a memory's key, or at least 8 "
            "digits of the id of a run, decision, memory, message or document."
            + hint_of_users(journal)
        ) from None
    (entry,) = journal.with_ids([id])
    journal.require_own(entry)
    return journal.with_revisions(entry)[-1:]


def hint_of_users(journal: Journal) -> str:
    return " For one of a user's, name that user." * (not journal.user and journal.users.exist())


def every_form_of(knowledge: Knowledge, target: Entry) -> list[Entry]:
    """It, its other versions, and the entries of a run that it was copied from."""
    knowledge = knowledge.of_owner(target)
    journal, found = knowledge.journal, [target]
    match target.body:
        case Version(source=source, collection=collection):
            found += journal.fetch(knowledge.library.every_version(source, collection))
        case Remembered() as memory if isinstance(target, MemoryEntry):
            versions = knowledge.versions
            found += journal.fetch(
                [*versions.every_value_of(target), *versions.duplicates_of(memory)]
            )
        case Said(role="user") if target.run_id:  # the message is that run's task
            found += journal.with_ids([target.run_id])
        case Said() if target.run_id:
            found += journal.of_run(target.run_id, OutcomeEntry)
    return [*found, *_steps_that_wrote(journal, found)]


def written_by(journal: Journal, run_id: str) -> list[Entry]:
    """What a run added for others to find, the user's own message included.

    That covers what its tools and steps wrote through the Python API, but for files they indexed.
    """
    own = journal.of_run(run_id, MemoryEntry, MessageEntry, DecisionEntry)
    notes = journal.of_run(run_id, ToolEntry, AuthorshipEntry)
    wrote = (note.facts.wrote for note in notes if isinstance(note, ToolEntry | AuthorshipEntry))
    # In format 2, those may name what the run only repeated, or took an edge out of.
    added = [e for e in journal.fetch(filter(None, wrote)) if _may_be_a_runs(e)]
    found = {e.seq: e for e in map(journal.revised, [*own, *added])}
    owner = opening.user if (opening := journal.with_id(run_id, RunEntry)) else SHARED
    # What a user's run wrote through another handle is no longer that user's to take back.
    return [entry for entry in found.values() if entry.body and owner in (SHARED, entry.user)]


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


def steps_shown(links: Iterable[Entry], seq: int) -> list[Entry]:
    """Of the entries that link to one, the steps that read it."""
    steps = (entry for entry in links if entry.step is not None)
    return [step for step in steps if seq in (*step.reads, *getattr(step.facts, "hints", ()))]


def readers_of_files(journal: Journal, entries: Sequence[Entry]) -> list[Entry]:
    """Steps that read these files before they were indexed or, in format 1, through `grep`."""
    files = set(filter(None, map(file_of, entries)))
    names = [msgspec.json.encode(name).decode() for name in files]

    def may_name_one(payload: str) -> bool:
        return '"readings"' in payload and any(name in payload for name in names)

    return [
        step
        for step in (stored_since(journal, 0, may_name_one) if files else ())
        if isinstance(step.body, ToolStep)
        if any(r.entry is None and r.span.source in files for r in step.body.output.readings)
    ]


def statement_of(entry: Entry) -> str:
    """What it says, in the form in which texts are compared."""
    match entry.body:
        case Version(text=text) | Remembered(text=text) | Said(content=text) | Start(task=text):
            return folded(text)
        case Decided(decision=text) | User(name=text):
            return folded(text)
    return ""


def folded(text: str) -> str:
    return one_line(text).casefold()


def says(text: str, statement: str) -> bool:
    """Whether it holds all of the statement, in whole words."""
    if not statement or statement not in (text := folded(text)):
        return False
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(statement)}(?![a-z0-9])", text))


def preview_of(entry: Entry) -> str:
    match entry.body:
        case Remembered(namespace=namespace, text=text) if namespace != DEFAULT_NAMESPACE and (
            entry.name in STATED
        ):
            return f"{brief(text, 80)} (namespace {brief(namespace, 40)})"
        case Version(source=text) | Start(task=text) | GraphPart(owner=str(text)) | User(name=text):
            return brief(text, 80)
    return brief(
        entry.text if entry.body and isinstance(entry, Recallable) else " ".join(texts_of(entry)),
        80,
    )


def _may_be_a_runs(entry: Entry) -> bool:
    """Without its payload it may have a revision, which is as much the run's."""
    is_bare = entry.body is None and not entry.run_id
    return is_bare or (
        is_authored(entry) and not (isinstance(entry, MemoryEntry) and file_of(entry))
    )


def _steps_that_wrote(journal: Journal, entries: Sequence[Entry]) -> list[Entry]:
    """In the run that wrote one of these, the steps that spell it out."""
    links, found = journal.links_to(entry.position for entry in entries), []
    for entry in (e for e in entries if isinstance(e, Recallable | DocumentEntry)):
        if sums_up_its_run(entry) and not isinstance(entry, MessageEntry):
            continue  # no step wrote it
        notes = links.get(entry.position, ())
        runs = {n.run_id for n in notes if getattr(n.facts, "wrote", None) == entry.position}
        statement = statement_of(entry)
        for run_id in filter(None, {entry.run_id, *runs}):
            steps = (step for step in journal.of_run(run_id) if step.step and step.body)
            found += [s for s in steps if any(says(text, statement) for text in texts_of(s))]
    return found
