"""Decide how each call of a program is answered: from the record, live, or not at all."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Literal, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from agentdb.base.records import Json, ToolCall
from agentdb.base.text import brief
from agentdb.core import Core
from agentdb.engine.model_call import pause_for
from agentdb.errors import AgentDBError, MismatchError, UsageError
from agentdb.journal.kinds.runs import IntentEntry, PendingCall, Rewrite
from agentdb.journal.kinds.steps import (
    Delivery,
    ModelEntry,
    ToolEntry,
    ToolFacts,
    ToolInput,
    ToolOutput,
)
from agentdb.providers.budget import BudgetExhausted
from agentdb.recording.accounts import Accounts, NoPriceError
from agentdb.recording.bodies import ProgramRequest, only_reads
from agentdb.recording.comparing import ReducedCall
from agentdb.recording.decorator import NEVER_ENDED, Begin
from agentdb.recording.playback import Playback
from agentdb.recording.repeats import is_call_of
from agentdb.recording.rewriting import body_of, forms_of
from agentdb.recording.upstreams import Upstream
from agentdb.recording.writer import Received, Writer
from agentdb.redact import Audience, LacksValueError, Vault
from agentdb.runs.exchanges import merged
from agentdb.runs.record import RunRecord
from agentdb.runs.stops import Paused
from agentdb.tools.gate import Gate, NotRun
from agentdb.wire.replies import ParsedReply
from agentdb.wire.streams import decoded

T = TypeVar("T")
Mode = Literal["record", "replay", "resume", "fork"]

_ADVICE = "To go on anyway, use --ignore or --match order"


class Refused(UsageError):
    """The program gets this in place of an answer."""


class Live(NamedTuple):
    """What a run needs in order to take new steps. A replay has none of it."""

    writer: Writer
    accounts: Accounts
    gate: Gate


class ToolUse(NamedTuple):
    """A call that a model asked for, or that the program made of a recorded function."""

    tool: str
    arguments: Any
    is_the_models: bool = True


class _Running(NamedTuple):
    call: ToolInput
    facts: ToolFacts
    since: float


class Program:
    """The run of one program. Once it has stopped, every call is refused, so it can resume."""

    def __init__(
        self,
        core: Core,
        record: RunRecord,
        mode: Mode,
        playback: Playback,
        vault: Vault,
        live: Live | None,
        *,
        in_order: bool,
        rewrites: Sequence[Rewrite],
    ) -> None:
        self.host = core.host
        self._journal = core.journal
        self.playback = playback
        self.vault = vault
        self.live = live
        self.stopped: Paused | AgentDBError | None = None
        self.calls = 0
        self.differences = 0  # calls that were answered in order, though they differ
        self._numbers = count(1)
        self._run_id = record.id
        self._has_ended = record.has_ended
        self._mode = mode
        self._in_order = in_order
        self._lock = threading.Lock()
        self._unknown = record.open_intents()
        self._running: dict[str, _Running] = {}
        self.earlier: Program | None = None  # a replay that answers, up to the first changed call
        self.tool_calls: list[ToolUse] = []
        self._rewrites = vault.restored(rewrites)
        replaced = [n for n, step in record.steps_of(ToolEntry) if step.status == "replaced"]
        latest = {r.at: r for r in self._rewrites if r.function}.values()
        self._results = [r for r in latest if max(replaced, default=0) < r.at]

    def stop(self, why: Paused | AgentDBError) -> Refused:
        self.stopped = self.stopped or why
        return _refusal_for(why)

    def recorded_reply(self, request: ProgramRequest) -> tuple[Json, Delivery] | None:
        """None if the call is to go to the upstream."""
        name = self._next_call(request.line or request.model)
        if taken_over := self._take_over_reply(request):
            return taken_over
        if self._mode == "record" or (self.live and self.playback.is_used_up):
            return None
        forms = list(map(self.playback.reducer.of_request, forms_of(request, self._rewrites)))
        if (step := self._step_for(forms, name)) is None:
            if self._may_be_missing(request):
                self._pass_over(request)
            else:
                self._require_new(forms[-1 if self._mode == "replay" else 0], name)
            return None
        rebuilt, recorded = self.playback.exchanges[step], self.playback.steps[step]
        if isinstance(recorded, ModelEntry):
            self._note_calls(self.vault.restored(recorded.message.tool_calls))
        return self.restored((merged(rebuilt.reply), rebuilt.exchange.delivery))

    def as_to_send(self, request: ProgramRequest, body: bytes) -> tuple[ProgramRequest, bytes]:
        *_, last = forms_of(request, self._rewrites)
        return (request, body) if last is request else (last, body_of(last))

    @contextmanager
    def paying_for(self, upstream: Upstream, request: ProgramRequest) -> Iterator[None]:
        accounts = self._live.accounts
        try:
            with accounts.allowance(upstream, request):
                yield
        except BudgetExhausted as exhausted:
            raise self.stop(pause_for(exhausted, accounts.budget)) from None
        except NoPriceError as error:
            raise self.stop(error) from None

    def add_exchange(
        self, upstream: Upstream, request: ProgramRequest, received: Received, since: float
    ) -> None:
        output, attempt = self._live.accounts.settle(upstream, request, received)
        self._note_calls(output.reply.message.tool_calls if output.reply else ())
        with self._writing():
            self._live.writer.add_exchange(request, received, output, attempt, _ms_since(since))

    def begin_call(self, begin: Begin) -> ToolOutput | str:
        """A recorded function's outcome or, if it is to be executed, the id for `end_call`."""
        name, arguments = begin.name, begin.arguments
        call, label = self.playback.reducer.of_function(name, arguments), self._next_call(name)
        if not any(is_call_of(use.tool, name) for use in self.tool_calls if use.is_the_models):
            self.tool_calls.append(ToolUse(name, arguments, is_the_models=False))
        if (step := self._step_for([call], label)) is not None:
            return self._output_of(step)
        given = ToolInput(name, arguments, "")
        if taken_over := self._take_over_call(given, begin):
            return taken_over
        if intent := self._take_unknown(call, name):
            return self._settle(intent, given, begin)
        self._require_new(call, label)
        with self._writing():
            id = str(self._live.writer.add_intent(name, arguments).id)
            if output := self._take_result_for(name):
                self._live.writer.add_call(given, output, "replaced", ToolFacts(intent=id))
                return output
        self._running[id] = _Running(
            given, ToolFacts(intent=id, within=begin.within), time.perf_counter()
        )
        return id

    def end_call(self, id: str, output: ToolOutput) -> None:
        if (running := self._running.pop(id, None)) is None:
            raise Refused("No such call is running.")
        facts = replace(running.facts, duration_ms=_ms_since(running.since))
        status = "error" if output.failure else "ok"
        with self._writing():
            self._live.writer.add_call(running.call, output, status, facts)

    @property
    def _live(self) -> Live:
        assert self.live is not None
        return self.live

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._journal.store.call():  # the program may act on it
                yield
        except AgentDBError as error:
            raise self.stop(error) from error

    def _next_call(self, what: str) -> str:
        """Count a call, and return what to call it in messages. Raises if the run has stopped."""
        if self.live and not self.stopped and self._journal.has_ended(self._run_id, "cancel"):
            self.stop(UsageError(f"Run {self._run_id} has been cancelled."))
        if self.stopped:
            raise _refusal_for(self.stopped)
        self.calls = number = next(self._numbers)
        return f"Call {number} ({brief(what, 60)})"

    def _step_for(self, forms: Sequence[ReducedCall], name: str) -> int | None:
        if not self._in_order:
            return next((n for n in map(self.playback.take, forms) if n is not None), None)
        if (step := self.playback.take_next(forms[0])) is None:
            return None
        if all(differences := [self.playback.difference_from(step, form) for form in forms]):
            self.differences += 1
            self.host.listener.notice(f"{name} differs from step {step}:\n{differences[0]}")
        return step

    def _take_over_reply(self, request: ProgramRequest) -> tuple[Json, Delivery] | None:
        earlier = self.earlier
        step = earlier and earlier.playback.take(earlier.playback.reducer.of_request(request))
        if not (earlier and step and isinstance(entry := earlier.playback.steps[step], ModelEntry)):
            self.earlier = None
            return None
        rebuilt = earlier.playback.exchanges[step]
        stored = (merged(rebuilt.reply), rebuilt.exchange.delivery, entry.payload.output)
        reply, delivery, output = earlier.restored(stored)
        received, duration = Received(reply, ParsedReply(), delivery), entry.facts.duration_ms or 0
        self._note_calls(output.reply.message.tool_calls if output.reply else ())
        with self._writing():
            self._live.writer.add_exchange(
                request, received, output, entry.facts.attempts[-1], duration
            )
        return reply, delivery

    def _take_over_call(self, given: ToolInput, begin: Begin) -> ToolOutput | None:
        earlier, call = self.earlier, (begin.name, begin.arguments)
        step = earlier and earlier.playback.take(earlier.playback.reducer.of_function(*call))
        if not (earlier and step and isinstance(entry := earlier.playback.steps[step], ToolEntry)):
            self.earlier = None
            return None
        output, writer = earlier.restored(entry.payload.output), self._live.writer
        with self._writing():
            facts = ToolFacts(intent=writer.add_intent(*call).id, within=begin.within)
            writer.add_call(given, output, str(entry.status), facts)
        return output

    def _note_calls(self, calls: Iterable[ToolCall]) -> None:
        self.tool_calls += (ToolUse(call.name, call.arguments) for call in calls)

    def _take_result_for(self, function: str) -> ToolOutput | None:
        """The one that a fork was given. If that is JSON and its step's was too, it is data."""
        with self._lock:
            if not (given := next((r for r in self._results if r.function == function), None)):
                return None
            self._results.remove(given)
        with suppress(ValueError):
            if not isinstance(decoded(str(given.replaces).encode()), str):
                return ToolOutput(str(given.result), value=[decoded(str(given.result).encode())])
        return ToolOutput(str(given.result))

    def _may_be_missing(self, request: ProgramRequest) -> bool:
        """A program may have had it in a cache then. And format 2 has only the calls of models."""
        exchanges = self.playback.exchanges.values()
        is_older = bool(exchanges) and not all(each.exchange.vendor for each in exchanges)
        return only_reads(request.line) or (bool(request.line) and is_older)

    def _pass_over(self, request: ProgramRequest) -> None:
        if self.live is None:
            line = self.vault.text(brief(request.line.partition("?")[0], 100))
            self.host.notice_once(problem := f"{line} is not in the record, so it cannot replay.")
            raise Refused(problem)

    def _require_new(self, call: ReducedCall, name: str) -> None:
        """Stop the run, unless a call that is not in the record may be made."""
        if self._mode == "replay" or not self.playback.await_the_rest():
            why = self.playback.why_none_answers(call)
            advice = _ADVICE + ("" if self._mode == "replay" else ", or fork the run at that step")
            raise self.stop(MismatchError(f"{name} is not in the record. {why}\n{advice}."))

    def _take_unknown(self, call: ReducedCall, name: str) -> IntentEntry | None:
        """A call that an earlier process began and never saw end.

        Its arguments may differ by now, so any of that function may be the same one.
        """

        def is_same(intent: IntentEntry) -> bool:
            then = intent.body and self.playback.reducer.of_function(name, intent.body.arguments)
            return not then or self.playback.is_same(then, call)

        with self._lock:
            named = [intent for intent in self._unknown if intent.name == name]
            found = [*filter(is_same, named), *(named if self.live or self._in_order else ())]
            if not found:
                return None
            self._unknown.remove(found[0])
            return found[0]

    def _settle(self, intent: IntentEntry, call: ToolInput, begin: Begin) -> ToolOutput | str:
        if self.live is None and self._has_ended:
            return NEVER_ENDED
        if self.live is None:
            raise self.stop(MismatchError(f"The record ends within this call of {call.tool}."))
        id, step = str(intent.id), intent.facts.step
        facts = ToolFacts(intent=id, within=begin.within)
        try:
            if not begin.idempotent:
                shown = self.vault.value(call.arguments)
                pending = PendingCall(id, call.tool, shown, self._run_id, step, "unknown_outcome")
                self.live.gate.settle_unknown_outcome(pending)
        except Paused as pause:
            raise self.stop(pause) from None
        except NotRun as skipped:
            output, facts = ToolOutput(str(skipped)), replace(facts, after_unknown_outcome="skip")
            self.playback.pass_over(intent)
            with self._writing():
                self.live.writer.add_call(call, output, skipped.status, facts)
            return output
        facts = replace(facts, after_unknown_outcome="retry")
        self._running[id] = _Running(call, facts, time.perf_counter())
        return id

    def _output_of(self, step: int) -> ToolOutput:
        entry = self.playback.steps[step]
        assert isinstance(entry, ToolEntry)
        return self.restored(entry.payload.output)

    def restored(self, stored: T) -> T:
        """Put redacted values back. Without the key, the program's own requests may give them."""
        for placeholder, value in self.playback.matcher.guessed.items():
            self.vault.add_guess(placeholder, value)
        try:
            restored = self.vault.exactly(stored, Audience.PROGRAM)
        except LacksValueError as error:
            raise self.stop(error) from None
        return cast(T, self.playback.translation.as_today(restored))


def _ms_since(since: float) -> int:
    return round((time.perf_counter() - since) * 1000)


def _refusal_for(why: Paused | AgentDBError) -> Refused:
    """Without a mismatch's diff: a program prints what its client raises, and we print it too."""
    summary, has_more, _ = str(why).partition("\n")
    if has_more and isinstance(why, MismatchError):
        return Refused(f"{summary.rstrip(':.')}. agentdb says more when the program ends.")
    return Refused(str(why))
