"""Load what the journal holds of one run, and find the runs that are related to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.entry import DamagedEntryError
from agentdb.journal.kinds.files import ChangeEntry
from agentdb.journal.kinds.runs import (
    CancelEntry,
    CutEntry,
    IntentEntry,
    NewSetup,
    OutcomeEntry,
    PauseEntry,
    ResumeEntry,
    RunEntry,
    RunFacts,
    Start,
)
from agentdb.journal.kinds.steps import (
    ChildrenEntry,
    FailureEntry,
    ModelEntry,
    Setup,
    SetupEntry,
    ToolEntry,
    ValueEntry,
)
from agentdb.journal.verify import first_altered
from agentdb.redact import Vault

E = TypeVar("E", bound=Entry)

# Raise it when the order of steps changes, and keep the old order replayable. Version 1 takes a
# reply that was cut at the output cap as it is. Version 2 has no briefing in its prompt. Version 3
# words the prompt by whether its agent is a folder.
LOOP_VERSION = 4


@dataclass(frozen=True)
class RunRecord:
    opening: RunEntry
    steps: list[Entry]  # those that a fork inherits come first
    events: list[Entry]  # its own other entries: intents, pauses, the outcome
    # By number: tool steps that ended before an earlier call of the same reply, which has not.
    ahead: dict[int, Entry]

    @property
    def id(self) -> str:
        return str(self.opening.id)

    @property
    def agent(self) -> str:
        return str(self.opening.name)

    @property
    def facts(self) -> RunFacts:
        return self.opening.facts

    @property
    def start(self) -> Start:
        return self.opening.payload

    @property
    def setups(self) -> list[NewSetup]:
        """The set-up that the run began with, and any that a fork has put in its place."""
        setups = [NewSetup(0, self.step(0, SetupEntry).payload.output), *self.start.setups]
        if any(new.setup.version > LOOP_VERSION for new in setups):
            raise UsageError(f"Run {self.id} was made by a newer agentdb. Upgrade it.")
        return setups

    @property
    def setup(self) -> Setup:
        """The one that further steps are taken with."""
        return self.setups[-1].setup

    @property
    def status(self) -> str:
        kinds = (PauseEntry, ResumeEntry, OutcomeEntry, CancelEntry, CutEntry)
        turns = [entry for entry in self.events if isinstance(entry, kinds)]
        return str(turns[-1].status) if turns else "running"

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "cancelled")

    @property
    def has_waited_for_a_call(self) -> bool:
        pauses = (event for event in self.events if isinstance(event, PauseEntry))
        return any(pause.facts.reason in ("approval", "result") for pause in pauses)

    @property
    def seqs(self) -> list[int]:
        entries = (self.opening, *self.steps, *self.events, *self.ahead.values())
        return [entry.seq for entry in entries]

    def step(self, number: int, kind: type[E]) -> E:
        entry = self.steps[number] if 0 <= number < len(self.steps) else self.opening
        if not isinstance(entry, kind):
            raise DamagedEntryError(entry.seq)
        return entry

    def steps_of(self, kind: type[E]) -> list[tuple[int, E]]:
        """With their numbers."""
        return [(n, entry) for n, entry in enumerate(self.steps) if isinstance(entry, kind)]

    def last(self, kind: type[E]) -> E | None:
        return next((entry for entry in reversed(self.events) if isinstance(entry, kind)), None)

    def first_removed(self, before: int | None = None) -> Entry | None:
        """Of its opening and its steps, the first whose text is gone."""
        steps = [*self.steps, *self.ahead.values()][:before]
        return next((entry for entry in (self.opening, *steps) if entry.body is None), None)

    def require_text(self, before: int | None = None) -> None:
        if self.first_removed(before):
            raise UsageError(f"Run {self.id} cannot go on: text of its steps has been removed.")

    def open_intents(self, before: int | None = None) -> list[IntentEntry]:
        """Tool calls that began, and have no outcome. For a program: none `before` that step."""
        intents = [entry for entry in self.events if isinstance(entry, IntentEntry)]
        if self.facts.program:  # its calls get their numbers as they end, so they go by ids
            settled = {
                step.facts.intent for step in self.steps[:before] if isinstance(step, ToolEntry)
            }
            return [intent for intent in intents if intent.id not in settled]
        by_step = {intent.facts.step: intent for intent in intents}
        return [e for n, e in by_step.items() if n >= len(self.steps) and n not in self.ahead]


def setup_at(setups: Sequence[NewSetup], step: int) -> Setup:
    return next(new.setup for new in reversed(setups) if new.at <= step)


def load_record(journal: Journal, run_id: str) -> RunRecord:
    opening, *own = journal.of_run(run_id)
    if not isinstance(opening, RunEntry):
        raise DamagedEntryError(opening.seq)
    steps = sorted((e for e in own if e.step is not None), key=lambda entry: entry.step or 0)
    fork, before = opening, opening.facts.fork_at or 0
    while parent_id := fork.facts.fork_of:
        parent = journal.with_id(parent_id, RunEntry)
        if parent is None or parent.seq >= fork.seq:
            raise UsageError(f"Run {run_id} is a fork of a run that is not in this file.")
        steps[:0] = journal.steps_before(parent_id, before)
        fork, before = parent, min(before, parent.facts.fork_at or before)
    events, ahead = [entry for entry in own if entry.step is None], {}
    if not any(isinstance(entry, OutcomeEntry) for entry in events):
        while steps and isinstance(steps[-1], ToolEntry) and steps[-1].step != len(steps) - 1:
            ahead[steps[-1].step or 0] = steps[-1]
            steps.pop()
    return RunRecord(opening, steps, events, dict(reversed(ahead.items())))


def require_unaltered(journal: Journal, record: RunRecord) -> None:
    """An edited record can still agree with itself, so replaying it would not show the edit."""
    if seq := first_altered(journal.store, record.seqs):
        raise DamagedEntryError(seq)


def children_of(journal: Journal, run_id: str) -> list[RunEntry]:
    return _openings_with(journal, "parent_run", run_id)


def forks_of(journal: Journal, run_id: str) -> list[RunEntry]:
    return _openings_with(journal, "fork_of", run_id)


def family_of(journal: Journal, run_id: str) -> list[str]:
    """The run, its children, their children, and so on."""
    family = [run_id]
    for member in family:
        family += [str(c.id) for c in children_of(journal, member) if c.id not in family]
    return family


def lineage_of(journal: Journal, run_id: str) -> list[RunEntry]:
    """Its opening, that of the run which it is a fork of, and so on."""
    line: list[RunEntry] = []
    opening = journal.with_id(run_id, RunEntry)
    while opening and not (line and opening.seq >= line[-1].seq):
        line.append(opening)
        opening = journal.with_id(opening.facts.fork_of, RunEntry)
    return line


def attempts_of(journal: Journal, run_id: str) -> list[RunEntry]:
    """The run, and the failed runs that it goes on from."""
    line = lineage_of(journal, run_id)
    return line[: next((n for n, run in enumerate(line, 1) if not run.facts.resumes), None)]


def outermost(journal: Journal, run_id: str) -> str:
    """The run itself or, for a child, the run that is no run's child."""
    line = [run_id]
    while (opening := journal.with_id(line[-1], RunEntry)) and opening.facts.parent_run:
        if opening.facts.parent_run in line:
            raise DamagedEntryError(opening.seq)
        line.append(opening.facts.parent_run)
    return line[-1]


def _openings_with(journal: Journal, fact: str, run_id: str) -> list[RunEntry]:
    sql = f"SELECT seq FROM entries WHERE kind = 'run' AND facts ->> '{fact}' = ?"
    seqs = journal.store.column(sql, (run_id,))
    return journal.fetch(seqs, RunEntry) if seqs else []


def add_seals(vault: Vault, journal: Journal, record: RunRecord) -> None:
    """Those of a run's entries, in the order of their writing, and that of its user's name."""
    user = journal.with_ids([record.opening.user]) if record.opening.user else []
    entries = (record.opening, *record.steps, *record.ahead.values(), *record.events, *user)
    for entry in (entry for entry in entries if not isinstance(entry, ChangeEntry)):
        vault.add(entry.seals)
    if (pause := record.last(PauseEntry)) and pause.body and pause.body.sealed:
        vault.add_from_a_pause(pause.body.sealed)


def vault_of(journal: Journal, record: RunRecord) -> Vault:
    add_seals(vault := journal.vaults.new(), journal, record)
    return vault


def resume_point(record: RunRecord) -> int:
    """The first step to take anew: the one that failed, or else the one after the last."""
    outcome, last, end = record.last(OutcomeEntry), record.steps[-1], len(record.steps)
    if outcome is None:
        return end
    if record.facts.program:  # before the function that raised last, or the failed model calls
        if isinstance(last, ToolEntry) and (failure := last.payload.output.failure):
            return end if failure.name == "UnportableError" else end - 1  # that one had its effect
        while isinstance(step := record.steps[end - 1], ModelEntry) and step.status != "ok":
            end -= 1
        return end
    if (failed := outcome.facts.failed_step) is not None:
        if any(may_have_effects(record, step) for step in record.steps[failed + 1 :]):
            raise UsageError(
                f"Run {record.id} failed at step {failed}, and took steps with effects after that. "
                f"To take them all again, fork it at step {failed}."
            )
        return failed
    if record.setup.handler:
        return end - 1 if isinstance(last, ModelEntry) and last.status != "ok" else end
    # The loop fails on an unusable reply, and `explore` when all of its children have failed.
    return end - 1 if isinstance(last, ModelEntry | ChildrenEntry) else end


def may_have_effects(record: RunRecord, step: Entry) -> bool:
    """Outside the file. What a handler's own function does is unknown."""
    if isinstance(step, ToolEntry):
        return step.status != "denied" and step.name not in record.setup.readonly_tools
    return isinstance(step, ValueEntry | FailureEntry) and not getattr(step.body, "generated", None)


def resumption_of(journal: Journal, record: RunRecord) -> str | None:
    """A failed run is final, so resuming it makes a fork. It has at most one such fork."""
    forks = [load_record(journal, str(fork.id)) for fork in forks_of(journal, record.id)]
    found = [fork for fork in forks if _is_resumption(fork, record)]
    completed = [fork for fork in found if fork.status == "completed"]
    return (completed or found)[-1].id if found else None


def last_attempt_of(journal: Journal, run_id: str) -> RunRecord:
    """The run or, if it failed and was resumed, where that has led."""
    record = load_record(journal, run_id)
    while record.status == "failed" and (later := resumption_of(journal, record)):
        record = load_record(journal, later)
    return record


def _is_resumption(fork: RunRecord, failed: RunRecord) -> bool:
    """Format 1 does not say. There it is a fork that changes nothing, at the run's end."""
    if fork.facts.resumes is not None:
        return fork.facts.resumes
    if any(step > (fork.facts.fork_at or 0) for step, _ in failed.steps_of(ModelEntry)):
        return False
    if fork.opening.body is None or failed.opening.body is None:
        return True
    is_told_more = not set(fork.start.instructions) <= set(failed.start.instructions)
    return fork.start.result is None and not is_told_more


def was_refused(journal: Journal, run_id: str | None) -> bool:
    """Whether a vendor's filter has ended the run. Its task would make it end any other too."""
    outcome = journal.last_of_run(run_id, OutcomeEntry)
    if not (outcome and outcome.status == "failed"):
        return False
    sql = "SELECT status FROM model_attempts WHERE run_id = ?"
    return journal.store.column(sql, (run_id,))[-1:] == ["refusal"]
