"""Load what the journal holds of one run, following its fork ancestors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import msgspec

from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.chain import DamagedEntryError
from agentdb.runs.payloads import LOOP_VERSION, Mode, NewSetup, Setup, Start
from agentdb.runs.stops import Unavailable

T = TypeVar("T")


@dataclass(frozen=True)
class RunRecord:
    opening: Entry
    steps: list[Entry]  # inherited ones first
    events: list[Entry]  # its own other entries: intents, pauses, the outcome

    @property
    def id(self) -> str:
        return str(self.opening.id)

    @property
    def agent(self) -> str:
        return str(self.opening.name)

    @property
    def mode(self) -> Mode:
        mode: Mode = self.opening.facts["mode"]
        return mode

    @property
    def is_trial(self) -> bool:
        """An eval's run. It neither sees earlier answers nor leaves its own in memory."""
        return bool(self.opening.facts.get("trial"))

    @cached_property
    def start(self) -> Start:
        return read_as(self.opening, Start)

    @cached_property
    def setups(self) -> list[NewSetup]:
        """The set-up that the run began with, and any that a fork has put in its place."""
        setups = [NewSetup(0, read_as(self.steps[0], Setup, "output")), *self.start.setups]
        if any(new.setup.version > LOOP_VERSION for new in setups):
            raise UsageError(f"Run {self.id} was made by a newer agentdb. Upgrade it.")
        return setups

    @property
    def setup(self) -> Setup:
        """The one that further steps are taken with."""
        return self.setups[-1].setup

    @property
    def status(self) -> str:
        last = self.last("pause", "resume", "outcome")
        return str(last.status) if last else "running"

    def last(self, *kinds: str) -> Entry | None:
        return next((entry for entry in reversed(self.events) if entry.kind in kinds), None)

    def require_payloads(self) -> None:
        for entry in (self.opening, *self.steps, self.last("outcome")):
            if entry and entry.body is None:
                raise Unavailable(entry.seq)


def setup_at(setups: Sequence[NewSetup], step: int) -> Setup:
    return next(new.setup for new in reversed(setups) if new.at <= step)


def load_record(journal: Journal, run_id: str) -> RunRecord:
    opening, *own = journal.select("run_id = ?", run_id)
    steps = [entry for entry in own if entry.step is not None]
    ancestor, before = opening, int(opening.facts.get("fork_at", 0))
    while parent := ancestor.facts.get("fork_of"):
        steps[:0] = journal.select("run_id = ? AND step < ?", parent, before)
        earlier = journal.select("id = ? AND seq < ?", parent, ancestor.seq)
        if not earlier:
            raise UsageError(f"Run {run_id} is a fork of a run that is not in this file.")
        ancestor = earlier[0]
        before = min(before, int(ancestor.facts.get("fork_at", before)))
    return RunRecord(opening, steps, [entry for entry in own if entry.step is None])


def children_of(journal: Journal, run_id: str) -> list[str]:
    return _runs_with(journal, "parent_run", run_id)


def forks_of(journal: Journal, run_id: str) -> list[str]:
    return _runs_with(journal, "fork_of", run_id)


def _runs_with(journal: Journal, fact: str, run_id: str) -> list[str]:
    rows = journal.store.rows(
        f"SELECT id FROM entries WHERE kind = 'run' AND facts ->> '{fact}' = ? ORDER BY +seq",
        (run_id,),
    )
    return [id for (id,) in rows]


def family_of(journal: Journal, run_id: str) -> list[str]:
    """The run and all its descendants."""
    family = [run_id]
    for member in family:
        family += [child for child in children_of(journal, member) if child not in family]
    return family


def read_as(entry: Entry, type: type[T], part: str | None = None) -> T:
    if entry.body is None:
        raise Unavailable(entry.seq)
    try:
        return msgspec.convert(entry.body[part] if part else entry.body, type)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise DamagedEntryError(entry.seq) from error
