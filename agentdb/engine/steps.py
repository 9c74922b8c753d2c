"""A step returns its recorded outcome if there is one, and otherwise runs and records it.

That one rule gives checkpoints, resume, replay and forks.
"""

import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from agentdb.base.cancel import Cancel, Cancelled
from agentdb.base.records import Record, as_json, each_string, plain
from agentdb.base.threads import on_threads
from agentdb.engine.failures import exception_of, failure_of
from agentdb.errors import StoreError, UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.entry import DamagedEntryError, kind_of, shapes_of
from agentdb.journal.kinds.steps import FailureEntry, FailureFacts, StepFacts
from agentdb.redact import Audience, LacksValueError, Vault
from agentdb.redact.redactor import without_surrogates
from agentdb.runs.record import RunRecord
from agentdb.runs.stops import Diverged, EndOfRecord, Halt, LacksValue, first_of, interrupted

E = TypeVar("E", bound=Entry)
T = TypeVar("T")


class Done(NamedTuple):
    """What taking a step has given."""

    output: Any
    facts: StepFacts
    status: str = "ok"
    name: str | None = None
    more: Mapping[str, Any] = MappingProxyType({})  # other fields of its payload
    blobs: Blobs = MappingProxyType({})  # the bytes of the attachments that `output` names


class UnstorableResult(TypeError):
    """A handler's step has had its effect, so a resume does not take it again."""


class _ErasedMeanwhile(UsageError):
    def __init__(self) -> None:
        super().__init__("Text that this step read was erased while it ran.")


class Steps:
    """The steps of one run. `check` raises if it is to stop. Without it, this is a replay."""

    def __init__(
        self, journal: Journal, record: RunRecord, check: Callable[[], None] | None, vault: Vault
    ) -> None:
        self._vault = vault
        self._journal = journal
        self._run_id = record.id
        self._check = check
        self._process = os.getpid()
        self._in_step = threading.Lock()
        self._raised: list[tuple[Exception, int]] = []  # each with its step
        self._handling = sys.exception()  # what the caller was handling when the run began
        self.halted: BaseException | None = None
        self.record = list(record.steps)
        self.ahead = dict(record.ahead)  # steps that ended before their turn had come
        self.is_live = check is not None
        self.matcher = journal.matcher()
        self.next = 1  # step 0, the set-up, is committed with the run's opening
        self.stage = "setup"
        self._salts, self._salted = hashlib.sha256(), 0  # of the steps before that number

    @property
    def is_past_record(self) -> bool:
        return not self.has(self.next)

    def salt(self) -> bytes:
        """For the digest of the next step's prompt. It is lost with any earlier step's payload.

        Without it, whoever guessed an erased text could check that guess against the digest.
        """
        for step in self.record[self._salted : self.next]:
            self._salts.update(step.salt.encode())
        self._salted = self.next
        if self.next < len(self.record):
            recorded = _as_json(getattr(self.record[self.next].body, "input", None))
            if not (isinstance(recorded, dict) and recorded.get("salted")):
                return b""
        return self._salts.digest()

    def has(self, number: int) -> bool:
        return number < len(self.record) or number in self.ahead

    def step(
        self,
        kind: type[E],
        input: Record,
        take: Callable[[], Done],
        *,
        atomic: bool = False,
        repeatable: bool = False,
    ) -> E:
        """The step's entry. If `take` raises, that is its outcome, and a replay raises its like.

        atomic: what `take` writes to the file commits with the step, or not at all.
        repeatable: `take` only reads, so it is called again if what it read is erased meanwhile.
        """
        self._stay_halted()
        if not self._in_step.acquire(blocking=False):
            raise UsageError(
                "A step cannot begin while another is running. Call the context's methods one "
                "after another, and not from inside the function that is given to context.step."
            )
        try:
            if self.next in self.ahead:
                self.record.append(self.ahead.pop(self.next))
            if not self.is_past_record:
                self._require_same(kind, input)
            elif self._check:
                self._check()
                self._take_in_turn(kind, input, take, atomic, repeatable)
            else:
                raise EndOfRecord
            entry = self.record[self.next]
            self.next += 1
        except (Halt, Cancelled, KeyboardInterrupt) as halt:
            self.halted = halt
            raise
        finally:
            self._in_step.release()
        if isinstance(entry, FailureEntry):
            raise self.blame_last(
                exception_of(self.exactly(entry.payload.output, Audience.PROGRAM))
            )
        return cast(E, entry)

    def recorded(self, kind: type[E], input: Record) -> E:
        """`step`, for one that is not to be taken here: it is recorded, or this is a replay."""

        def take() -> Done:
            raise AssertionError("The step has no record.")

        return self.step(kind, input, take)

    def take_ahead(
        self, number: int, kind: type[E], input: Record, take: Callable[[], Done], repeatable: bool
    ) -> E:
        """Take and commit a step before its turn, on any thread. `step` then finds it recorded."""
        try:
            self.ahead[number] = entry = self._take(number, kind, input, take, False, repeatable)
        except StoreError:
            raise
        except Exception as error:  # a failure would end the run before the steps beside it
            raise interrupted(f"Step {number} could not be recorded: {error}") from error
        return entry

    def exactly(self, value: T, audience: Audience = Audience.CALLER, *, fit: bool = False) -> T:
        """With its values, or else the run stops. A replay acts on nothing, so it does without."""
        if not self.is_live:
            return self._vault.restored(value, audience, fit=fit)
        try:
            return self._vault.exactly(value, audience, fit=fit)
        except LacksValueError as error:
            self.halted = LacksValue(str(error))
            raise self.halted from None

    def blame_last(self, error: Exception) -> Exception:
        """Note that the last step is what raises this error."""
        self._raised.append((error, self.next - 1))
        return error

    def to_blame_for(self, error: BaseException | None) -> int | None:
        """The step that raised this error, or the error that it was raised from."""
        while error and not isinstance(error, UnstorableResult):
            for raised, step in self._raised:
                if raised is error:
                    return step
            error = error.__cause__
        return None

    def _stay_halted(self) -> None:
        """A step in a `finally` block would be recorded in place of the one that was stopped."""
        passing = sys.exception()
        if isinstance(passing, KeyboardInterrupt) and passing is not self._handling:
            self.halted = passing
        if self.halted:
            raise self.halted

    def _take_in_turn(
        self, kind: type[E], input: Record, take: Callable[[], Done], atomic: bool, repeatable: bool
    ) -> None:
        # This raises for what is not JSON, so a step that could not be recorded does not run.
        asked, started = msgspec.to_builtins(input, enc_hook=plain), time.perf_counter()
        try:
            self.record.append(self._take(self.next, kind, input, take, atomic, repeatable))
        except StoreError:
            raise
        except Exception as error:
            failed = Done(failure_of(error), FailureFacts(of=kind_of(kind)), "error")
            self.record.append(self._append(self.next, FailureEntry, asked, failed, started, 0))
            self.next += 1
            self.blame_last(error)
            raise

    def _take(
        self,
        number: int,
        kind: type[E],
        input: Record,
        take: Callable[[], Done],
        atomic: bool,
        repeatable: bool,
    ) -> E:
        started, since = time.perf_counter(), self.record[-1].seq
        while True:
            try:
                with self._journal.store.transaction() if atomic else nullcontext():
                    return self._append(number, kind, input, take(), started, since)
            except _ErasedMeanwhile:
                if not repeatable:
                    raise
                since = self._journal.length()

    def _append(
        self, number: int, kind: type[E], input: Any, done: Done, started: float, since: int
    ) -> E:
        if os.getpid() != self._process:  # the step forked, and this is the child
            raise SystemExit
        duration_ms = round((time.perf_counter() - started) * 1000)
        entry = kind(
            run_id=self._run_id,
            step=number,
            status=done.status,
            name=done.name,
            facts=replace(done.facts, stage=self.stage, duration_ms=duration_ms),
            body=shapes_of(kind)[1](input=input, output=done.output, **done.more),
        )
        if not (entry.reads or done.blobs):
            return self._journal.append(entry, self._vault)
        with self._journal.store.transaction():  # else it would bring erased text back
            if self._journal.was_erased_since(since, entry.reads):
                raise _ErasedMeanwhile
            self._journal.attachments.add(done.blobs)
            return self._journal.append(entry, self._vault)

    def _require_same(self, kind: type[Entry], input: Record) -> None:
        recorded, name = self.record[self.next], kind_of(kind)
        was = recorded.facts.of if isinstance(recorded, FailureEntry) else recorded.kind
        if was != name:
            raise Diverged(self.next, f"the record has a {was} step, the code a {name} step")
        then, now = _as_json(getattr(recorded.body, "input", None)), _as_json(input)
        if not isinstance(then, dict):
            raise DamagedEntryError(recorded.seq)
        for key in then | now:
            restored = self._vault.restored(then.get(key), Audience.PROGRAM)
            if restored != now.get(key) and not self.matcher.same(then.get(key), now.get(key)):
                raise Diverged(
                    self.next,
                    f"the {name} step's {key} was {_both_ends(then.get(key))} "
                    f"and is now {_both_ends(self._as_stored(now.get(key)))}",
                )

    def _as_stored(self, value: Any) -> Any:
        return self._vault.value(value) if self._vault else value


def side_by_side(parts: Sequence[Callable[[], T]], cancel: Cancel, most: int) -> list[T]:
    """A run's children, or a reply's calls. If one raises, the others still end."""
    with on_threads(parts, most) as futures:
        try:
            stops = [stop for future in futures if (stop := future.exception())]
        except KeyboardInterrupt:  # it reaches only the main thread
            cancel.set()
            raise
    if stops:
        raise first_of(stops)
    return [future.result() for future in futures]


def _as_json(input: Any) -> Any:
    data = each_string(as_json(input), without_surrogates)
    return msgspec.json.decode(msgspec.json.encode(data))  # NaN, for one, is stored as null


def _both_ends(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-60:]}"
