"""Follow an entry to every payload that holds a copy of it, or a digest."""

from collections import deque
from collections.abc import Callable, Iterable

from agentdb.base.roles import Role, values_in
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import TombstoneEntry
from agentdb.journal.kinds.knowledge import MemoryEntry, MessageEntry
from agentdb.journal.kinds.runs import (
    FindingEntry,
    OutcomeEntry,
    Pause,
    RunEntry,
    Start,
    VerdictEntry,
)
from agentdb.memory.knowledge import Knowledge
from agentdb.removal.targets import graph_of, readers_of, written_by
from agentdb.runs.record import children_of, forks_of


class Copies:
    """`doomed` are the seeds and all their copies.

    `is_copy` judges an entry that may be one: a step that read a doomed entry, or something that a
    run wrote which holds one. It is also given that run's task. `note` hears of each doomed entry.
    Without `is_copy`, the seeds are all that goes.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        seeds: list[Entry],
        is_copy: Callable[[Entry, str], bool] | None,
        note: Callable[[Entry], None],
    ) -> None:
        self._knowledge = knowledge
        self._journal = knowledge.journal
        self._is_copy = is_copy or (lambda *_: False)
        self._note = note
        self._doomed: dict[int, Entry] = {}
        self._pending: deque[Entry] = deque()
        self._examined: set[str] = set()
        self.lost_from: dict[str, int] = {}  # by run: the first step that goes
        self._doom(seeds)
        if is_copy is None:
            self.lost_from = {e.run_id: 0 for e in seeds if e.run_id and e.step is not None}
            return
        readers = readers_of(self._journal, seeds)
        while self._pending:
            entry = self._pending.popleft()
            self._follow(entry, self._journal.fetch(readers.get(entry.seq, ())))

    @property
    def doomed(self) -> list[Entry]:
        return [self._doomed[seq] for seq in sorted(self._doomed)]

    def _doom(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.body is not None and entry.seq not in self._doomed:
                self._doomed[entry.seq] = entry
                self._pending.append(entry)
                self._note(entry)

    def _follow(self, entry: Entry, readers: list[Entry]) -> None:
        # A distilled fact has other words than its message, so no search would find its copies.
        is_distilled = _is_distilled(entry)
        for step in readers:
            needs = (seq for role, seq in values_in(step.body) if role is Role.NEEDED)
            if step.body and (is_distilled or entry.seq in needs or self._is_copy(step, "")):
                self._doom([step])
        self._doom(part for part in graph_of(self._knowledge, entry) if self._is_copy(part, ""))
        if isinstance(entry, MessageEntry):
            self._doom(self._knowledge.versions.distilled_from(entry))
        endings = self._journal.endings_of([entry.seq])
        self._doom(e for e in endings if isinstance(e, TombstoneEntry) and self._is_copy(e, ""))
        if entry.run_id is None:
            return
        if entry.step is not None:
            self._lose_steps(entry.run_id, entry.step)
        elif isinstance(entry, RunEntry | OutcomeEntry):
            # These hold the words of the task or the answer in pieces, or in another order.
            for own in self._journal.of_run(entry.run_id, FindingEntry, MemoryEntry):
                is_signal = own.name == "residual" and isinstance(entry, RunEntry)
                self._doom([own] if is_signal or isinstance(own, FindingEntry) else [])
            self._examine(entry.run_id)
        if isinstance(entry, OutcomeEntry):
            child = self._journal.with_id(entry.run_id, RunEntry)
            if child and child.facts.parent_run:
                self._lose_steps(child.facts.parent_run, child.facts.parent_step or 0)

    def _lose_steps(self, run_id: str, first: int) -> None:
        """Later steps hold a digest of the earlier ones, by which a short text could be guessed."""
        if first >= self.lost_from.get(run_id, first + 1):
            return
        self.lost_from[run_id] = first
        own = self._journal.of_run(run_id)
        self._doom(entry for entry in own if entry.step is not None and entry.step >= first)
        # The id of a call is a digest of its arguments.
        self._doom(e for e in own if isinstance(e, VerdictEntry) and e.facts.step >= first)
        self._examine(run_id)
        for fork in forks_of(self._journal, run_id):
            if (fork.facts.fork_at or 0) > first:
                self._lose_steps(str(fork.id), first)

    def _examine(self, run_id: str) -> None:
        """Look through what a run wrote, once it is known to have held the text."""
        if run_id in self._examined:
            return
        self._examined.add(run_id)
        opening, *own = self._journal.of_run(run_id)
        task = opening.body.task if isinstance(opening.body, Start) else ""
        for entry in (*own, *written_by(self._journal, run_id)):
            if _is_distilled(entry):
                continue  # a distilled fact goes with its own messages, and with no others
            hides_text = isinstance(entry.body, Pause) and (entry.body.sealed or entry.body.pending)
            if entry.body and (hides_text or self._is_copy(entry, task)):
                self._doom([entry])
        for child in children_of(self._journal, run_id):
            if child.body and self._is_copy(child, task):
                self._doom(whole_run(self._journal, str(child.id)))


def _is_distilled(entry: Entry) -> bool:
    return isinstance(entry, MemoryEntry) and entry.name == "long_term" and bool(entry.reads)


def whole_run(journal: Journal, run_id: str) -> list[Entry]:
    """With its children and its forks, which have its task, and all that they wrote."""
    runs = [run_id]
    for id in runs:
        runs += [str(run.id) for run in (*children_of(journal, id), *forks_of(journal, id))]
    return [entry for id in runs for entry in (*journal.of_run(id), *written_by(journal, id))]
