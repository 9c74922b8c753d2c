"""The loop: ask, then act, until the model answers."""

import msgspec

from agentdb.records import Message, ToolCall
from agentdb.runtime.run import Run
from agentdb.runtime.stops import RunFailed
from agentdb.runtime.transcript import Transcript


def converse(run: Run, transcript: Transcript, *, stream: bool = False) -> str:
    offered = [tool.name for tool in transcript.tools]
    repeats = _Repeats()
    while True:
        asked = run.ask(transcript, stream=stream)
        reply = asked.output.message
        if not reply.tool_calls:
            if not reply.text.strip():
                raise RunFailed(
                    "The model ran out of output before it said anything. Raise maxOutputTokens."
                )
            return reply.text
        for call in reply.tool_calls:
            used = run.use_tool(call, offered, asked.ordinal)
            result = run.result_message(used)
            transcript.add(result, step=used.ordinal)
            repeats.note(call, result)
        if tool := repeats.end_turn():
            transcript.say(run.words("repeated", tool=tool))


class _Repeats:
    """A call that brings nothing new earns one warning. Anything new in between forgives it."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._warned: set[int] = set()
        self._this_turn: dict[int, str] = {}

    def note(self, call: ToolCall, result: Message) -> None:
        key = hash(msgspec.json.encode((call.name, call.arguments, result.text), order="sorted"))
        self._this_turn[key] = call.name

    def end_turn(self) -> str | None:
        """The tool to warn about, if any."""
        turn, self._this_turn = self._this_turn, {}
        if not self._seen.issuperset(turn):
            self._seen.update(turn)
            self._warned.clear()
            return None
        tool = next(iter(turn.values()))
        if self._warned.issuperset(turn):
            raise RunFailed(f"The model kept repeating one {tool} call, even after a warning.")
        self._warned.update(turn)
        return tool
