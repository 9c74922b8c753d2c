"""A run's result for its caller: with the answer in the caller's type, and personal values back."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from agentdb.agents.definition import Agent
from agentdb.base.shapes import Mismatch, Shape
from agentdb.core import Core
from agentdb.errors import UsageError
from agentdb.journal.kinds.runs import OutcomeEntry, PauseEntry
from agentdb.runs.output import read_output
from agentdb.runs.record import RunRecord
from agentdb.runs.result import RunResult, result_of


def result_for_caller(
    core: Core,
    record: RunRecord,
    agent: str | Agent | None,
    given: Shape | None = None,
    made: Sequence[Any] = (),
) -> RunResult:
    """`given` replaces the agent's output type. `made` holds the output, if it is known already."""
    result, restore = result_of(core.journal, record.id), core.host.redactor.restore
    if result.pending and (pause := record.last(PauseEntry)) and pause.body and pause.body.sealed:
        core.host.redactor.unseal(pause.body.sealed)  # another process may have paused it
    pending = [replace(call, arguments=restore(call.arguments)) for call in result.pending]
    answer = restore(result.answer)
    result = replace(result, answer=answer, output=answer, pending=pending)
    outcome = record.last(OutcomeEntry)
    if answer is None or (outcome and outcome.body is None):  # what an erasure left has no type
        return result
    if made:
        return replace(result, output=made[0])
    own = agent.output if isinstance(agent, Agent) else None
    output = record.setup.output if record.opening.body and record.steps[0].body else None
    shape = given or (None if output and output.given else own)
    try:
        return replace(result, output=read_output(answer, shape)) if shape or output else result
    except Mismatch as mismatch:
        raise UsageError(
            f"The answer of run {record.id} does not have today's output type: {mismatch}"
        ) from None
