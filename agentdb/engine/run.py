"""One execution of a run. Live or replayed, it takes the same steps in the same order."""

from collections.abc import Sequence
from string import Template
from typing import Any, Protocol

from msgspec.structs import replace

from agentdb.base.records import Completion, Message, ToolCall
from agentdb.core import Core
from agentdb.engine.steps import Done, Steps
from agentdb.engine.transcript import Transcript
from agentdb.journal.kinds.entry import DamagedEntryError, RemovedError
from agentdb.journal.kinds.knowledge import MessageEntry
from agentdb.journal.kinds.runs import Ending
from agentdb.journal.kinds.steps import (
    Added,
    ChildOutput,
    ChildrenEntry,
    ChildTasks,
    MemoryRequest,
    ModelEntry,
    Reading,
    Recalled,
    RecallEntry,
    Setup,
    ToolEntry,
    ToolInput,
)
from agentdb.providers.exchange import Purpose
from agentdb.runs.messages import history_message, result_message
from agentdb.runs.record import RunRecord, setup_at
from agentdb.runs.stops import Diverged, RunFailed
from agentdb.tools.definition import Tool


class Executor(Protocol):
    """Takes the steps that have no record yet. A replay has none."""

    def recall(self, run: "Run") -> Done: ...
    def ask(self, run: "Run", transcript: Transcript, stream: bool) -> Done: ...
    def tool(self, name: str) -> Tool | None: ...
    def use_tool(self, run: "Run", call: ToolCall, offered: Sequence[str]) -> Done: ...
    def children(self, run: "Run", tasks: Sequence[str]) -> Done: ...


class Run:
    def __init__(self, core: Core, record: RunRecord, executor: Executor | None) -> None:
        if removed := record.first_removed():
            raise RemovedError(removed.seq)
        self.core = core
        self.record = record
        self.start = record.start
        self.setups = record.setups
        self.steps = Steps(core.journal, record.id, record.steps, live=executor is not None)
        self.recalled = Recalled()
        self.history: list[MessageEntry] = []
        self.readings: list[Reading] = []
        self.abstained = False
        self._executor = executor
        self._instructions = list(self.start.instructions)

    @property
    def setup(self) -> Setup:
        return setup_at(self.setups, self.steps.next)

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
        """Text from an agent's code, as a model may see it. A replay shows it to nobody."""
        return self.core.host.redactor.text(text) if self._executor else text

    def recall(self) -> None:
        if not (self.setup.memory or self.start.conversation):
            return
        self.steps.stage = "recall"
        entry = self.steps.step(
            RecallEntry, MemoryRequest(), lambda: self._live.recall(self), repeatable=True
        )
        if not isinstance(recalled := entry.payload.output, Recalled):
            raise DamagedEntryError(entry.seq)
        self.recalled = recalled
        self.readings += [Reading(memory.span) for memory in recalled.memories]
        self.history = self.messages(recalled.history)

    def messages(self, seqs: Sequence[int]) -> list[MessageEntry]:
        entries = self.core.journal.fetch(seqs, MessageEntry) if seqs else []
        if lost := next((entry for entry in entries if entry.body is None), None):
            raise RemovedError(lost.seq)
        return sorted(entries, key=lambda entry: entry.position)

    def transcript(
        self,
        text: str,
        purpose: Purpose = "answer",
        *,
        tools: Sequence[str] | None = None,
        system: str | None = None,
        subject: str | None = None,
        history: bool = True,
    ) -> Transcript:
        """A new conversation that opens with `text`. `tools=None` offers all of the run's."""
        subject = subject or self.start.task
        transcript = Transcript(
            self.setup, self.recalled, subject, purpose, tools=tools, system=system
        )
        for entry in self.history if history else ():
            message = history_message(entry)
            if message.text and (transcript.messages or message.role == "user"):
                transcript.add(message, Added(entry=entry.seq))
        transcript.task_at = len(transcript.messages)
        transcript.say(text)
        return transcript

    def ask(self, transcript: Transcript, *, stream: bool = False) -> Completion:
        if transcript.setup is not self.setup:
            transcript.use(self.setup)
        number = self.steps.next
        while self._instructions and self._instructions[0].at <= number:
            transcript.say(self._instructions.pop(0).text)
        output = self.steps.step(
            ModelEntry, transcript.prompt(), lambda: self._live.ask(self, transcript, stream)
        ).payload.output
        transcript.sent(number, output.compaction)
        if (reply := output.reply) is None:
            raise self.steps.blame_last(RunFailed(output.failure))
        if reply.message.text.strip() or reply.message.tool_calls:  # vendors refuse an empty one
            transcript.add(reply.message, Added(step=number))
        self.abstained = reply.stop == "abstained"
        return reply

    def use_tool(
        self, call: ToolCall, offered: Sequence[str], asked_by: int | None = None
    ) -> Message:
        """The result, as the model sees it."""

        def take() -> Done:
            done = self._live.use_tool(self, call, offered)
            return done._replace(facts=replace(done.facts, asked_by=asked_by))

        tool = self._executor.tool(call.name) if self._executor else None
        entry = self.steps.step(
            ToolEntry,
            ToolInput(call.name, call.arguments, call.id),
            take,
            atomic=bool(tool and tool.atomic),
            repeatable=bool(tool and tool.is_safe_to_repeat),
        )
        self.readings += entry.payload.output.readings
        return result_message(entry, self.setup.wording)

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
        if not self.steps.is_past_record:
            how = f"failed ({ending.error})" if ending.error else "ended"
            kind = self.steps.record[self.steps.next].kind
            raise Diverged(self.steps.next, f"the code {how} where the record has a {kind} step")
