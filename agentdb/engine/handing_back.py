"""A run's result for its caller: with the answer in the caller's type, and its values back."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from agentdb.agents.definition import Agent
from agentdb.base.shapes import Mismatch, Shape
from agentdb.core import Core
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import OutcomeEntry
from agentdb.redact.placeholders import placeholders_in
from agentdb.runs.output import read_output
from agentdb.runs.record import RunRecord, add_seals, load_record
from agentdb.runs.result import RunResult, result_of


def result_with_values(journal: Journal, run_id: str) -> RunResult:
    result = result_of(journal, run_id)
    if not placeholders_in(result):
        return result
    add_seals(vault := journal.vaults.new(), journal, load_record(journal, run_id))
    return journal.vaults.shown(result, vault)


def result_for_caller(
    core: Core,
    record: RunRecord,
    agent: str | Agent | None,
    given: Shape | None = None,
    made: Sequence[Any] = (),
) -> RunResult:
    """`given` replaces the agent's output type. `made` holds the output, if it is known already."""
    result = result_with_values(core.journal, record.id)
    answer = result.answer
    result = replace(result, output=answer)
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
