"""One model call: the request as it now stands, and every attempt made for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agentdb.base.cancel import Cancel
from agentdb.base.records import Attempt, Usage
from agentdb.providers.budget import Budget
from agentdb.providers.vendors import Route
from agentdb.wire.requests import Request


class CallFailed(Exception):
    """No provider gave a reply, or one gave a fault that no other could mend."""


@dataclass
class Call:
    """The caller keeps it, and so knows what was spent even when the call is interrupted."""

    request: Request
    budget: Budget
    on_text: Callable[[str], None] = lambda _: None
    on_restart: Callable[[], None] = lambda: None
    # Given a test that a request fits, returns a shorter request that does, or None.
    shrink: Callable[[Callable[[Request], bool]], Request | None] = lambda _: None
    on_reasoning: Callable[[str], None] = lambda _: None
    cancel: Cancel = field(default_factory=Cancel)
    bytes_of: Callable[[str], bytes] = lambda _: b""  # an attachment's, by its digest
    attempts: list[Attempt] = field(default_factory=list)
    errors: list[str | None] = field(default_factory=list)  # one for each attempt

    def record(self, attempt: Attempt, error: str | None = None) -> None:
        self.attempts.append(attempt)
        self.errors.append(error)

    def record_free(self, route: Route, status: str, error: str | None = None) -> None:
        self.record(Attempt(route.provider, route.model, status, Usage(), 0.0, False), error)
