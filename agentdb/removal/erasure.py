"""Erase text from the file's bytes. The chain stays valid, and says that it happened."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from agentdb.core import Core
from agentdb.documents.folders import Folders
from agentdb.documents.indexer import forget_file
from agentdb.errors import NotFoundError, RunLockedError, StoreError, UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import MemoryEntry, Version
from agentdb.journal.threads import entries_of_thread
from agentdb.journal.users import NOBODY
from agentdb.memory.knowledge import Knowledge
from agentdb.removal.report import Erasure, Report
from agentdb.removal.revision import revise
from agentdb.removal.searches import Search, TargetSearch, TextSearch, UserSearch
from agentdb.removal.targets import entries_named, file_of, hint_of_users
from agentdb.runs.locks import is_locked, no_new_runs
from agentdb.runs.record import outermost
from agentdb.store import Store
from agentdb.store.additions import drop_statistics

_UNFINISHED = "unfinished erasure"
_WAIT_SECONDS = 10  # for runs that hold the text


class Selection(NamedTuple):
    id: str | None = None
    conversation: str | None = None
    matching: str | None = None
    users: Sequence[str] = ()


def forget(core: Core, selection: Selection, *, whole_words: bool, dry_run: bool) -> Erasure:
    core = _core_for(core, selection)
    search = _search_for(core.knowledge, selection, whole_words)
    if dry_run:
        return core.journal.undisturbed(lambda: Report(core, search, search.copies()).preview())
    core.store.require_writable()
    search.scan()  # without a lock, so that others can go on writing
    with no_new_runs(core.store):
        report, length = _erase_when_idle(core, search, selection.matching or "")
    if left := search.holders_up_to(length):
        raise StoreError(f"Not finished: entry {left[0].seq} still holds it. Run this again.")
    _scrub(core.store)
    core.knowledge.embed_pending()
    return report.result()


def erase_entries(core: Core, entries: Sequence[Entry]) -> None:
    """Just these, which nothing has copied."""
    with core.store.transaction():
        core.knowledge.remove_payloads(entries, "erased")
        core.store.cache(_UNFINISHED, "yes")
    _scrub(core.store)


def _core_for(core: Core, selection: Selection) -> Core:
    """A thing of one user's is looked for among their entries alone."""
    users, own = list(dict.fromkeys(selection.users)), core.journal.user
    if own is not None and users not in ([], [own]):
        raise NotFoundError("A user's handle knows no other user.")
    if users and any(part is not None for part in selection[:3]):
        if len(users) > 1:
            raise UsageError("With an id, a conversation or a matching text, name only one user.")
        return core.for_user(users[0])
    if selection.id is not None and own is None:
        with suppress(NotFoundError):
            return core.for_owner(
                entries_named(core.knowledge, selection.id, only_current=False)[0]
            )
    return core


def _ids_of(journal: Journal, names: Sequence[str]) -> list[str]:
    ids = {name: journal.users.id_of(name) for name in names}
    unknown = [f'"{name}"' for name, id in ids.items() if id == NOBODY]
    if unknown and not journal.store.cached(_UNFINISHED):  # else the last try has removed them
        raise NotFoundError(f"There is no user {' or '.join(unknown)}. Nothing was erased.")
    return list(ids.values())


def _search_for(knowledge: Knowledge, selection: Selection, whole_words: bool) -> Search:
    named = sum(part is not None for part in selection[:3])
    if selection.users and not (named or whole_words):
        return UserSearch(knowledge, _ids_of(knowledge.journal, selection.users))
    if named != 1:
        raise UsageError(
            "Name one thing to forget: an id, a conversation, a matching text or users."
        )
    if selection.matching is not None:
        return TextSearch(knowledge, selection.matching, whole_words=whole_words)
    if whole_words:
        raise UsageError("Whole words are for a matching text only.")
    if selection.id == "last":  # it must not come to mean a run that starts meanwhile
        selection = Selection(knowledge.journal.resolve_run("last"))
    return TargetSearch(knowledge, partial(_targets, knowledge, selection))


def _targets(knowledge: Knowledge, selection: Selection) -> list[Entry]:
    journal = knowledge.journal
    try:
        if selection.id is not None:
            return entries_named(knowledge, selection.id, only_current=False)
        entries = journal.fetch(knowledge.conversations.every_version(str(selection.conversation)))
        thread = knowledge.host.redactor.text(str(selection.conversation))
        entries += entries_of_thread(journal, thread, journal.user_id)
        if not entries:
            raise NotFoundError(
                f'There is no conversation "{selection.conversation}".{hint_of_users(journal)}'
            )
    except NotFoundError:
        if journal.store.cached(_UNFINISHED):  # the last try removed it, and was then stopped
            return []
        raise
    # An earlier erasure may have taken a run's own note of its conversation.
    return entries + journal.with_ids(entry.run_id for entry in entries)


def _erase_when_idle(core: Core, search: Search, text: str) -> tuple[Report, int]:
    """A run that holds the text would write it again. Also returns the chain's length."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        with core.store.transaction():
            copies = search.copies()
            runs = {*copies.lost_from, *filter(None, (entry.run_id for entry in copies.doomed))}
            outer = {outermost(core.journal, run_id) for run_id in runs}
            if not (executing := [id for id in sorted(outer) if is_locked(core.store, id)]):
                report = Report(core, search, copies)
                _erase(core.knowledge, search, report, text)
                return report, core.journal.length()
        for run_id in executing:
            while is_locked(core.store, run_id):
                if time.monotonic() > deadline:
                    raise RunLockedError(
                        f"Run {run_id} holds that text, and is being executed right now. Nothing "
                        "was erased. Let it end or stop it, and try again."
                    )
                time.sleep(0.01)


def _erase(knowledge: Knowledge, search: Search, report: Report, text: str) -> None:
    store, root = knowledge.journal.store, knowledge.host.root
    blobs = knowledge.journal.attachments.named_by(entry.body for entry in report.revised)
    knowledge.remove_payloads(report.doomed, "erased")
    for entry in report.revised:
        revise(knowledge.of_owner(entry), entry, search, blobs)
    for entry in report.doomed:
        if isinstance(version := entry.body, Version) and version.origin:
            owner = knowledge.of_owner(entry)
            is_erased_user = bool(entry.user) and owner.journal.user is None
            if is_erased_user or not owner.library.read_from(version.origin, version.collection):
                forget_file(store, root, version, entry.user)
        elif isinstance(entry, MemoryEntry) and not entry.user and (name := file_of(entry)):
            Folders(store, root).forget([name])
    if any(index.keywords.holds_removed(text) for index in knowledge.indexes):
        knowledge.rebuild_keywords()  # the index was out of step with the journal
    drop_statistics(store)
    store.cache(_UNFINISHED, "yes")


def _scrub(store: Store) -> None:
    store.scrub()
    store.cache(_UNFINISHED, None)
