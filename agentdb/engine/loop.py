"""The loop: ask, then act, until the model answers."""

import msgspec

from agentdb.base.records import Message, ToolCall
from agentdb.engine.run import Run
from agentdb.engine.transcript import Transcript
from agentdb.journal.kinds.steps import Added
from agentdb.runs.messages import result_message
from agentdb.runs.stops import RunFailed

_MOST_CUTS = 3  # replies in a row that the output cap cuts, before the run fails


def converse(run: Run, transcript: Transcript, *, stream: bool = False) -> str:
    repeats, cuts = _Repeats(), 0
    while True:
        asked_by, completion = run.steps.next, run.ask(transcript, stream=stream)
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
        steps = run.use_tools(reply.tool_calls, transcript.offered, asked_by)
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
    while transcript.output and (fault := run.fault_in(text, streamed=stream)):
        if tries > transcript.output.retries and not run.was_resumed_here:
            raise RunFailed(
                f"After {tries} tries (limits.outputRetries), the answer does not have the output "
                f"type: {fault}"
            )
        transcript.close_tools()
        transcript.say(run.words("invalid", error=fault))
        text, tries = converse(run, transcript, stream=stream), tries + 1
    return text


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
