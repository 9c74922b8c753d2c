"""Work out which entries a call of `forget` names."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from agentdb.core import Core
from agentdb.custody.mentions import Mentions
from agentdb.custody.targets import (
    entries_named,
    every_form_of,
    file_of,
    hint_of_users,
    readers_of_files,
)
from agentdb.documents.indexer import name_of, real_path
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Entry
from agentdb.journal.kinds.knowledge import Remembered
from agentdb.journal.kinds.runs import RemainderEntry
from agentdb.journal.kinds.threads import ThreadEntry
from agentdb.journal.threads import entries_of_thread
from agentdb.journal.users import NOBODY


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
    marks = {name: journal.marks.of_name("user", name) for name in names}

    def find() -> list[Entry]:
        # A run that was under way may have enrolled them anew.
        ids.update(id for name in names for id in journal.users.ids_of(name))
        seqs = (seq for id in ids for seq in journal.users.entries_of(id))
        return journal.fetch(seqs)

    unknown = (name for name in names if journal.users.id_of(name) == NOBODY)
    lacking = [(marks[name], f'There is no user "{name}". Nothing was erased.') for name in unknown]
    return Target(core, list(marks.values()), find, lacking=lacking)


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
        forms = core.host.redactor.forms_of(name)
        return entries + [e for f in forms for e in entries_of_thread(journal, f, journal.user_id)]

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
        known = next((mark for mark in names if marks.counts([mark])), names[0])
        return Target(core, names, list, lacking=[(known, str(error))])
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
