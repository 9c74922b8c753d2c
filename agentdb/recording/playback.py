"""Find the recorded step that answers a program's call. Each answers once."""

import threading
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import msgspec

from agentdb.base.text import brief
from agentdb.core import Core
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.files import SurroundingsEntry
from agentdb.journal.kinds.runs import ResumeEntry, RunEntry
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry
from agentdb.recording.bodies import only_reads
from agentdb.recording.comparing import FUNCTION, ReducedCall, Reducer, difference, distance
from agentdb.recording.surroundings import Translation
from agentdb.redact import Vault
from agentdb.runs.exchanges import exchanges_in
from agentdb.runs.record import RunRecord

_PATIENCE_SECONDS = 5


class Playback:
    def __init__(
        self,
        core: Core,
        record: RunRecord,
        vault: Vault,
        ignore: Sequence[str],
        translation: Translation,
    ) -> None:
        self.steps = record.steps
        self.exchanges = exchanges_in(record.steps)
        self.reducer = Reducer(vault, ignore, translation.neutral)
        self.translation = translation
        self._is_same_piece = lru_cache(4096)(self._compare_pieces)
        self.matcher = core.journal.matcher()
        self._changed = threading.Condition()
        self._all = {n: self.reducer.of_record(rebuilt) for n, rebuilt in self.exchanges.items()}
        for number, step in record.steps_of(ToolEntry):
            if step.facts.intent:
                call = step.payload.input
                self._all[number] = self.reducer.of_function(call.tool, call.arguments)
        dropped = _tried_again(core.journal, record)
        self._waiting = {n: self._all[n] for n in sorted(self._all) if n not in dropped}
        self._alike: dict[ReducedCall, list[int]] = defaultdict(list)
        for number, reduced in self._waiting.items():
            self._alike[reduced].append(number)
        self._optional = _optional(core.journal, record)
        ids = (step.facts.intent for _, step in record.steps_of(ToolEntry))
        self._intents = {intent.id: intent for intent in core.journal.with_ids(ids)}
        self._overshadowed: set[int] = set()

    @property
    def unused(self) -> list[int]:
        with self._changed:
            return [number for number in self._waiting if number not in self._optional]

    @property
    def is_used_up(self) -> bool:
        return not self._waiting

    def take(self, call: ReducedCall) -> int | None:
        """The first step like it that has not answered yet."""
        with self._changed:
            alike = [number for number in self._alike.get(call, ()) if number in self._waiting]
            if alike:
                return self._used(min(alike, key=lambda number: number in self._overshadowed))
            found = (n for n, recorded in self._waiting.items() if self.is_same(recorded, call))
            return self._used(next(found, None))

    def take_next(self, call: ReducedCall) -> int | None:
        """The next step of the same API or function, even if it differs from this call."""

        def kind(reduced: ReducedCall) -> object:
            return reduced.fields[0] if reduced.api == FUNCTION else reduced.api

        with self._changed:
            found = (n for n, recorded in self._waiting.items() if kind(recorded) == kind(call))
            return self._used(next(found, None))

    def pass_over(self, intent: Entry, end: int | None = None) -> None:
        """That function is not executed, so the calls that it made itself will not come.

        The relay cannot tell which model calls were its own, so any during it may have been.
        """
        with self._changed:
            for number in range(bisect(self.steps, intent.seq, key=_seq), end or len(self.steps)):
                if isinstance(step := self.steps[number], ModelEntry):
                    self._overshadowed.add(number)
                    self._optional.add(number)
                elif getattr(step.facts, "within", None) == intent.id and number in self._waiting:
                    self._used(number)
            self._changed.notify_all()

    def await_the_rest(self) -> bool:
        """Whether the program goes on to ask for every recorded step.

        A call that was under way at a crash has no record, and may come before some that have.
        Those did not depend on it, so they come while it waits. If not, the program has changed.
        """
        with self._changed:
            while self.unused:
                if not self._changed.wait(_PATIENCE_SECONDS):
                    return False
        return True

    def is_same(self, recorded: ReducedCall, call: ReducedCall) -> bool:
        is_alike = recorded.api == call.api and len(recorded.pieces) == len(call.pieces)
        return is_alike and all(map(self._is_same_piece, recorded.pieces, call.pieces))

    def _compare_pieces(self, then: bytes, now: bytes) -> bool:
        """A placeholder whose value this host lacks matches any value of its shape."""
        if then != now:
            now = self.translation.as_on_that_day(now.decode(), then.decode()).encode()
        if then == now or b"[REDACTED:" not in then:
            return then == now
        return self.matcher.same(msgspec.json.decode(then), msgspec.json.decode(now or b"null"))

    def difference_from(self, step: int, call: ReducedCall) -> str:
        if self.is_same(self._all[step], call):
            return ""
        return difference(*map(self.reducer.redacted, (self._all[step], call)))

    def why_none_answers(self, call: ReducedCall) -> str:
        with self._changed:
            among = dict(self._waiting or self._all)
        if not among:
            return "The record has no calls."
        if repeated := self._alike.get(call):
            return f"It repeats step {repeated[-1]} more often than the record does."
        nearest = min(among, key=lambda number: distance(among[number], call))
        lead = "" if self._waiting else "Every recorded call has been answered. "
        return f"{lead}The nearest is step {nearest}:\n{self.difference_from(nearest, call)}"

    def described(self, number: int) -> str:
        step = self.steps[number]
        said = f": {brief(step.message.text, 60)}" if isinstance(step, ModelEntry) else ""
        return f"step {number} ({step.name}{said.rstrip(': ')})"

    def _used(self, number: int | None) -> int | None:
        if number is not None:
            del self._waiting[number]
            if intent := self._intents.get(getattr(self.steps[number].facts, "intent", None)):
                self.pass_over(intent, number)
            self._changed.notify_all()
        return number


def _seq(step: Entry) -> int:
    return step.seq


def _is_a_failed_call(step: Entry) -> bool:
    return isinstance(step, ModelEntry) and step.status != "ok"


def _tried_again(journal: Journal, record: RunRecord) -> set[int]:
    """Model calls that failed just before the run stopped. Its resumption made them anew."""
    runs = {str(step.run_id) for step in record.steps} | {record.id}
    resumes = [entry for run in runs for entry in journal.of_run(run, ResumeEntry)]
    dropped: set[int] = set()
    for resume in resumes:
        later = [step for step in record.steps if step.seq > resume.seq]
        if resume.run_id == record.id or (later and later[0].run_id == resume.run_id):
            last = len(record.steps) - len(later) - 1
            while _is_a_failed_call(record.steps[last]):
                dropped.add(last)
                last -= 1
    return dropped


def _optional(journal: Journal, record: RunRecord) -> set[int]:
    """Steps that need not be asked for: failures, and all that a fork has merely inherited.

    That is one made without its program, or in format 2. Neither has its surroundings.
    """
    opening = record.opening
    while opening.facts.resumes and (parent := journal.with_id(opening.facts.fork_of, RunEntry)):
        opening = parent
    failed = (number for number, step in enumerate(record.steps) if _is_a_failed_call(step))
    has_run = journal.last_of_run(opening.id, SurroundingsEntry)
    return {*range(0 if has_run else opening.facts.fork_at or 0), *failed, *_look_ups(record)}


def _look_ups(record: RunRecord) -> Iterator[int]:
    """Requests that only read and cost nothing, whose answers a program may keep in a cache."""
    for number, step in record.steps_of(ModelEntry):
        exchange = step.payload.exchange
        if exchange and only_reads(exchange.line) and not step.facts.input_tokens:
            yield number
