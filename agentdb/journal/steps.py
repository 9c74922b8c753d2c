"""A step returns its recorded outcome if there is one, and otherwise runs and records it.

That one rule gives checkpoints, resume, replay and forks.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from agentdb.base.records import Json, plain
from agentdb.errors import StoreError, UsageError
from agentdb.journal.chain import DamagedEntryError, Entry, Journal
from agentdb.journal.failures import Failure, exception_of, failure_of
from agentdb.redact.redactor import each_string, without_surrogates

T = TypeVar("T")


class Halt(BaseException):
    """Stops a run's code. Like KeyboardInterrupt, it passes an agent's `except Exception`."""


class EndOfRecord(Halt):
    """A replay reached a step that was never taken."""


class Diverged(Halt):
    """The code asked for another step than the record holds."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(f"step {step}: {reason}")
        self.step = step
        self.reason = reason


@dataclass(frozen=True)
class Outcome(Generic[T]):
    output: T
    status: str = "ok"
    name: str | None = None
    facts: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Step(Generic[T]):
    ordinal: int
    entry: Entry
    output: T


class Steps:
    """The steps of one run. With `live=False` nothing is executed and nothing is written."""

    def __init__(self, journal: Journal, run_id: str, record: Sequence[Entry], live: bool) -> None:
        self._journal = journal
        self._run_id = run_id
        self._process = os.getpid()
        self._in_step = threading.Lock()
        self.record = list(record)
        self.live = live
        self.matcher = journal.matcher()
        self.next = 0
        self.stage = "setup"

    def step(
        self,
        kind: str,
        input: Json,
        output_type: type[T],
        run: Callable[[], Outcome[T]],
        *,
        atomic: bool = False,
    ) -> Step[T]:
        """With `atomic`, what `run` writes to the file commits with the step, or not at all.

        If `run` raises, that is the step's outcome, and a replay raises its like.
        """
        if not self._in_step.acquire(blocking=False):
            raise UsageError(
                "A step cannot begin while another is running. Call the context's methods one "
                "after another, and not from inside the function that is given to context.step."
            )
        try:
            ordinal = self.next
            if ordinal < len(self.record):
                self._require_same(ordinal, kind, input)
            elif self.live:
                self._take(kind, input, run, atomic)
            else:
                raise EndOfRecord
            self.next += 1
        finally:
            self._in_step.release()
        entry = self.record[ordinal]
        if entry.kind == "failure":
            raise exception_of(_part_of(entry, "output", Failure))
        # Read back even when live, so that every execution sees the same redacted bytes.
        return Step(ordinal, entry, _part_of(entry, "output", output_type))

    def _take(self, kind: str, input: Json, run: Callable[[], Outcome[T]], atomic: bool) -> None:
        input, started = _as_stored(input), time.perf_counter()

        def append(kind: str, outcome: Outcome[Any]) -> Entry:
            if os.getpid() != self._process:  # the step forked, and this is the child
                raise SystemExit
            duration_ms = round((time.perf_counter() - started) * 1000)
            return self._journal.append(
                kind,
                {"input": input, "output": outcome.output},
                run_id=self._run_id,
                step=self.next,
                status=outcome.status,
                name=outcome.name,
                facts={"stage": self.stage, "duration_ms": duration_ms, **outcome.facts},
            )

        try:
            with self._journal.store.transaction() if atomic else nullcontext():
                entry = append(kind, run())
        except StoreError:
            raise
        except Exception as error:
            failed = Outcome(failure_of(error), "error", facts={"of": kind})
            self.record.append(append("failure", failed))
            self.next += 1
            raise
        self.record.append(entry)

    def _require_same(self, ordinal: int, kind: str, input: Json) -> None:
        recorded = self.record[ordinal]
        if (was := recorded.facts.get("of", recorded.kind)) != kind:
            raise Diverged(ordinal, f"the record has a {was} step, the code a {kind} step")
        then, now = _part_of(recorded, "input", Json), _as_stored(input)
        for key in {**then, **now}:
            if not self.matcher.same(then.get(key), now.get(key)):
                raise Diverged(
                    ordinal,
                    f"the {kind} step's {key} was {_brief(then.get(key))} "
                    f"and is now {_brief(now.get(key))}",
                )


def _as_stored(input: Json) -> Json:
    """Raises for what is not JSON, so that a step which could not be recorded does not run."""
    try:
        text = msgspec.json.encode(input, enc_hook=plain)
    except UnicodeEncodeError:
        data = msgspec.to_builtins(input, enc_hook=plain)
        text = msgspec.json.encode(each_string(data, without_surrogates))
    return dict(msgspec.json.decode(text))


def _part_of(entry: Entry, part: str, type: type[T]) -> T:
    try:
        return msgspec.convert(entry.body[part], type)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise DamagedEntryError(entry.seq) from error


def _brief(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-60:]}"
