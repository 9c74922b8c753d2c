"""Follow the recorded edges from an entry to every copy that agentdb made of it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from agentdb.custody.lookups import excerpts_of
from agentdb.custody.mentions import Mentions
from agentdb.custody.selection import graph_of, steps_shown, written_by
from agentdb.custody.wording import sums_up_its_run, texts_of
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import TombstoneEntry
from agentdb.journal.kinds.files import ChangeEntry
from agentdb.journal.kinds.knowledge import (
    DecisionEntry,
    GraphEntry,
    MemoryEntry,
    MessageEntry,
    Recallable,
    Said,
)
from agentdb.journal.kinds.runs import (
    FindingEntry,
    IntentEntry,
    OutcomeEntry,
    Pause,
    PauseEntry,
    ProvenanceEntry,
    RemainderEntry,
    RunEntry,
    VerdictEntry,
)
from agentdb.journal.kinds.steps import (
    HistoryEntry,
    ModelEntry,
    ModelStep,
    Recalled,
    ToolEntry,
    ValidationEntry,
)
from agentdb.memory.for_runs import is_cue
from agentdb.memory.knowledge import Knowledge
from agentdb.runs.record import children_of, forks_of


class _Holder(NamedTuple):
    entry: Entry
    whole: bool  # all of it is the thing. If not, it mentions a text that can be cut out
    after: int  # an earlier erasure has dealt with its copies up to this entry


class _Run(NamedTuple):
    entries: list[Entry]  # its own, from its opening on
    steps: dict[int, Entry]
    verdicts: dict[int, list[Entry]]  # by the step that they are on
    distils: bool

    @classmethod
    def of(cls, entries: list[Entry]) -> "_Run":
        verdicts: dict[int, list[Entry]] = {}
        for verdict in (entry for entry in entries if isinstance(entry, VerdictEntry)):
            verdicts.setdefault(verdict.facts.step, []).append(verdict)
        steps = {entry.step: entry for entry in entries if entry.step is not None}
        return cls(entries, steps, verdicts, bool(getattr(entries[0].facts, "distils", None)))


class Copies:
    """What holds a thing, and the runs that were shown it.

    derives: whether all that a run wrote after it was shown the thing goes too.
    spared: no entry up to this one goes.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        mentions: Mentions | None,
        derives: Callable[[RunEntry], bool],
        spared: int = 0,
    ) -> None:
        self._knowledge = knowledge
        self._journal = knowledge.journal
        self._mentions = mentions
        self._derives = derives
        self._spared = spared
        self._pending: list[_Holder] = []
        self._run = cache(lambda run_id: _Run.of(self._journal.of_run(run_id)))
        self._forks_of = cache(lambda run_id: forks_of(self._journal, run_id))
        self._touched: set[str] = set()
        self.held: dict[int, Entry] = {}  # some may have lost their payloads already
        self.whole: set[int] = set()  # those of which nothing is kept
        self.originals: dict[int, list[str]] = {}  # for an entry: texts whose start it has copied
        self.shown: dict[str, int] = {}  # by run: the first step that held it
        self.unasked: list[Entry] = []  # distilled facts that go, though they were not named

    @property
    def doomed(self) -> list[Entry]:
        return [entry for _, entry in sorted(self.held.items()) if entry.body is not None]

    def add(self, entries: Iterable[Entry], *, whole: bool) -> None:
        self._doom(entries, whole)
        self._follow_all()

    def add_erased(self, entries: Iterable[Entry], *, whole: bool, after: int) -> None:
        """For what an earlier erasure took, which has dealt with the copies up to `after`."""
        self._pending += (_Holder(entry, whole, after) for entry in entries)
        self._follow_all()

    def words_after(self, run_id: str) -> list[Entry]:
        """What a run wrote once it had been shown the thing, and is still in the file."""
        first, (own, steps, *_) = self.shown[run_id], self._run(run_id)
        # A step is committed when it ends, so what it wrote on its way comes before it.
        before = getattr(steps[first].facts, "asked_by", None) if first in steps else None
        since = steps[n].seq if (n := before or first - 1) in steps else 0
        kinds = (OutcomeEntry, FindingEntry, ProvenanceEntry, PauseEntry, IntentEntry, ChangeEntry)
        found = [e for n, e in steps.items() if n > first and not _only_recalls(e)]
        found += [
            entry
            for entry in (*own, *written_by(self._journal, run_id))
            if entry.position > since
            if isinstance(entry, kinds) or _is_an_answer(entry) or _is_stated_by_its_run(entry)
        ]
        for child in children_of(self._journal, run_id):
            if (child.facts.parent_step or 0) > first:
                found += whole_run(self._journal, str(child.id))
        return [entry for entry in found if entry.body is not None and any(texts_of(entry))]

    def _doom(self, entries: Iterable[Entry], whole: bool) -> None:
        for entry in entries:
            if self._spared and (entry.seq <= self._spared or entry.body is None):
                continue
            if entry.seq not in (self.whole if whole else self.held):
                self.held[entry.seq] = entry
                self.whole.update([entry.seq] if whole else [])
                self._pending.append(_Holder(entry, whole, 0))

    def _follow_all(self) -> None:
        """Many at a time, since a user may have thousands of entries."""
        journal = self._journal
        while holders := self._pending:
            self._pending = []
            forms = [
                journal.with_revisions(h.entry) if h.entry.is_revision else [h.entry]
                for h in holders
            ]
            seqs = {form.seq for some in forms for form in some}
            links, excerpts = journal.links_to(seqs), excerpts_of(journal, seqs)
            endings: dict[int | None, list[Entry]] = {}
            for ending in journal.endings_of(seqs):
                endings.setdefault(ending.ends, []).append(ending)
            for holder, some in zip(holders, forms, strict=True):
                found = [*self._copies_in_runs(holder), *self._copies_in_the_graph(holder)]
                for form in some:
                    found += self._readers(holder, form.seq, links.get(form.seq, []))
                    if holder.whole:
                        others = journal.fetch(excerpts[form.seq]) if form.seq in excerpts else []
                        later = (e for e in endings.get(form.seq, ()) if _goes_with(form, e))
                        found += ((entry, True) for entry in (form, *others, *later))
                for copy, whole in found:
                    is_dealt_with = copy.seq <= holder.after or (copy.is_revision and not whole)
                    if not (holder.after and is_dealt_with):
                        self._doom([copy], whole)

    def _readers(
        self, holder: _Holder, seq: int, links: list[Entry]
    ) -> Iterator[tuple[Entry, bool]]:
        entry, mentions = holder.entry, self._mentions
        is_signal = entry.name == "residual" and sums_up_its_run(entry)
        if is_signal and isinstance(entry, MemoryEntry) and (not entry.body or is_cue(entry.text)):
            return
        for step in steps_shown(links, seq):
            if (
                holder.whole
                or not (mentions and entry.body)
                or mentions.was_shown(entry, step, seq)
            ):
                yield step, holder.whole
        for memory in links if holder.whole else ():
            if isinstance(memory, MemoryEntry):  # a distilled fact, or an episode that rests on it
                self.unasked += [memory] if isinstance(entry, MessageEntry) else []
                yield memory, True

    def _copies_in_the_graph(self, holder: _Holder) -> Iterator[tuple[Entry, bool]]:
        """A node's label is the start of its document's heading."""
        entry = holder.entry
        parts = graph_of(self._knowledge, entry)
        if parts and (holder.whole or (self._mentions and self._mentions.is_in_headings(entry))):
            yield from ((part, True) for part in parts)

    def _copies_in_runs(self, holder: _Holder) -> Iterator[tuple[Entry, bool]]:
        entry, run_id = holder.entry, holder.entry.run_id
        if run_id is None:
            return
        if isinstance(entry, RunEntry) and holder.whole:
            yield from ((each, True) for each in whole_run(self._journal, run_id))
            yield from ((step, True) for step in self._steps_of_parent(entry, with_call=True))
        own = self._run(run_id).entries
        if own[0].seq in self.whole:  # nothing of it is left
            return
        self._touch(run_id)
        if isinstance(entry, RunEntry):
            self._show(run_id, 0)
        elif entry.step is not None:
            self._show(run_id, entry.step)
            yield from self._copies_of_step(entry, holder.whole)
        if isinstance(entry, RunEntry | OutcomeEntry | RemainderEntry):
            yield from self._summaries(holder)
        if isinstance(entry, OutcomeEntry) and isinstance(own[0], RunEntry):
            yield from ((step, holder.whole) for step in self._steps_of_parent(own[0]))

    def _copies_of_step(self, step: Entry, whole: bool) -> Iterator[tuple[Entry, bool]]:
        run, number = self._run(str(step.run_id)), step.step or 0
        following = run.steps.get(number + 1)
        complaints = (e for e in (step, following) if isinstance(e, ValidationEntry))
        # A complaint quotes the answer, and the next prompt quotes the complaint.
        if following and any(complaint.body and complaint.body.output for complaint in complaints):
            yield following, whole
        if whole and run.distils and following and not isinstance(following, HistoryEntry):
            yield following, True  # the prompts of a batch spell out what it read
        # The id of a call is a digest of its arguments.
        calls = len(step.message.tool_calls) if isinstance(step, ModelEntry) and step.body else 0
        for called in range(number, number + calls + 1):
            yield from ((verdict, True) for verdict in run.verdicts.get(called, ()))
        if not following and (step.status != "ok" or isinstance(step, ValidationEntry)):
            failures = (
                e for e in run.entries if isinstance(e, OutcomeEntry) and e.status == "failed"
            )
            yield from ((outcome, True) for outcome in failures)  # its error quotes that step
        if self._mentions and step.seq in self._mentions.said:
            # It may have the text from one of these, which a later merge must then leave out.
            sources = self._journal.fetch(step.reads) if step.origin else []
            self.held |= {e.seq: e for e in sources if e.is_excerpt and e.body is None}

    def _summaries(self, holder: _Holder) -> Iterator[tuple[Entry, bool]]:
        """The titles, episodes and decisions that were made from a task or an answer."""
        run_id, mentions = str(holder.entry.run_id), self._mentions
        own = [*self._run(run_id).entries, *written_by(self._journal, run_id)]
        copies = [e for e in own if e.body and (sums_up_its_run(e) or isinstance(e, DecisionEntry))]
        is_task = isinstance(holder.entry, RunEntry) or holder.entry.name == "run"
        if holder.whole or not (mentions and holder.entry.body):
            of_the_answer = (e for e in copies if e.name != "residual" and not _is_recorded(e))
            yield from (
                (e, True)
                for e in (copies if is_task else of_the_answer)
                if holder.whole or not e.is_revision
            )
            yield from ((e, True) for e in own if holder.whole and _is_an_answer(e))
            return
        fields = (getattr(holder.entry.body, name, None) for name in ("task", "answer", "error"))
        for original in (text.strip() for text in fields if text and mentions.is_in(text)):
            for copy in copies:
                if not isinstance(copy, Recallable):
                    yield copy, True
                elif copy.name == "residual":
                    yield from [(copy, True)] if is_task and not is_cue(copy.text) else []
                elif mentions.reaches(original, copy.text):
                    self.originals.setdefault(copy.seq, []).extend(
                        [original, f"Failed: {original}"]
                    )
                    self._doom([copy], isinstance(copy, MemoryEntry))

    def _steps_of_parent(self, child: RunEntry, *, with_call: bool = False) -> Iterator[Entry]:
        """The step that holds a child's answer and, `with_call`, the one that worded its task."""
        runs, number = list(filter(None, [child.facts.parent_run])), child.facts.parent_step
        for run_id in runs:
            runs += [
                str(f.id)
                for f in self._forks_of(run_id)
                if f.facts.resumes and f.facts.fork_at == number
            ]
            steps = self._run(run_id).steps
            if step := steps.get(number or -1):
                yield step
                if with_call and isinstance(step, ToolEntry) and step.facts.asked_by in steps:
                    yield steps[step.facts.asked_by or 0]

    def _touch(self, run_id: str) -> None:
        """Once a run is known to have held a text, what agentdb quoted in it is searched too."""
        if self._mentions and run_id not in self._touched:
            self._touched.add(run_id)
            self._doom(self._journal.fetch(self._mentions.quoted.get(run_id, ())), False)
            for fork in self._forks_of(run_id):
                self._touch(str(fork.id))

    def _show(self, run_id: str, first: int) -> None:
        if first >= self.shown.get(run_id, first + 1):
            return
        self.shown[run_id] = first
        own = self._run(run_id).entries
        # A guess of the text could be checked against the digest of a later prompt, unless an
        # erased step has salted that. A fork's new set-up is in its opening, and in no step.
        needs_no_salt = first == 0 and bool(getattr(own[0].body, "setups", ()))
        for entry in own:
            prompt = entry.body.input if isinstance(entry.body, ModelStep) else None
            if prompt and (entry.step or 0) > first and (needs_no_salt or not prompt.salted):
                self._doom([entry], False)
            elif isinstance(entry.body, Pause) and entry.body.sealed:
                self._doom([entry], True)
        if isinstance(own[0], RunEntry) and self._derives(own[0]):
            words = self.words_after(run_id)
            self.unasked += [
                e for e in words if e.reads and e.name == "long_term" and e.seq not in self.whole
            ]
            self._doom(words, True)
        for fork in self._forks_of(run_id):
            if (fork.facts.fork_at or 0) > first:
                self._show(str(fork.id), first)


def whole_run(journal: Journal, run_id: str) -> list[Entry]:
    """Its entries, what it wrote, and its children's and forks' openings, which have its task."""
    later = [*children_of(journal, run_id), *forks_of(journal, run_id)]
    return [*journal.of_run(run_id), *written_by(journal, run_id), *later]


def _goes_with(entry: Entry, ending: Entry) -> bool:
    """Its revision, its retraction, or the rest of a part of the graph that lost an edge."""
    is_rest = isinstance(entry, GraphEntry) and isinstance(ending, GraphEntry)
    return ending.is_revision or is_rest or isinstance(ending, TombstoneEntry)


def _only_recalls(step: Entry) -> bool:
    return isinstance(step, HistoryEntry) or isinstance(
        getattr(step.body, "output", None), Recalled
    )


def _is_an_answer(entry: Entry) -> bool:
    return isinstance(entry, RemainderEntry) and entry.name == "outcome"


def _is_recorded(entry: Entry) -> bool:
    """A decision that the run recorded on its way. It copies the task, but not the answer."""
    return isinstance(entry, DecisionEntry) and entry.status is None


def _is_stated_by_its_run(entry: Entry) -> bool:
    """Of what a run left for others to find, all but the user's message and what that hints at."""
    if isinstance(entry.body, Said) and entry.body.role == "user" and entry.run_id:
        return False
    is_signal = entry.name == "residual" and sums_up_its_run(entry)
    return not is_signal and (isinstance(entry, Recallable) or entry.run_id is None)
