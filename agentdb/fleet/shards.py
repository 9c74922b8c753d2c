"""Shards: files that hold runs made elsewhere. The base file keeps a receipt for each run."""

from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Spend, new_id
from agentdb.base.roles import Role, changed, values_in
from agentdb.core import Core
from agentdb.errors import AgentDBError
from agentdb.fleet.tasks import Outcome, Task
from agentdb.journal import Entry, json_list
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.bookkeeping import (
    BaseEntry,
    BaseFacts,
    EndEntry,
    Receipt,
    ReceiptEntry,
    ReceiptFacts,
)
from agentdb.journal.kinds.knowledge import DecisionEntry, LinkEntry
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.verify import Verification
from agentdb.memory.knowledge import Knowledge
from agentdb.removal.erasure import erase_entries
from agentdb.runs.record import family_of
from agentdb.runs.result import run_row, spend_of, spent_by


class ShardRun(msgspec.Struct, frozen=True):
    """What the base file and the shard, if it is there, know of a run."""

    key: str | None  # the task's, or else its keyed fingerprint
    run_id: str
    status: str
    spend: Spend
    cost_usd: float | None
    path: Path
    answer: str | None

    def outcome(self, task: Task) -> Outcome:
        fields = (self.status, self.run_id, self.answer, None, self.cost_usd, str(self.path))
        return Outcome(task.line, task.id, *fields, earlier=True)


def extract(knowledge: Knowledge, run_ids: list[str]) -> list[Entry]:
    """The runs' entries with those of their children, and the entries that they read."""
    journal = knowledge.journal
    family = [member for run_id in run_ids for member in family_of(journal, run_id)]
    own = [entry for run_id in family for entry in journal.of_run(run_id)]
    named = {seq for e in own for role, seq in values_in(e.facts) if role is Role.REFERENCE}
    read = [entry for entry in journal.fetch(named) if entry.run_id not in family]
    decisions = (entry.id for entry in (*own, *read) if isinstance(entry, DecisionEntry))
    links = knowledge.decisions.links_into(decisions)
    endings = (e for e in journal.endings_of(e.seq for e in own) if isinstance(e, EndEntry))
    unowned = [replace(entry, run_id=None) for entry in read if entry.body is not None]
    users = journal.with_ids({entry.user for entry in (*own, *read)})
    return sorted([*users, *own, *unowned, *links, *endings], key=lambda entry: entry.seq)


class Shard:
    """Gathers what one worker sends. Entries get new numbers, so references to them do too."""

    def __init__(self, base: Core, snapshot: Verification, folder: Path) -> None:
        self._base = base
        self._snapshot = snapshot
        self._numbers: dict[int, int] = {}
        path = folder / f"shard-{new_id()[:12]}.db"
        path.touch(base.store.path.stat().st_mode & 0o777)  # it holds the base file's text
        self.core = Core.open(path, config={}, listener=base.host.listener)

    def add(self, entries: list[Entry], blobs: Blobs, run_ids: list[str]) -> None:
        journal = self.core.journal
        with self.core.writing(), journal.store.transaction():
            if journal.head() is None:
                facts = BaseFacts(self._base.journal.file_id(), self._snapshot.head)
                journal.copy(BaseEntry(recorded_at=entries[0].recorded_at, facts=facts))
            journal.attachments.add(blobs)
            for entry in entries:
                if entry.seq not in self._numbers and self._belongs(entry):
                    self._copy(entry)
        _write_receipts(self._base, self.core, run_ids)

    def _belongs(self, entry: Entry) -> bool:
        if isinstance(entry, DecisionEntry) and entry.status and not entry.run_id:
            return entry.seq <= self._snapshot.entries  # else it comes with its own run
        if isinstance(entry, LinkEntry):
            return len(self.core.journal.with_ids([entry.facts.source, entry.facts.target])) == 2
        return True

    def _copy(self, entry: Entry) -> None:
        """A reference to an entry that the shard lacks is left out, or is 0 in a payload."""
        numbers, roles = self._numbers, (Role.REFERENCE, Role.NEEDED)
        renumbered = replace(
            entry,
            ends=numbers.get(entry.ends or 0),
            facts=changed(entry.facts, dict.fromkeys(roles, numbers.get)),
            body=changed(entry.body, dict.fromkeys(roles, lambda seq: numbers.get(seq, 0))),
        )
        copy = self.core.journal.copy(renumbered)
        numbers[entry.seq] = copy.seq
        self.core.knowledge.make_findable(copy)


def receipts(base: Core, folder: Path) -> Iterator[ShardRun]:
    """A kill may have come between a shard's commit and its receipt, so look for such runs."""
    answers: dict[str, str | None] = {}
    keys: dict[str, str | None] = {}
    for path in sorted(folder.glob("shard-*.db")):
        try:
            with Core.open(path, readonly=True) as shard:
                if [e.facts.file for e in shard.journal.of_kind(BaseEntry)] == [
                    base.journal.file_id()
                ]:
                    runs = [e for e in shard.journal.of_kind(RunEntry) if not e.facts.parent_run]
                    _write_receipts(base, shard, [str(run.id) for run in runs])
                    for run in runs:
                        answers[str(run.id)] = run_row(shard.journal, str(run.id))["answer"]
                        keys[str(run.id)] = run.body.digest if run.body else None
        except AgentDBError as error:
            base.host.listener.notice(f"Passing over a shard: {error}")
    for entry in base.journal.of_kind(ReceiptEntry):
        if (receipt := entry.body) is not None:
            facts, path = entry.facts, folder / Path(receipt.name).name
            key = keys.get(facts.run) or receipt.fingerprint or receipt.digest
            yield ShardRun(
                key,
                facts.run,
                str(entry.status),
                facts.spend,
                facts.cost_usd,
                path,
                answers.get(facts.run),
            )


def erase_receipts(base: Core, run_ids: Collection[str]) -> None:
    """In format 1 a receipt holds a digest of its task, against which a guess could be checked."""
    of_these = (e for e in base.journal.of_kind(ReceiptEntry) if e.facts.run in run_ids)
    if doomed := [entry for entry in of_these if entry.body and entry.body.digest]:
        erase_entries(base, doomed)


def _write_receipts(base: Core, shard: Core, run_ids: list[str]) -> None:
    journal = shard.journal
    known = "SELECT run_id FROM shards WHERE run_id IN (SELECT value FROM json_each(?))"
    with base.writing(), base.store.transaction():
        recorded = set(base.store.column(known, (json_list(run_ids),)))
        for run_id in (id for id in run_ids if id not in recorded):
            opening = journal.with_id(run_id, RunEntry)
            key = opening.body.digest if opening and opening.body else None
            facts = ReceiptFacts(
                file=str(journal.file_id()),
                head=str(journal.head()),
                run=run_id,
                spend=spent_by(journal, run_id),
                cost_usd=spend_of(journal, run_id)["cost_usd"],
            )
            body = Receipt(shard.store.path.name, key and base.host.redactor.fingerprint(key))
            status = run_row(journal, run_id)["status"]
            base.journal.append(ReceiptEntry(status=status, facts=facts, body=body))
