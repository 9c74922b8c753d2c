"""One execution of a run. Live or replayed, it takes the same steps in the same order."""

from collections.abc import Iterator, Sequence
from string import Template
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from agentdb.base.records import Completion, Record, ToolCall
from agentdb.base.roles import Role, values_in
from agentdb.core import Core
from agentdb.engine.steps import Done, Steps
from agentdb.engine.transcript import Transcript
from agentdb.journal import Entry
from agentdb.journal.kinds.entry import DamagedEntryError, RemovedError
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.runs import Ending
from agentdb.journal.kinds.steps import (
    Added,
    ChildOutput,
    ChildrenEntry,
    ChildTasks,
    FailureEntry,
    MemoryRequest,
    ModelEntry,
    Reading,
    Recalled,
    RecallEntry,
    Setup,
    ToolEntry,
    ToolInput,
    ValidationEntry,
)
from agentdb.providers.exchange import Purpose
from agentdb.redact import Audience
from agentdb.runs.messages import history_message
from agentdb.runs.record import RunRecord, add_seals, setup_at
from agentdb.runs.stops import Diverged, RunFailed

if TYPE_CHECKING:
    from agentdb.engine.session import Session

E = TypeVar("E", bound=Entry)
T = TypeVar("T")


class ToolRequest(NamedTuple):
    step: int
    call: ToolCall
    offered: Sequence[str]
    asked_by: int | None = None  # the model step

    @property
    def input(self) -> ToolInput:
        return ToolInput(self.call.name, self.call.arguments, self.call.id)


class Executor(Protocol):
    """Takes the steps that have no record yet. A replay has none."""

    session: "Session"

    def recall(self, run: "Run") -> Done: ...
    def ask(self, run: "Run", transcript: Transcript, stream: bool) -> Done: ...
    def validate(self, run: "Run", answer: str, *, streamed: bool) -> Done: ...
    def use_tool(self, run: "Run", requests: Sequence[ToolRequest]) -> ToolEntry: ...
    def children(self, run: "Run", tasks: Sequence[str]) -> Done: ...


class Run:
    def __init__(
        self, core: Core, record: RunRecord, executor: Executor | None, deps: Any = None
    ) -> None:
        if removed := record.first_removed():
            raise RemovedError(removed.seq)
        self.core = core
        self.record = record
        self.start = record.start
        self.setups = record.setups
        self.vault = executor.session.vault if executor else core.journal.vaults.new()
        add_seals(self.vault, core.journal, record)
        cancel = executor.session.cancel if executor else None
        self.steps = Steps(core.journal, record, cancel, self.vault)
        self.deps = deps
        self.open_intents = record.open_intents()
        self.recalled = Recalled()
        self.history: list[MessageEntry] = []
        self.readings: list[Reading] = []
        self.output: list[Any] = []  # the answer in the output type, once this process has made it
        self._earlier_work: dict[int, list[Entry]] = {}  # by the message that it follows
        self._recalled: dict[int, Entry] = {}
        self.abstained = False
        self._executor = executor
        self._instructions = list(self.start.instructions)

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
    def _live(self) -> Executor:
        """For a step's function, which is never called in a replay."""
        assert self._executor is not None
        return self._executor

    def words(self, name: str, **values: Any) -> str:
        return Template(self.setup.wording[name]).safe_substitute(values)

    def clean(self, text: str) -> str:
        """Text from an agent's code, as the file may hold it. A replay stores nothing."""
        return self.vault.text(text) if self._executor else text

    def exactly(self, value: T, audience: Audience = Audience.CALLER) -> T:
        return self.steps.exactly(value, audience)

    def recall(self) -> None:
        if not (self.setup.memory or self.start.conversation):
            return
        self.steps.stage = "recall"
        entry = self.steps.step(RecallEntry, MemoryRequest(), self._recall_now, repeatable=True)
        if not isinstance(recalled := entry.payload.output, Recalled):
            raise DamagedEntryError(entry.seq)
        self.recalled = recalled
        self.readings += [Reading(memory.span) for memory in recalled.memories]
        self.history = self.messages(recalled.history)
        for work in recalled.work:
            self._earlier_work[work.after] = self._fetch(work.steps, Entry)

    def _recall_now(self) -> Done:
        """It keeps what the step names, which may be erased as soon as that is committed."""
        done = self._live.recall(self)
        needed = [seq for role, seq in values_in(done.output) if role is Role.NEEDED]
        self._recalled = {e.seq: e for e in self.core.journal.fetch(needed)} if needed else {}
        return done

    def messages(self, seqs: Sequence[int]) -> list[MessageEntry]:
        return self._fetch(seqs, MessageEntry)

    def _fetch(self, seqs: Sequence[int], kind: type[E]) -> list[E]:
        """In the order given. A merged file may hold them in another."""
        found = self._recalled
        if not found.keys() >= set(seqs):
            found = {entry.seq: entry for entry in self.core.journal.fetch(seqs)}
        entries = [entry for seq in seqs if isinstance(entry := found.get(seq), kind)]
        if lost := next((entry for entry in entries if entry.body is None), None):
            raise RemovedError(lost.seq)
        for entry in entries:
            self.vault.add(entry.seals)
        return entries

    def resolve(self, value: Any) -> Any:
        """For a step's function, which may be async."""
        return self._live.session.awaiter.resolve(value)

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

    def ask(self, transcript: Transcript, *, stream: bool = False) -> Completion:
        if transcript.setup is not self.setup:
            transcript.use(self.setup)
        number = self.steps.next
        while self._instructions and self._instructions[0].at <= number:
            transcript.say(self._instructions.pop(0).text)
        prompt = transcript.prompt(self.steps.salt())
        output = self.steps.step(
            ModelEntry, prompt, lambda: self._live.ask(self, transcript, stream)
        ).payload.output
        transcript.sent(number, output.compaction)
        if (reply := output.reply) is None:
            raise self.steps.blame_last(RunFailed(output.failure))
        if reply.message.text.strip() or reply.message.tool_calls:  # vendors refuse an empty one
            transcript.add(reply.message, Added(step=number))
        self.abstained = reply.stop == "abstained"
        return reply

    def use_tools(
        self, calls: Sequence[ToolCall], offered: Sequence[str], asked_by: int | None = None
    ) -> Iterator[ToolEntry]:
        """The steps of one reply's calls, in the order of the calls, whenever each has ended."""
        first = self.steps.next
        requests = [ToolRequest(first + n, call, offered, asked_by) for n, call in enumerate(calls)]
        for position, request in enumerate(requests):
            if self._executor and self.steps.is_past_record:
                entry = self._executor.use_tool(self, requests[position:])
            else:
                entry = self.steps.recorded(ToolEntry, request.input)
            self.readings += entry.payload.output.readings
            yield entry

    def fault_in(self, answer: str, *, streamed: bool = False) -> str | None:
        """Why the answer does not have the output type. It is a step, since that type is code."""
        return self.steps.step(
            ValidationEntry, Record(), lambda: self._live.validate(self, answer, streamed=streamed)
        ).payload.output

    def children(self, tasks: Sequence[str]) -> list[ChildOutput]:
        """Run the tasks in parallel, with this run's agent. Results come in the order given."""
        outputs = self.steps.step(
            ChildrenEntry, ChildTasks(tuple(tasks)), lambda: self._live.children(self, tasks)
        ).payload.output
        self.readings += [reading for child in outputs for reading in child.readings]
        return outputs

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
