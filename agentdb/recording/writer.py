"""Commit a program's model calls and tool calls as the steps of its run."""

import operator
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agentdb.base.attachments import blobs_of
from agentdb.base.records import Attached, Attempt, Json, Message, ToolCall, new_id
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import Intended, IntentEntry, IntentFacts
from agentdb.journal.kinds.steps import (
    Delivery,
    Exchange,
    ModelEntry,
    ModelFacts,
    ModelOutput,
    ModelStep,
    Part,
    ToolEntry,
    ToolFacts,
    ToolInput,
    ToolOutput,
    ToolStep,
)
from agentdb.recording.bodies import ProgramRequest, without_files
from agentdb.recording.lanes import Lanes
from agentdb.recording.playback import Playback
from agentdb.recording.repeats import is_call_of
from agentdb.redact import Vault
from agentdb.runs.exchanges import merged, text_of, with_marks
from agentdb.runs.record import RunRecord
from agentdb.wire.formats import CONVERSATIONS
from agentdb.wire.messages import messages_in
from agentdb.wire.replies import ParsedReply
from agentdb.wire.streams import decoded

_STAGE = "program"
_WORTH_A_MARK = 40  # characters
_RECENT_STEPS = 8


class Received(NamedTuple):
    """What came of passing a request on."""

    body: Json  # whole, even if it was streamed
    parsed: ParsedReply
    delivery: Delivery


class _Place(NamedTuple):
    step: int
    pieces: list[bytes]  # all of that step's
    start: int


class _Seen:
    """Where pieces of JSON were seen before, so that a step can refer to them there."""

    def __init__(self) -> None:
        self._last_seen: dict[bytes, _Place] = {}
        # Conversations that take turns may have pieces in common, so the last place can mislead.
        self._recent: deque[tuple[int, list[bytes]]] = deque(maxlen=_RECENT_STEPS)

    def parts(
        self, step: int, pieces: list[bytes], store: Callable[[bytes], Any]
    ) -> tuple[Part, ...]:
        parts: list[Part] = []
        at = 0
        while at < len(pieces):
            place, same = self._longest_run(pieces, at)
            if place and sum(map(len, same)) >= _WORTH_A_MARK:
                parts.append(Part(None, place.step, place.start, len(same)))
                pieces[at : at + len(same)] = same  # to keep one copy of them
                at += len(same)
                continue
            if not (parts and parts[-1].new):
                parts.append(Part([]))
            parts[-1].new.append(store(pieces[at]))
            at += 1
        self._recent.appendleft((step, pieces))
        for position in reversed(range(len(pieces))):
            self._last_seen[pieces[position]] = _Place(step, pieces, position)
        return tuple(parts)

    def _longest_run(self, pieces: list[bytes], at: int) -> tuple[_Place | None, list[bytes]]:
        if (last := self._last_seen.get(pieces[at])) is None:
            return None, []
        best, length = last, _common_length(pieces, at, last)
        for step, earlier in self._recent:
            if at + length < min(len(pieces), len(earlier)) and earlier is not last.pieces:
                place = _Place(step, earlier, at)
                if (common := _common_length(pieces, at, place)) > length:
                    best, length = place, common
        return best, best.pieces[best.start : best.start + length]


def _common_length(pieces: list[bytes], at: int, place: _Place) -> int:
    return sum(takewhile(bool, map(operator.eq, pieces[at:], place.pieces[place.start :])))


class Writer:
    """Calls end in any order, so a step gets its number when it is committed."""

    def __init__(
        self, journal: Journal, record: RunRecord, vault: Vault, playback: Playback
    ) -> None:
        self._vault = vault
        self._journal = journal
        self._run_id = record.id
        self._lock = threading.Lock()
        self._fields, self._messages, self._replies = _Seen(), _Seen(), _Seen()
        self._step_with: dict[str, int] = {}  # by its text
        self._unanswered: list[tuple[int, ToolCall]] = []  # each with the step that asked for it
        self._asked_with: dict[int, list[bytes]] = {}  # the messages of those steps
        self._lane_of: dict[int | None, int | None] = {}  # by step
        self._lanes = Lanes(lambda text: playback.translation.neutral(vault.text(text)))
        for rebuilt in playback.exchanges.values():
            if rebuilt.exchange.api in CONVERSATIONS:
                self._lanes.of(merged(rebuilt.fields), rebuilt.messages)
        self.next = 0
        for step in record.steps:
            self._note(step, text_of(step))

    def add_exchange(
        self,
        request: ProgramRequest,
        received: Received,
        output: ModelOutput,
        attempt: Attempt,
        duration_ms: int,
    ) -> None:
        files: dict[Attached, bytes] = {}
        said = output.reply.message.text if output.reply else ""

        def with_files_apart(piece: bytes) -> Any:
            return with_marks(without_files(piece, files), self._step_with.get)

        def whole(piece: bytes) -> Any:
            return with_marks(decoded(piece), self._step_with.get)

        with self._lock, self._journal.store.transaction():
            self._add_results_in(request)
            self._note_text(said, self.next)
            reply = [msgspec.json.encode({name: value}) for name, value in received.body.items()]
            exchange = Exchange(
                request.api,
                self._fields.parts(self.next, request.field_objects, with_files_apart),
                self._messages.parts(self.next, list(request.messages), with_files_apart),
                self._replies.parts(self.next, reply, whole),
                received.delivery,
                tuple(files),
                request.vendor,
                "" if request.line else request.path,
                request.line,
                request.betas,
            )
            lane = self._lanes.of_request(request) if request.api in CONVERSATIONS else None
            facts = replace(ModelFacts.from_attempts([attempt]), lane=lane)
            waiting = {step for step, _ in self._unanswered}
            self._asked_with = {n: said for n, said in self._asked_with.items() if n in waiting}
            self._asked_with[self.next] = request.messages
            self._journal.attachments.add(blobs_of(files.items()))
            self._append(
                ModelEntry(
                    status=attempt.status if attempt.status in ("ok", "interrupted") else "error",
                    name=attempt.model,
                    facts=replace(facts, stage=_STAGE, duration_ms=duration_ms),
                    body=ModelStep(output=output, exchange=exchange),
                )
            )

    def add_intent(self, name: str, arguments: Json) -> IntentEntry:
        facts, body = IntentFacts(self.next), Intended(arguments)
        intent = IntentEntry(id=new_id(), run_id=self._run_id, name=name, facts=facts, body=body)
        return self._journal.append(intent, self._vault)

    def add_call(self, call: ToolInput, output: ToolOutput, status: str, facts: ToolFacts) -> None:
        """Commit a recorded function's call. It answers the model's open call of that name."""
        with self._lock:
            named = [pair for pair in self._unanswered if is_call_of(pair[1].name, call.tool)]
            alike = [pair for pair in named if pair[1].arguments == call.arguments]
            named = alike or [p for p in named if p[1].name == call.tool] or named
            if named:
                asked_by, wanted = named[0]
                call, facts = replace(call, id=wanted.id), replace(facts, asked_by=asked_by)
            facts, body = replace(facts, stage=_STAGE), ToolStep(call, output)
            self._append(ToolEntry(name=call.tool, status=status, facts=facts, body=body))

    def _add_results_in(self, request: ProgramRequest) -> None:
        """Commit the results of the tools that the program ran itself, as its request shows."""
        for said, result in _latest_results(request.messages if self._unanswered else []):
            by_id = [p for p in reversed(self._unanswered) if p[1].id and p[1].id == result.call_id]
            # Some servers give calls no ids, and some clients drop or replace them.
            alike = [p for p in self._unanswered if said and replace(p[1], id=said.id) == said]
            if by_id or alike:
                asked_by, call = max(by_id or alike, key=partial(self._kinship, request, said))
                # The chain keeps a name for good, so it must be no word that the model made up.
                is_a_tool = msgspec.json.encode(call.name) in request.fields.get("tools", b"")
                given = ToolInput(call.name, call.arguments, call.id)
                self._append(
                    ToolEntry(
                        name=call.name if is_a_tool else None,
                        status="error" if result.is_error else "ok",
                        facts=ToolFacts(_STAGE, asked_by=asked_by),
                        body=ToolStep(given, ToolOutput(result.text)),
                    )
                )

    def _kinship(
        self, request: ProgramRequest, said: ToolCall | None, asked: tuple[int, ToolCall]
    ) -> tuple[bool, int, bool]:
        """Conversations that run side by side may give their calls the same ids."""
        step, call = asked
        is_alike = bool(said and (said.name, said.arguments) == (call.name, call.arguments))
        in_common = sum(map(operator.eq, self._asked_with.get(step, ()), request.messages))
        return is_alike, in_common, self._lane_of[step] == self._lanes.of_request(request)

    def _append(self, entry: ModelEntry | ToolEntry) -> None:
        if isinstance(entry, ToolEntry):
            lane = self._lane_of.get(entry.facts.asked_by)
            entry = replace(entry, facts=replace(entry.facts, lane=lane))
        self._journal.append(replace(entry, run_id=self._run_id, step=self.next), self._vault)
        self._note(entry, text_of(entry))

    def _note(self, step: Entry, text: str) -> None:
        self._note_text(text, self.next)
        if isinstance(step, ModelEntry) and step.status == "ok":
            self._lane_of[self.next] = step.facts.lane
            self._unanswered += [(self.next, call) for call in step.message.tool_calls]
        elif isinstance(step, ToolEntry):
            call = step.payload.input
            for pair in self._unanswered:
                is_its = (pair[0], pair[1].id) == (step.facts.asked_by, call.id)
                if is_its and is_call_of(pair[1].name, call.tool):
                    self._unanswered.remove(pair)
                    break
        self.next += 1

    def _note_text(self, text: str, step: int) -> None:
        if len(text) >= _WORTH_A_MARK:
            self._step_with[text] = step


def _latest_results(pieces: list[bytes]) -> list[tuple[ToolCall | None, Message]]:
    """The results after the model's last message, each with its call as the request has it."""
    latest: list[Message] = []
    for piece in reversed(pieces):
        latest[:0] = (messages := list(messages_in(decoded(piece))))
        if any(message.role == "assistant" for message in messages):
            break
    calls = [call for message in latest for call in message.tool_calls]
    by_id = {call.id: call for call in calls if call.id}
    results = [message for message in latest if message.role == "tool"]
    in_order = iter(calls)
    return [(by_id.get(r.call_id) if r.call_id else next(in_order, None), r) for r in results]
