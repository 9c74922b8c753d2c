"""The ways in which a run stops short of an answer."""

from collections.abc import Sequence

from agentdb.journal.kinds.runs import PauseFacts, PendingCall
from agentdb.journal.kinds.steps import Plan


class RunFailed(Exception):
    """Final. A handler may catch it and go on."""


class Halt(BaseException):
    """Stops a run's code. Like KeyboardInterrupt, it passes a handler's `except Exception`."""


class Paused(Halt):
    def __init__(
        self,
        message: str,
        facts: PauseFacts,
        plan: Plan | None = None,
        pending: tuple[PendingCall, ...] = (),
    ) -> None:
        super().__init__(message)
        self.facts = facts
        self.plan = plan
        self.pending = pending


class EndOfRecord(Halt):
    """A replay reached a step that was never taken."""


class Diverged(Halt):
    """The code asked for another step than the record holds."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(f"step {step}: {reason}")
        self.step = step
        self.reason = reason


class LacksValue(Halt):
    """The run's code or a tool would get a placeholder in place of its value."""


def interrupted(message: str = "Interrupted.") -> Paused:
    return Paused(message, PauseFacts("interrupt"))


def first_of(stops: Sequence[BaseException]) -> BaseException:
    """Of what stopped work that ran side by side. A pause lists all the calls that wait."""
    pauses = [stop for stop in stops if isinstance(stop, Paused)]
    if len(pauses) < len(stops):
        return next(stop for stop in stops if not isinstance(stop, Paused))
    first = pauses[0]
    alike = dict.fromkeys(
        str(pause) for pause in pauses if pause.facts.reason == first.facts.reason
    )
    message = str(first) if first.facts.reason == "budget" else "\n".join(alike)
    return Paused(message, first.facts, first.plan, tuple(c for p in pauses for c in p.pending))
