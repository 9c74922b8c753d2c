"""The loop: ask, then act, until the model answers."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from agentdb.base.portable import Codec, UnportableError
from agentdb.base.records import Message, Record, ToolCall
from agentdb.base.shapes import Mismatch, shape_of
from agentdb.engine.model_call import ask
from agentdb.engine.recall import recall
from agentdb.engine.run import Run, Transcript
from agentdb.engine.steps import Done
from agentdb.engine.tool_call import use_tools
from agentdb.errors import AgentDBError, StoreError
from agentdb.journal.kinds.entry import DamagedEntryError, RemovedError
from agentdb.journal.kinds.runs import Ending
from agentdb.journal.kinds.steps import Added, StepFacts, ValidationEntry
from agentdb.runs.messages import result_message
from agentdb.runs.result import read_output
from agentdb.runs.stops import RunFailed

_MOST_CUTS = 3  # replies in a row that the output cap cuts, before the run fails


def perform(run: Run, program: Callable[[Run], str]) -> tuple[Ending, int | None]:
    """How the run ends and, if that is because one of its steps failed, which."""
    try:
        recall(run)
        run.steps.stage = "research"
        ending, failed_step = Ending(answer=run.clean(program(run))), None
    except (StoreError, DamagedEntryError, RemovedError):
        raise  # the fault is the file's, so the run stays resumable
    except Exception as error:
        ending = Ending(error=run.clean(_describe_failure(error)))
        failed_step = run.steps.to_blame_for(error)
    run.require_end_of_record(ending)
    return ending, failed_step


def _describe_failure(error: Exception) -> str:
    if isinstance(error, RunFailed | AgentDBError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).name == "agent.py"]
    where = "".join(f" (agent.py, line {frame.lineno})" for frame in own[-1:])
    return f"{type(error).__name__}: {error}{where}"


def standard(run: Run) -> str:
    return answer(run, run.transcript(run.start.task, is_answer=True), stream=True)


def converse(run: Run, transcript: Transcript, *, stream: bool = False) -> str:
    repeats, cuts = _Repeats(), 0
    while True:
        asked_by, completion = run.steps.next, ask(run, transcript, stream=stream)
        reply = completion.message
        is_cut = completion.stop == "length" and transcript.setup.version >= 2
        cuts = cuts + 1 if is_cut else 0
        if cuts >= _MOST_CUTS and not run.was_resumed_here:
            raise RunFailed(
                f"The model's reply was cut at its output cap {cuts} times in a row, so there is "
                "no whole answer. Raise maxOutputTokens, and resume the run."
            )
        if completion.stop == "end" and not (reply.tool_calls or reply.text.strip()):
            transcript.say(run.words("go_on"))  # a second empty reply is a provider's fault
            continue
        if not (reply.tool_calls or is_cut):
            if not reply.text.strip():
                raise RunFailed(
                    "The model ran out of output before it said anything. Raise maxOutputTokens."
                )
            return reply.text
        steps = use_tools(run, reply.tool_calls, transcript.offered, asked_by)
        for call, step in zip(reply.tool_calls, steps, strict=True):
            result = result_message(step, run.setup.wording)
            transcript.add(result, Added(step=run.steps.next - 1))
            repeats.note(call, result)
        if is_cut:
            transcript.say(run.words("cut_off"))
        if reply.tool_calls and (tool := repeats.end_turn(forgive=run.was_resumed_here)):
            transcript.say(run.words("repeated", tool=tool))


def answer(run: Run, transcript: Transcript, *, stream: bool = False) -> str:
    """`converse`, until the answer has the run's output type. Correcting it runs no tool."""
    text, tries = converse(run, transcript, stream=stream), 1
    while transcript.output and (fault := fault_in(run, text)):
        if tries > transcript.output.retries and not run.was_resumed_here:
            raise RunFailed(
                f"After {tries} tries (limits.outputRetries), the answer does not have the output "
                f"type: {fault}"
            )
        transcript.close_tools()
        transcript.say(run.words("invalid", error=fault))
        text, tries = converse(run, transcript, stream=stream), tries + 1
    return text


def fault_in(run: Run, answer: str) -> str | None:
    """Why the answer does not have the output type. It is a step, since that type is code."""

    def validate() -> Done:
        session, output = run.live.session, run.setup.output
        assert output is not None
        shape = session.output or (None if output.given else run.live.agent.definition.output)
        try:
            run.output = [
                read_output(run.exactly(answer, fit=True), shape or shape_of(output.schema))
            ]
        except Mismatch as mismatch:
            return Done(str(mismatch), StepFacts(), "error")
        with suppress(UnportableError, Mismatch):
            if shape and run.output != [read_output(answer, None)]:
                return Done(None, StepFacts(), more={"accepted": Codec().encode(run.output)})
        return Done(None, StepFacts())

    entry = run.steps.step(ValidationEntry, Record(), validate)
    if run.steps.is_live and run.live.events:
        run.live.events.catch_up()
    return entry.payload.output


class _Repeats:
    """A call that brings nothing new earns one warning. Anything new in between forgives it."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._warned: set[int] = set()
        self._this_turn: dict[int, str] = {}

    def note(self, call: ToolCall, result: Message) -> None:
        key = hash(msgspec.json.encode((call.name, call.arguments, result.text), order="sorted"))
        self._this_turn[key] = call.name

    def end_turn(self, *, forgive: bool) -> str | None:
        """The tool to warn about, if any."""
        turn, self._this_turn = self._this_turn, {}
        if not self._seen.issuperset(turn):
            self._seen.update(turn)
            self._warned.clear()
            return None
        tool = next(iter(turn.values()))
        if self._warned.issuperset(turn) and not forgive:
            raise RunFailed(f"The model kept repeating one {tool} call, even after a warning.")
        self._warned.update(turn)
        return tool
