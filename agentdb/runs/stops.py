"""The ways in which a run stops short of an answer."""

from typing import Literal

from agentdb.journal.steps import Halt
from agentdb.runs.payloads import Plan

PauseReason = Literal["budget", "approval", "plan", "unknown_outcome", "interrupt"]


class RunFailed(Exception):
    """Final. A custom agent may catch it and go on."""


class Paused(Halt):
    def __init__(
        self, reason: PauseReason, message: str, *flags: str, plan: Plan | None = None
    ) -> None:
        super().__init__(message)
        self.reason: PauseReason = reason
        self.flags = flags  # what `resume` needs in order to get further
        self.plan = plan


class Unavailable(Halt):
    """A payload that the run needs has been removed."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
