"""Say what an erasure takes, and name what it cannot reach."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing

import msgspec
from msgspec.structs import replace

from agentdb.core import Core
from agentdb.export.copies import exports_holding
from agentdb.journal import Entry
from agentdb.journal.kinds.knowledge import (
    DecisionEntry,
    DocumentEntry,
    MemoryEntry,
    MessageEntry,
    Version,
)
from agentdb.journal.kinds.runs import FindingEntry, OutcomeEntry, PublicationEntry, RunEntry
from agentdb.journal.kinds.steps import ToolStep
from agentdb.removal.copies import Copies
from agentdb.removal.revision import is_worth_revising
from agentdb.removal.searches import Search, TextSearch
from agentdb.removal.targets import file_of, preview_of
from agentdb.removal.texts import texts_in
from agentdb.store.additions import added_tables, cells_of

_LISTED = (DocumentEntry, MemoryEntry, MessageEntry, DecisionEntry, RunEntry)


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
    complete: bool = True  # the last three are empty, so the file holds the text no more
    inside_words: dict[str, int] = {}  # in a dry run: the longer words that match
    unread_attachments: int = 0  # images and PDFs in the file, whose pictures were not searched


class Report:
    """Make it before erasing, since it needs the text."""

    def __init__(self, core: Core, search: Search, copies: Copies) -> None:
        self._core = core
        self._search = search
        self.doomed = copies.doomed
        self.revised = [e for e in self.doomed if is_worth_revising(core.journal, e, search)]
        self._salts = core.journal.salts_of(entry.seq for entry in self.doomed)
        lost = (e.run_id for e in self.doomed if isinstance(e, RunEntry | OutcomeEntry))
        self._runs = list(dict.fromkeys([*filter(None, lost), *copies.lost_from]))

    def preview(self) -> Erasure:
        search = self._search
        words = search.longer_words(self.doomed) if isinstance(search, TextSearch) else {}
        return replace(self._erasure(preview_of), done=False, inside_words=words)

    def result(self) -> Erasure:
        return self._erasure(lambda _: None)

    def _erasure(self, preview: Callable[[Entry], str | None]) -> Erasure:
        core, search, revised = self._core, self._search, {entry.seq for entry in self.revised}
        is_by_text = isinstance(search, TextSearch)
        listed = [entry for entry in self.doomed if isinstance(entry, _LISTED)]
        ids = [*self._runs, *(str(entry.id) for entry in listed)]

        def holds(text: str, is_database: bool) -> bool:
            if is_by_text:
                return search.is_in(text)
            # A snapshot names every run, but has a payload's salt only where it has its text.
            return any(mark in text for mark in (self._salts if is_database else ids))

        findings = (entry.run_id for entry in self.doomed if isinstance(entry, FindingEntry))
        published = [id for id in findings if core.journal.last_of_run(id, PublicationEntry)]
        names = list(filter(search.is_in, core.journal.names())) if is_by_text else []
        tables = [name for name in added_tables(core.store) if self._is_in_table(name)]
        others = self._others(preview)
        return Erasure(
            done=True,
            erased=len(self.doomed),
            kinds=dict(Counter(entry.kind for entry in self.doomed)),
            items=[Erased(str(e.id), e.kind, preview(e), e.seq in revised) for e in listed],
            unreplayable_runs=self._runs,
            source_files=sorted(filter(None, set(map(self._file_of, self.doomed)))),
            exports=exports_holding(core.journal, core.host, holds)
            + [f"the published finding of run {id}" for id in published],
            names=names,
            tables=tables,
            others=others,
            complete=not (names or tables or others),
            unread_attachments=core.journal.attachments.count() if is_by_text else 0,
        )

    def _others(self, preview: Callable[[Entry], str | None]) -> list[Erased]:
        found: dict[str, Erased] = {}
        for entry in self._search.other_holders({entry.seq for entry in self.doomed}):
            id, kind = (entry.run_id, "run") if entry.run_id else (entry.id or "", entry.kind)
            found.setdefault(id, Erased(id, kind, preview(entry), False))
        return list(found.values())

    def _is_in_table(self, name: str) -> bool:
        with closing(cells_of(self._core.store, name)) as cells:
            return any(map(self._search.is_in, cells))

    def _file_of(self, entry: Entry) -> str | None:
        if isinstance(entry.body, Version):
            return entry.body.origin
        if isinstance(entry.body, ToolStep) and entry.name in ("write_file", "edit_file"):
            arguments = entry.body.input.arguments
            is_by_text = isinstance(self._search, TextSearch)
            wrote_it = not is_by_text or any(map(self._search.is_in, texts_in(arguments)))
            return str(arguments["path"]) if entry.status == "ok" and wrote_it else None
        return file_of(entry)
