"""What a user's tool may know of the run that calls it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

from agentdb.base.generics import Deps

if TYPE_CHECKING:
    from agentdb.database import AgentDB


@dataclass(frozen=True)
class ToolContext(Generic[Deps]):
    """A tool's parameter of this type is filled in by agentdb, and hidden from the model."""

    deps: Deps = field(repr=False)  # what the caller passed as `deps`
    user: str | None
    run_id: str
    call_id: str  # the same on a retry, so it can be an idempotency key; empty for instructions
    db: "AgentDB" = field(repr=False)  # what it hands out is recorded as the step's reads
