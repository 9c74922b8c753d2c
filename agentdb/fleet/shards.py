"""Shards: files that hold runs made elsewhere. The base file keeps a receipt for each run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from agentdb.api import AgentDB
from agentdb.base.records import new_id
from agentdb.errors import AgentDBError
from agentdb.fleet.tasks import Outcome, Task
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.chain import PROJECTIONS
from agentdb.journal.verify import Verification
from agentdb.providers.budget import Spend
from agentdb.runs.record import family_of
from agentdb.runs.result import spend_of, spent_by

_IN = "IN (SELECT value FROM json_each(?1))"
_LISTS, _SINGLES = ("reads", "hints"), ("wrote", "previous", "outcome")  # facts that name entries
_CITING = ("tool", "children", "recall", "finding", "provenance")  # payloads that do, as "entry"


class Receipt(msgspec.Struct, frozen=True):
    key: str | None
    run_id: str
    status: str
    spend: Spend
    cost_usd: float | None
    path: Path
    answer: str | None  # if its shard is there

    def outcome(self, task: Task) -> Outcome:
        fields = (self.status, self.run_id, self.answer, None, self.cost_usd, str(self.path))
        return Outcome(task.line, task.id, *fields, earlier=True)


def extract(journal: Journal, run_ids: list[str]) -> list[Entry]:
    """The runs' entries with those of their children, and the entries that they read."""
    family = [member for run_id in run_ids for member in family_of(journal, run_id)]
    own = journal.select(f"run_id {_IN}", json_list(family))
    named = {seq for entry in own for name in _LISTS for seq in entry.facts.get(name, ())}
    named |= {entry.facts["wrote"] for entry in own if "wrote" in entry.facts}
    read = [entry for entry in journal.fetch(named) if entry.run_id not in family]
    decisions = json_list(entry.id for entry in (*own, *read) if entry.kind == "decision")
    links = journal.select(f"kind = 'link' AND facts ->> 'target' {_IN}", decisions)
    endings = journal.select(f"ends {_IN} AND +kind = 'end'", json_list(e.seq for e in own))
    unowned = [replace(entry, run_id=None) for entry in read if entry.body is not None]
    return sorted([*own, *unowned, *links, *endings], key=lambda entry: entry.seq)


class Shard:
    """Gathers what one worker sends. Entries get new numbers, so references to them do too."""

    def __init__(self, base: AgentDB, snapshot: Verification, folder: Path) -> None:
        self._base = base
        self._snapshot = snapshot
        self._numbers: dict[int, int] = {}
        self.db = AgentDB(
            folder / f"shard-{new_id()[:12]}.db", config={}, listener=base._host.listener
        )

    def add(self, entries: list[Entry], run_ids: list[str]) -> None:
        journal = self.db._journal
        with self.db._writing(), journal.store.transaction():
            if journal.head() is None:
                facts = {"file": self._base._journal.file_id(), "head": self._snapshot.head}
                time = entries[0].recorded_at
                journal.copy(
                    Entry(0, "base", None, None, None, None, time, None, None, facts, None)
                )
            for entry in entries:
                if entry.seq not in self._numbers and self._belongs(entry):
                    self._copy(entry)
        _write_receipts(self._base, self.db, run_ids)

    def _belongs(self, entry: Entry) -> bool:
        if entry.kind == "decision" and entry.status and not entry.run_id:
            return entry.seq <= self._snapshot.entries  # else it comes with its own run
        if entry.kind != "link":
            return True
        ends = json_list((entry.facts["source"], entry.facts["target"]))
        return len(self.db._journal.select(f"id {_IN}", ends)) == 2

    def _copy(self, entry: Entry) -> None:
        numbers, parts = self._numbers, self.db._parts
        facts = {name: value for name, value in entry.facts.items() if name not in _SINGLES}
        facts |= {n: [numbers[s] for s in facts[n] if s in numbers] for n in _LISTS if n in facts}
        facts |= {n: numbers[entry.facts[n]] for n in _SINGLES if entry.facts.get(n) in numbers}
        body = self._renumbered(entry.body) if entry.kind in _CITING else entry.body
        ends = numbers.get(entry.ends or 0)
        copy = parts.journal.copy(replace(entry, ends=ends, facts=facts, body=body))
        numbers[entry.seq] = copy.seq
        if copy.kind == "document":
            parts.library.index.add(copy.seq, parts.library.version(copy.seq).pieces())
        elif copy.kind in PROJECTIONS["memory_versions"]:
            parts.shelf.make_findable(copy)

    def _renumbered(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._renumbered, value))
        if not isinstance(value, dict):
            return value
        changed = {
            k: v if k in ("input", "metadata") else self._renumbered(v) for k, v in value.items()
        }
        return changed | (
            {"entry": self._numbers.get(value["entry"], 0)} if value.get("entry") else {}
        )


def receipts(base: AgentDB, folder: Path) -> Iterator[Receipt]:
    """A kill may have come between a shard's commit and its receipt, so look for such runs."""
    answers: dict[str, str | None] = {}
    for path in sorted(folder.glob("shard-*.db")):
        try:
            with AgentDB(path, readonly=True) as shard:
                if shard._store.value("SELECT base_id FROM bases") == base._journal.file_id():
                    runs = shard._store.rows("SELECT id, answer FROM runs WHERE parent_run IS NULL")
                    _write_receipts(base, shard, [id for id, _ in runs])
                    answers.update(runs)
        except AgentDBError as error:
            base._host.listener.notice(f"Passing over a shard: {error}")
    for entry in base._journal.select("kind = 'shard' AND step IS NULL AND body IS NOT NULL"):
        facts, path = entry.facts, folder / Path(entry.body["name"]).name
        spend = msgspec.convert(facts["spend"], Spend)
        yield Receipt(
            entry.body["digest"],
            facts["run"],
            str(entry.status),
            spend,
            facts["cost_usd"],
            path,
            answers.get(facts["run"]),
        )


def _write_receipts(base: AgentDB, shard: AgentDB, run_ids: list[str]) -> None:
    journal, known = shard._journal, f"SELECT run_id FROM shards WHERE run_id {_IN}"
    with base._writing(), base._store.transaction():
        recorded = {id for (id,) in base._store.rows(known, (json_list(run_ids),))}
        for run_id in (id for id in run_ids if id not in recorded):
            ((status, key),) = journal.store.rows(
                "SELECT status, body ->> 'digest' FROM runs LEFT JOIN payloads ON seq = entry "
                "WHERE id = ?",
                (run_id,),
            )
            facts = {
                "file": journal.file_id(),
                "head": journal.head(),
                "run": run_id,
                "spend": spent_by(journal, run_id),
                "cost_usd": spend_of(journal, run_id)["cost_usd"],
            }
            body = {"name": shard.path.name, "digest": key}
            base._journal.append("shard", body, status=status, facts=facts)
