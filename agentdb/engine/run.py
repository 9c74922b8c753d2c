"""One execution of a run. Live or replayed, it takes the same steps in the same order."""

from collections.abc import Callable, Sequence
from string import Template
from typing import TYPE_CHECKING, Any, TypeVar

from agentdb.base.records import Json, Message, ToolCall
from agentdb.engine.transcript import Transcript
from agentdb.journal import Entry, Journal
from agentdb.journal.steps import Diverged, Outcome, Step, Steps
from agentdb.memory.versions import position_of
from agentdb.providers.exchange import Purpose, Reply
from agentdb.runs.compaction import cut_text
from agentdb.runs.payloads import (
    ChildOutput,
    Ending,
    ModelOutput,
    Reading,
    Recalled,
    Setup,
    ToolOutput,
)
from agentdb.runs.record import RunRecord, setup_at
from agentdb.runs.stops import RunFailed, Unavailable

if TYPE_CHECKING:
    from agentdb.engine.live import Live

T = TypeVar("T")


class Run:
    """`live` does what has no record yet. Without it, the run can only be replayed."""

    def __init__(self, journal: Journal, record: RunRecord, live: "Live | None") -> None:
        record.require_payloads()
        self.journal = journal
        self.record = record
        self.start = record.start
        self.setups = list(record.setups)
        self.steps = Steps(journal, record.id, record.steps, live is not None)
        self.steps.next = 1  # the set-up was committed with the run's opening
        self.recalled = Recalled()
        self.history: list[Entry] = []
        self.readings: list[Reading] = []
        self.abstained = False
        self._live = live
        self._instructions = list(self.start.instructions)

    @property
    def live(self) -> "Live":
        """For a step's function, which is never called in a replay."""
        assert self._live is not None
        return self._live

    @property
    def setup(self) -> Setup:
        return setup_at(self.setups, self.steps.next)

    @property
    def was_resumed_here(self) -> bool:
        """Whether someone has chosen to go on from here, though the run failed at this point."""
        return self.steps.next in self.start.resumed_at

    def words(self, name: str, **values: Any) -> str:
        return Template(self.setup.wording[name]).safe_substitute(values)

    def clean(self, text: str) -> str:
        """Text from an agent's code, as a model may see it. A replay shows it to nobody."""
        return self._live.session.host.redactor.text(text) if self._live else text

    def recall(self) -> None:
        if not (self.setup.memory or self.start.conversation):
            return
        self.steps.stage = "recall"
        step = self.steps.step("recall", {}, Recalled, lambda: self.live.recall(self))
        self.recalled = step.output
        self.readings += [Reading(fact.span) for fact in step.output.facts]
        self.history = self.messages(step.output.history)

    def messages(self, seqs: Sequence[int]) -> list[Entry]:
        entries = self.journal.fetch(seqs)
        if lost := next((entry for entry in entries if entry.body is None), None):
            raise Unavailable(lost.seq)
        return sorted(entries, key=position_of)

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
        transcript = Transcript(
            self.setup,
            self.recalled,
            subject or self.start.task,
            purpose,
            tools=tools,
            system=system,
        )
        for entry in self.history if history else ():
            message = history_message(entry)
            if message.text and (transcript.messages or message.role == "user"):
                transcript.add(message, entry=entry.seq)
        transcript.task_at = len(transcript.messages)
        transcript.say(text)
        return transcript

    def ask(self, transcript: Transcript, *, stream: bool = False) -> Step[Reply]:
        if transcript.setup is not self.setup:
            transcript.use(self.setup)
        while self._instructions and self._instructions[0].at <= self.steps.next:
            transcript.say(self._instructions.pop(0).text)
        step = self.steps.step(
            "model",
            transcript.step_input(),
            ModelOutput,
            lambda: self.live.ask(self, transcript, stream),
        )
        transcript.sent(step.ordinal)
        transcript.compaction = step.output.compaction
        if (reply := step.output.reply) is None:
            raise RunFailed(step.output.failure)
        if reply.message.text.strip() or reply.message.tool_calls:  # vendors refuse an empty one
            transcript.add(reply.message, step=step.ordinal)
        self.abstained = reply.stop == "abstained"
        return Step(step.ordinal, step.entry, reply)

    def use_tool(
        self, call: ToolCall, offered: Sequence[str], asked_by: int | None = None
    ) -> Step[ToolOutput]:
        step = self.steps.step(
            "tool",
            {"tool": call.name, "arguments": call.arguments, "id": call.id},
            ToolOutput,
            lambda: self.live.use_tool(self, call, offered, asked_by),
            atomic=self._live is not None and self._live.is_atomic(call.name),
        )
        self.readings += step.output.readings
        return step

    def children(self, tasks: Sequence[str]) -> list[ChildOutput]:
        """Run the tasks in parallel, with this run's agent. Results come in the order given."""
        step = self.steps.step(
            "children", {"tasks": tasks}, list[ChildOutput], lambda: self.live.children(self, tasks)
        )
        self.readings += [reading for child in step.output for reading in child.readings]
        return step.output

    def value(
        self,
        kind: str,
        input: Json,
        type: type[T],
        compute: Callable[[], T],
        *,
        atomic: bool = False,
    ) -> T:
        """Anything else that could come out differently a second time."""
        return self.steps.step(kind, input, type, lambda: Outcome(compute()), atomic=atomic).output

    def require_end_of_record(self, ending: Ending) -> None:
        """Code that ends before its record does is not the code that made the record."""
        if (at := self.steps.next) < len(self.steps.record):
            how = f"failed ({ending.error})" if ending.error else "ended"
            kind = self.steps.record[at].kind
            raise Diverged(at, f"the code {how} where the record has a {kind} step")

    def result_message(self, step: Step[ToolOutput]) -> Message:
        return result_message(step.entry, step.output, self.setup.wording)


def result_message(entry: Entry, output: ToolOutput, wording: dict[str, str]) -> Message:
    text, call = output.text, entry.body["input"]
    if output.shown is not None:
        text = cut_text(text, output.shown, output.total or len(text), wording)
    failed = entry.status not in ("ok", "replaced")
    return Message("tool", text, call_id=call["id"], tool=call["tool"], is_error=failed)


def history_message(entry: Entry) -> Message:
    """A stored message as a model sees it. An imported system message has no authority here."""
    role, speaker, text = entry.body["role"], entry.body["speaker"], entry.body["content"]
    if role == "assistant":
        return Message("assistant", text)
    label = speaker or (None if role == "user" else role)
    return Message("user", f"{label}: {text}" if label and text else text)
