"""Say what an erasure takes, and name what it cannot reach."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing

import msgspec
from msgspec.structs import replace

from agentdb.agents.setup import built_in_names
from agentdb.base.words import words
from agentdb.core import Core
from agentdb.custody.copies import Copies
from agentdb.custody.lookups import stored_since
from agentdb.custody.revision import is_revisable, rest_of
from agentdb.custody.selection import Target, file_of, folded, preview_of, says, statement_of
from agentdb.custody.wording import Wording, sums_up_its_run, texts_in
from agentdb.journal import Entry
from agentdb.journal.kinds.bookkeeping import UserEntry
from agentdb.journal.kinds.knowledge import DocumentEntry, MemoryEntry, Recallable, Version
from agentdb.journal.kinds.runs import (
    FindingEntry,
    KeySaltEntry,
    OutcomeEntry,
    PublicationEntry,
    RunEntry,
)
from agentdb.journal.kinds.steps import ToolStep
from agentdb.journal.kinds.threads import ThreadEntry
from agentdb.observe.copies import exports_holding
from agentdb.providers.vendors import LOCAL
from agentdb.store.query import added_tables, cells_of

Preview = Callable[[Entry], str | None]


class Erased(msgspec.Struct, frozen=True):
    id: str
    kind: str
    preview: str | None  # only before it is done
    revised: bool  # a version without the text takes its place


class Erasure(msgspec.Struct, frozen=True):
    done: bool  # false for a dry run
    erased: int  # payloads
    kinds: dict[str, int]
    items: list[Erased]
    unreplayable_runs: list[str]
    source_files: list[str]  # from which the text was read, or to which a run wrote it
    exports: list[str]
    names: list[str]  # of agents, tools and models, which the chain itself holds, and of users
    tables: list[str] = []  # that users have added to the file
    others: list[Erased] = []  # entries that say the same as what was named by its id
    complete: bool = True  # those three, `shown_to` and `locked_values` are empty
    inside_words: dict[str, int] = {}  # in a dry run: the longer words that match
    unread_attachments: int = 0  # images and PDFs in the file, whose pictures were not searched
    shown_to: list[str] = []  # runs that were shown it, and whose own words are still there
    locked_values: int = 0  # sealed under a key that is not here, and so not searched


class Report:
    """Make it before erasing, since it needs the text."""

    def __init__(self, caller: Core, target: Target, copies: Copies) -> None:
        self._caller = caller
        self._target = target
        self._journal = target.core.journal
        self._mentions = target.mentions
        self.erased: dict[int, Entry] = {}
        self._revised: set[int] = set()
        self._was_shown = dict(copies.shown)
        stated = (e for e in target.named if isinstance(e, DocumentEntry | MemoryEntry))
        self._statements = {statement_of(e) for e in stated if not sums_up_its_run(e)} - {""}
        self._others = self._other_holders(copies)

    def note(self, erased: Sequence[Entry], revised: Collection[int]) -> None:
        self.erased |= {entry.seq: entry for entry in erased}
        self._revised.update(revised)

    def preview(self, copies: Copies) -> Erasure:
        mentions, doomed = self._mentions, copies.doomed
        cut = (entry for entry in doomed if entry.seq not in copies.whole)
        kept = [
            entry.seq
            for entry in cut
            if mentions and is_revisable(self._journal, entry)
            if rest_of(entry, mentions, copies.originals.get(entry.seq, ()))
        ]
        self.note(doomed, kept)
        longer = mentions.longer_words(doomed) if mentions else {}
        return replace(self._erasure(copies, preview_of), done=False, inside_words=longer)

    def result(self, copies: Copies) -> Erasure:
        """`copies` is the last plan, which found nothing more to erase."""
        return self._erasure(copies, lambda _: None)

    def _erasure(self, copies: Copies, preview: Preview) -> Erasure:
        journal, mentions = self._journal, self._mentions
        erased = [entry for _, entry in sorted(self.erased.items())]
        gone = self.erased.keys() - self._revised
        shown_to = self._in_order(
            id for id in copies.shown if any(e.seq not in gone for e in copies.words_after(id))
        )
        lost = (e for e in erased if e.step is not None or isinstance(e, RunEntry | OutcomeEntry))
        holders = {entry.run_id for entry in lost}
        runs = self._in_order([*holders, *(self._was_shown | copies.shown if holders else ())])
        items = self._items(erased, set(runs), preview)
        findings = (entry.run_id for entry in erased if isinstance(entry, FindingEntry))
        published = [id for id in findings if journal.last_of_run(id, PublicationEntry)]
        ids = {*runs, *(item.id for item in items)}
        # What a user's handle reports must not confirm a guess at another's text.
        sees_all = self._caller.journal.user is None
        is_in = mentions.is_in if mentions and sees_all else None
        exports = exports_holding(journal, self._caller.host, erased, ids, is_in)
        names = set(journal.names()) - built_in_names() - {LOCAL} if mentions else set()
        names = {name for name in names if mentions and mentions.is_in(name)}
        tables = self._tables_holding(erased) if sees_all else []
        others = self._listed_others(shown_to, preview)
        locked = len(mentions.locked) if mentions else 0
        return Erasure(
            done=True,
            erased=len(erased),
            kinds=dict(Counter(entry.kind for entry in erased)),
            items=items,
            unreplayable_runs=runs,
            source_files=sorted(filter(None, set(map(self._file_of, erased)))),
            exports=exports + [f"the published finding of run {id}" for id in published],
            names=sorted(names),
            tables=tables,
            others=others,
            complete=not (names or tables or others or shown_to or locked),
            locked_values=locked,
            unread_attachments=self._count_attachments() if mentions else 0,
            shown_to=shown_to,
        )

    def _count_attachments(self) -> int:
        journal = self._caller.journal
        if journal.user is None:
            return journal.attachments.count()
        return len(set(journal.attachments.used_by(journal.users.entries_of(*journal.user_ids))))

    def _in_order(self, run_ids: Iterable[str | None]) -> list[str]:
        return [str(run.id) for run in self._journal.with_ids(set(run_ids))]

    def _items(self, erased: list[Entry], runs: set[str], preview: Preview) -> list[Erased]:
        """One for each thing. A thread counts as one, and the steps of `runs` are listed there."""
        items: dict[object, Erased] = {}
        for entry in erased:
            is_revised = entry.seq in self._revised
            if isinstance(entry, ThreadEntry):
                shown = preview(entry) and entry.payload.thread
                item = Erased(str(entry.id), "thread", shown, is_revised)
                items.setdefault((entry.user, entry.payload.thread), item)
            elif isinstance(entry, KeySaltEntry):  # it holds nothing that anyone has said
                continue
            elif isinstance(entry, Recallable | RunEntry) or entry.run_id not in runs:
                id = entry.id or f"#{entry.seq}"
                items[entry.seq] = Erased(id, entry.kind, preview(entry), is_revised)
        return list(items.values())

    def _other_holders(self, copies: Copies) -> list[Entry]:
        """Entries that say the same as a named one, though no edge leads there from it."""
        journal, statements = self._journal, self._statements
        hints = {max(words(text) or [""], key=len) for text in statements}

        def may_hold(payload: str) -> bool:
            payload = payload.casefold()
            return any(hint in payload for hint in hints)

        wording = Wording(journal)
        found = [
            entry
            for entry in (stored_since(journal, 0, may_hold) if statements else ())
            if any(says(text, each) for text in texts_in(entry.body) for each in statements)
            if any(says(text, each) for text in wording.said_in(entry) for each in statements)
        ]
        for entry in self._target.named:
            if sums_up_its_run(entry):
                found += journal.of_run(str(entry.run_id), OutcomeEntry)
            elif isinstance(entry, MemoryEntry):  # the messages that it was distilled from
                found += map(journal.revised, journal.fetch(entry.reads))
        return [entry for entry in found if entry.body and entry.seq not in copies.held]

    def _listed_others(self, shown_to: Collection[str], preview: Preview) -> list[Erased]:
        found: dict[str, Erased] = {}
        for entry in self._others:
            if entry.seq not in self.erased and entry.run_id not in shown_to:
                id, kind = (entry.run_id, "run") if entry.run_id else (entry.id or "", entry.kind)
                found.setdefault(id, Erased(id, kind, preview(entry), False))
        return list(found.values())

    def _tables_holding(self, erased: list[Entry]) -> list[str]:
        if not (tables := added_tables(self._journal.store)):
            return []
        copied = set(map(statement_of, erased)) - {""}
        named = {*self._statements, *(statement_of(e) for e in erased if isinstance(e, UserEntry))}

        def holds(cell: str) -> bool:
            if self._mentions:
                return self._mentions.is_in(cell)
            return folded(cell) in copied or any(says(cell, statement) for statement in named)

        def is_in(table: str) -> bool:
            with closing(cells_of(self._journal.store, table)) as cells:
                return any(map(holds, cells))

        return list(filter(is_in, tables))

    def _file_of(self, entry: Entry) -> str | None:
        if isinstance(entry.body, Version):
            return entry.body.origin
        if isinstance(entry.body, ToolStep) and entry.name in ("write_file", "edit_file"):
            arguments, mentions = entry.body.input.arguments, self._mentions
            wrote_it = not mentions or any(map(mentions.is_in, texts_in(arguments)))
            return str(arguments["path"]) if entry.status == "ok" and wrote_it else None
        return file_of(entry)
