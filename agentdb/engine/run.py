"""One execution of a run. Live or replayed, it takes the same steps in the same order."""

from collections.abc import Callable, Sequence
from string import Template
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from agentdb.base.records import Attached
from agentdb.base.roles import Role, values_in
from agentdb.core import Core
from agentdb.engine.steps import Steps
from agentdb.engine.transcript import Transcript
from agentdb.journal import Entry
from agentdb.journal.kinds.entry import RemovedError
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.runs import Ending
from agentdb.journal.kinds.steps import (
    Added,
    ChildOutput,
    FailureEntry,
    Reading,
    Recalled,
    Setup,
    ToolEntry,
)
from agentdb.providers.exchange import Purpose
from agentdb.runs.messages import history_message
from agentdb.runs.record import RunRecord, add_seals, setup_at
from agentdb.runs.stops import Diverged

if TYPE_CHECKING:
    from agentdb.agents.setup import LoadedAgent
    from agentdb.engine.session import Session

E = TypeVar("E", bound=Entry)


# Runs a child to its end, given its parent, its number within the step, its agent, its task and
# its attachments.
StartChild = Callable[["Run", int, str, str, tuple[Attached, ...]], ChildOutput]


class Live(NamedTuple):
    """What a run needs in order to take new steps. A replay has none of it."""

    session: "Session"
    agent: "LoadedAgent"
    start_child: StartChild


class Run:
    def __init__(self, core: Core, record: RunRecord, live: Live | None, deps: Any = None) -> None:
        if removed := record.first_removed():
            raise RemovedError(removed.seq)
        self.core = core
        self.record = record
        self.start = record.start
        self.setups = record.setups
        self.vault = live.session.vault if live else core.journal.vaults.new()
        add_seals(self.vault, core.journal, record)
        cancel = live.session.cancel if live else None
        self.steps = Steps(core.journal, record, cancel, self.vault)
        self.exactly = self.steps.exactly
        self.deps = deps
        self.open_intents = {intent.facts.step for intent in record.open_intents()}
        self.recalled = Recalled()
        self.history: list[MessageEntry] = []
        self.readings: list[Reading] = []
        self.output: list[Any] = []  # the answer in the output type, once this process has made it
        self._earlier_work: dict[int, list[Entry]] = {}  # by the message that it follows
        self._kept: dict[int, Entry] = {}
        self.abstained = False
        self._live = live
        self.instructions = list(self.start.instructions)  # those that are still to be given

    @property
    def setup(self) -> Setup:
        return setup_at(self.setups, self.steps.next)

    @property
    def user(self) -> str | None:
        """The name of the user whose run it is."""
        id = self.record.opening.user
        return self.core.journal.user or self.core.journal.user_name(id) if id else None

    @property
    def was_resumed_here(self) -> bool:
        """Whether someone has chosen to go on from here, though the run failed at this point."""
        return self.steps.next in self.start.resumed_at

    @property
    def live(self) -> Live:
        """For a step's function, which is never called in a replay."""
        assert self._live is not None
        return self._live

    def words(self, name: str, **values: Any) -> str:
        return Template(self.setup.wording[name]).safe_substitute(values)

    def clean(self, text: str) -> str:
        """Text from an agent's code, as the file may hold it. A replay stores nothing."""
        return self.vault.text(text) if self._live else text

    def use_recalled(self, recalled: Recalled) -> None:
        self.recalled = recalled
        self.readings += [Reading(memory.span) for memory in recalled.memories]
        self.history = self.messages(recalled.history)
        for work in recalled.work:
            self._earlier_work[work.after] = self._fetch(work.steps, Entry)

    def keep_entries_of(self, recalled: Recalled) -> None:
        """Before its step is committed, since they may be erased right afterwards."""
        needed = [seq for role, seq in values_in(recalled) if role is Role.NEEDED]
        self._kept = {e.seq: e for e in self.core.journal.fetch(needed)} if needed else {}

    def messages(self, seqs: Sequence[int]) -> list[MessageEntry]:
        return self._fetch(seqs, MessageEntry)

    def _fetch(self, seqs: Sequence[int], kind: type[E]) -> list[E]:
        """In the order given. A merged file may hold them in another."""
        found = self._kept
        if not found.keys() >= set(seqs):
            found = {entry.seq: entry for entry in self.core.journal.fetch(seqs)}
        entries = [entry for seq in seqs if isinstance(entry := found.get(seq), kind)]
        if lost := next((entry for entry in entries if entry.body is None), None):
            raise RemovedError(lost.seq)
        for entry in entries:
            self.vault.add(entry.seals)
        return entries

    @property
    def earlier_readings(self) -> list[Reading]:
        """What earlier turns of the conversation have read, and this one was shown again."""
        steps = (step for work in self._earlier_work.values() for step in work)
        return [r for s in steps if isinstance(s, ToolEntry) for r in s.payload.output.readings]

    def transcript(
        self,
        text: str,
        purpose: Purpose = "answer",
        *,
        tools: Sequence[str] | None = None,
        system: str | None = None,
        subject: str | None = None,
        history: bool = True,
        is_answer: bool = False,
    ) -> Transcript:
        """A new conversation that opens with `text`. `tools=None` offers all of the run's."""
        subject = subject or self.start.task
        transcript = Transcript(
            self.setup,
            self.recalled,
            subject,
            purpose,
            tools=tools,
            system=system,
            is_answer=is_answer,
        )
        for entry in self.history if history else ():
            message = history_message(entry, self.setup.wording)
            if (message.text or message.attachments) and (
                transcript.messages or message.role == "user"
            ):
                transcript.add(message, Added(entry=entry.seq))
                # Vendors refuse calls in a request that has no tools.
                for step in self._earlier_work.get(entry.seq, ()) if transcript.tools else ():
                    transcript.add(history_message(step, self.setup.wording), Added(entry=step.seq))
        transcript.task_at = len(transcript.messages)
        transcript.say(text, self.start.attachments)
        return transcript

    def require_end_of_record(self, ending: Ending) -> None:
        """Code that ends before its record does is not the code that made the record."""
        if self.steps.halted:  # the handler has swallowed it
            raise self.steps.halted
        left = self.steps.record[self.steps.next :]
        # Calls of one reply may have run beside the one whose failure ends the run.
        if (
            ending.error
            and all(getattr(step.facts, "asked_by", None) for step in left[:1])
            and (isinstance(self.steps.record[self.steps.next - 1], FailureEntry))
        ):
            return
        if left:
            how = f"failed ({ending.error})" if ending.error else "ended"
            kind = left[0].kind
            raise Diverged(self.steps.next, f"the code {how} where the record has a {kind} step")
