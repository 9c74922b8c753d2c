"""Find the entries that a person names to `forget` or `invalidate`, and those that go with them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import msgspec

from agentdb.base.text import brief, one_line
from agentdb.core import Core
from agentdb.custody.lookups import stored_since
from agentdb.custody.mentions import Mentions
from agentdb.custody.wording import sums_up_its_run, texts_of
from agentdb.errors import NotFoundError, UsageError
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
from agentdb.journal.kinds.runs import (
    AuthorshipEntry,
    OutcomeEntry,
    RemainderEntry,
    RunEntry,
    Start,
)
from agentdb.journal.kinds.steps import ToolEntry, ToolStep
from agentdb.journal.kinds.threads import ThreadEntry
from agentdb.journal.threads import entries_of_thread
from agentdb.journal.users import NOBODY, SHARED
from agentdb.memory.imported_twice import Imports
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.recall import STATED
from agentdb.memory.tiers import DEFAULT_NAMESPACE
from agentdb.search.indexer import name_of, real_path

_KINDS = (RunEntry, DecisionEntry, MemoryEntry, MessageEntry, DocumentEntry)
# A shorter start of an id could be anybody's. A search hit's id ends in the number of its chunk.
_ID = re.compile(r"([0-9a-f]{8,})(?::\d+)?", re.IGNORECASE)


class Selection(NamedTuple):
    id: str | None = None
    conversation: str | None = None
    matching: str | None = None
    users: Sequence[str] = ()
    whole_words: bool = True


@dataclass
class Target:
    """A thing to erase. `find` is called again and again, since runs may go on adding to it."""

    core: Core  # as the thing's owner sees the file
    names: list[str]  # its marks, by which earlier erasures of it are found
    find: Callable[[], list[Entry]]  # the entries that go whole
    mentions: Mentions | None = None
    named: Sequence[Entry] = ()  # by id, key or path: other entries may say the same as these
    lacking: Sequence[tuple[str, str]] = ()  # the marks of names that are not found, and why
    cutoff: int | None = None  # what is written after this entry, by other runs, is new

    def mentioned(self) -> list[Entry]:
        if self.mentions is None:
            return []
        self.mentions.scan()
        found = []
        for entry in self.core.journal.fetch(self.mentions.said):
            is_rewritten = entry.ends or isinstance(entry, RemainderEntry)  # by another erasure
            if self.cutoff is None or entry.seq <= self.cutoff or is_rewritten:
                found.append(entry)
            else:
                self.mentions.quoted.setdefault(entry.run_id, set()).add(entry.seq)
        return [entry for entry in found if entry.body is not None]


def target_of(core: Core, selection: Selection) -> Target:
    users, own = list(dict.fromkeys(selection.users)), core.journal.user
    if own is not None and users not in ([], [own]):
        raise NotFoundError("A user's handle knows no other user.")
    if not selection.whole_words and selection.matching is None:
        raise UsageError("Matching inside words is for a matching text only.")
    named = sum(part is not None for part in selection[:3])
    if users and not named:
        return _users(core, users)
    if named != 1:
        raise UsageError(
            "Name one thing to forget: an id, a conversation, a matching text or users."
        )
    if len(users) > 1:
        raise UsageError("With an id, a conversation or a matching text, name only one user.")
    core = core.for_user(users[0]) if users else core
    if selection.matching is not None:
        return _text(core, selection.matching, selection.whole_words)
    if selection.conversation is not None:
        return _conversation(core, selection.conversation)
    return _thing(core, str(selection.id))


def _users(core: Core, names: list[str]) -> Target:
    journal, ids = core.journal, set[str]()
    marks = {name: journal.marks.of_user(name) for name in names}

    def find() -> list[Entry]:
        # A run that was under way may have enrolled them anew.
        ids.update(id for name in names for id in journal.users.ids_of(name))
        seqs = (seq for id in ids for seq in journal.users.entries_of(id))
        return journal.fetch(seqs)

    unknown = (name for name in names if journal.users.id_of(name) == NOBODY)
    lacking = [(_known(core, marks[name]), f'There is no user "{name}".') for name in unknown]
    return Target(core, list(chain(*marks.values())), find, lacking=lacking)


def _known(core: Core, marks: list[str]) -> str:
    """Of a thing's marks, one that an erasure has left, if there is any."""
    return next((mark for mark in marks if core.journal.marks.counts([mark])), marks[0])


def _text(core: Core, text: str, whole_words: bool) -> Target:
    journal, mentions = core.journal, Mentions(core.knowledge, text, whole_words=whole_words)

    def threads_named_so() -> list[Entry]:
        mentions.scan()
        entries = (e for e in journal.fetch(mentions.said) if isinstance(e, ThreadEntry) and e.body)
        threads = {(entry.payload.thread, entry.user) for entry in entries}
        named = ((thread, user) for thread, user in threads if mentions.is_in(thread))
        return [entry for each in named for entry in entries_of_thread(journal, *each)]

    return Target(
        core, [journal.marks.of_name("text", None, mentions.name)], threads_named_so, mentions
    )


def _conversation(core: Core, name: str) -> Target:
    journal = core.journal

    def find() -> list[Entry]:
        entries = journal.fetch(core.knowledge.conversations.every_version(name))
        # An earlier erasure may have taken a run's own note of its conversation.
        entries += journal.with_ids(entry.run_id for entry in entries)
        threads = product(core.host.redactor.forms_of(name), journal.user_ids)
        return entries + [entry for each in threads for entry in entries_of_thread(journal, *each)]

    mark = journal.marks.of_name("conversation", journal.user, name)
    lack = f'There is no conversation "{name}".{hint_of_users(journal)}'
    return Target(core, [mark], find, lacking=[] if find() else [(mark, lack)])


def _thing(core: Core, name: str) -> Target:
    marks = core.journal.marks
    try:
        named = entries_named(core.knowledge, name, only_current=False)
    except NotFoundError as error:
        forms = {name, name.removeprefix("./")}
        with suppress(ValueError):
            forms.add(name_of(real_path(name), core.host.root))
        names = [marks.of_name("name", core.journal.user, form) for form in sorted(forms)]
        return Target(core, names, list, lacking=[(_known(core, names), str(error))])
    core = core.for_owner(named[0])
    forms_of: dict[int, Entry] = {}
    for entry in named:
        if entry.seq not in forms_of:
            forms_of |= {form.seq: form for form in every_form_of(core.knowledge, entry)}
    entries = list(forms_of.values())
    labels = {
        file_of(e) or (e.body.key if isinstance(e.body, Remembered) else None) for e in entries
    }
    labels |= {getattr(entry.body, "origin", None) for entry in named if name != entry.id}
    names = [
        marks.of_name("name", core.journal.user, label) for label in sorted(filter(None, labels))
    ]
    names += [marks.of_name("id", None, str(entry.id)) for entry in named[-1:]]
    seqs = [*forms_of, *(step.seq for step in readers_of_files(core.journal, entries))]
    return Target(core, names, lambda: core.journal.fetch(seqs), named=entries)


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
        case Said():
            found += journal.fetch(Imports(journal).twins_of(target))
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
