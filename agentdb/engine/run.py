"""One execution of a run. Live or replayed, it takes the same steps in the same order."""

import hashlib
from collections.abc import Callable, Sequence
from string import Template
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from agentdb.base.passages import parse_memories
from agentdb.base.records import Attached, Message
from agentdb.base.roles import Role, values_in
from agentdb.core import Core
from agentdb.engine.events import Events
from agentdb.engine.steps import Steps
from agentdb.journal import Entry
from agentdb.journal.kinds.entry import RemovedError
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.runs import Ending
from agentdb.journal.kinds.steps import (
    Added,
    ChildOutput,
    Compaction,
    FailureEntry,
    Prompt,
    Reading,
    Recalled,
    Setup,
    ToolEntry,
)
from agentdb.runs.messages import history_message, system_prompt, with_attachments
from agentdb.runs.record import RunRecord, add_seals, setup_at
from agentdb.runs.stops import Diverged
from agentdb.wire.requests import Purpose

if TYPE_CHECKING:
    from agentdb.agents.setup import LoadedAgent
    from agentdb.engine.session import Session
E = TypeVar("E", bound=Entry)
# Runs a child to its end, given its parent, its number within the step, its agent, its task and
# its attachments.
StartChild = Callable[["Run", int, str, str, tuple[Attached, ...]], ChildOutput]


class Transcript:
    """A model step stores only what was added. Text that an entry already holds is referred to."""

    def __init__(
        self,
        setup: Setup,
        recalled: Recalled,
        subject: str,
        purpose: Purpose,
        *,
        tools: Sequence[str] | None,
        system: str | None,
        is_answer: bool,
    ) -> None:
        """`tools=None` offers all of the set-up's. `system` replaces its prompt.

        is_answer: it ends with the run's answer, which must have the run's output type.
        """
        self.may_call_tools = True
        self._is_answer = is_answer
        self.subject = subject
        self.purpose: Purpose = purpose
        self.messages: list[Message] = []
        self.task_at = 0  # messages before this are an earlier conversation
        self.compaction: Compaction | None = None
        self._recalled = recalled
        self._wanted_tools = tools
        self._own_system = system
        self._continues: int | None = None
        self._added: list[Added] = []
        self._digest = hashlib.sha256()
        self.use(setup)

    def use(self, setup: Setup) -> None:
        """Take the system prompt and the tools from this set-up, from the next call on."""
        wanted = self._wanted_tools
        self.setup = setup
        self.system = self._own_system or system_prompt(
            setup, self._recalled, typed=self._is_answer
        )
        self.output = setup.output if self._is_answer else None
        self.tools = tuple(tool for tool in setup.tools if wanted is None or tool.name in wanted)
        self._tools_are_new = True
        # A handler's own prompt is stored in the step, and compared there.
        hashed = "" if self._own_system else self.system
        self._digest.update(msgspec.json.encode((hashed, self.tools)))
        if setup.settings or setup.provider_settings:
            settings = (setup.settings, setup.provider_settings)
            self._digest.update(msgspec.json.encode(settings, order="sorted"))

    @property
    def offered(self) -> tuple[str, ...]:
        return tuple(tool.name for tool in self.tools) if self.may_call_tools else ()

    def close_tools(self) -> None:
        self.may_call_tools, self._tools_are_new = False, True

    def say(self, text: str, attachments: tuple[Attached, ...] = ()) -> None:
        """The step holds these words itself, so they are compared as text, not by the digest."""
        self.messages.append(with_attachments(Message("user", text), attachments))
        self._added.append(Added(text, attachments=attachments))

    def add(self, message: Message, holder: Added) -> None:
        """Add a message that another step or entry holds."""
        self.messages.append(message)
        self._added.append(holder)
        neutral = (
            message.role,
            message.text,
            message.tool_calls,
            message.call_id,
            message.is_error,
        )
        self._digest.update(msgspec.json.encode(neutral))
        if message.attachments:
            self._digest.update(msgspec.json.encode(message.attachments))

    def prompt(self, salt: bytes) -> Prompt:
        """What the next model step stores. Formats 1 and 2 had no `salt`."""
        digest = self._digest.copy()
        digest.update(salt)
        return Prompt(
            continues=self._continues,
            tools=self.offered if self._tools_are_new else None,
            typed=self._tools_are_new and self.output is not None,
            system=(self._own_system or None) if self._continues is None else None,
            adds=tuple(self._added),
            digest=digest.hexdigest()[:32],
            salted=bool(salt),
        )

    def sent(self, step: int, compaction: Compaction | None) -> None:
        self._continues, self._added, self._tools_are_new = step, [], False
        self.compaction = compaction


class Live(NamedTuple):
    """What a run needs in order to take new steps. A replay has none of it."""

    session: "Session"
    agent: "LoadedAgent"
    start_child: StartChild
    events: Events | None  # its stream, if it has a reader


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
        check = live.session.cancel.check if live else None
        self.steps = Steps(core.journal, record, check, self.vault)
        self.exactly = self.steps.exactly
        self.deps = deps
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
        """What it recalled of earlier runs, and what earlier turns read and it was shown again."""
        steps = (step for work in self._earlier_work.values() for step in work)
        return [
            *(Reading(memory.span) for memory in parse_memories(self.recalled.prompt)),
            *(r for s in steps if isinstance(s, ToolEntry) for r in s.payload.output.readings),
        ]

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
