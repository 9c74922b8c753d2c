"""The ways in which a run stops short of an answer."""

from agentdb.journal.kinds.runs import PauseFacts
from agentdb.journal.kinds.steps import Plan


class RunFailed(Exception):
    """Final. A handler may catch it and go on."""


class Halt(BaseException):
    """Stops a run's code. Like KeyboardInterrupt, it passes a handler's `except Exception`."""


class Paused(Halt):
    def __init__(self, message: str, facts: PauseFacts, plan: Plan | None = None) -> None:
        super().__init__(message)
        self.facts = facts
        self.plan = plan


class EndOfRecord(Halt):
    """A replay reached a step that was never taken."""


class Diverged(Halt):
    """The code asked for another step than the record holds."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(f"step {step}: {reason}")
        self.step = step
        self.reason = reason


def interrupted(message: str = "Interrupted.") -> Paused:
    return Paused(message, PauseFacts("interrupt"))
