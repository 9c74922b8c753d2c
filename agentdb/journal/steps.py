"""A step returns its recorded outcome if there is one, and otherwise runs and records it.

That one rule gives checkpoints, resume, replay and forks.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from agentdb.errors import UsageError
from agentdb.journal.chain import Entry, Journal
from agentdb.records import Json, plain
from agentdb.redact import matches_redacted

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
        self.record = list(record)
        self.live = live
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
        """With `atomic`, what `run` writes to the file commits with the step, or not at all."""
        ordinal = self.next
        if ordinal < len(self.record):
            _require_same(ordinal, self.record[ordinal], kind, input)
        elif self.live:
            with self._journal.store.transaction() if atomic else nullcontext():
                taken = self._take(ordinal, kind, input, run)
            self.record.append(taken)
        else:
            raise EndOfRecord
        self.next += 1
        entry = self.record[ordinal]
        try:
            # Read back even when live, so that every execution sees the same redacted bytes.
            return Step(ordinal, entry, msgspec.convert(entry.body["output"], output_type))
        except (msgspec.ValidationError, KeyError) as error:
            raise UsageError(f"Entry {entry.seq} is damaged. Run `agentdb verify`.") from error

    def _take(self, ordinal: int, kind: str, input: Json, run: Callable[[], Outcome[T]]) -> Entry:
        started = time.perf_counter()
        outcome = run()
        duration_ms = round((time.perf_counter() - started) * 1000)
        return self._journal.append(
            kind,
            {"input": input, "output": outcome.output},
            run_id=self._run_id,
            step=ordinal,
            status=outcome.status,
            name=outcome.name,
            facts={"stage": self.stage, "duration_ms": duration_ms, **outcome.facts},
        )


def _require_same(ordinal: int, recorded: Entry, kind: str, input: Json) -> None:
    if recorded.kind != kind:
        raise Diverged(ordinal, f"the record has a {recorded.kind} step, the code a {kind} step")
    then, now = (
        recorded.body.get("input", {}),
        msgspec.json.decode(msgspec.json.encode(input, enc_hook=plain)),
    )
    for key in {**then, **now}:
        if not matches_redacted(then.get(key), now.get(key)):
            raise Diverged(
                ordinal,
                f"the {kind} step's {key} was {_brief(then.get(key))} "
                f"and is now {_brief(now.get(key))}",
            )


def _brief(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-60:]}"
