"""A failed run is final, so resuming it makes a fork: its resumption. It has at most one."""

from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import OutcomeEntry
from agentdb.journal.kinds.steps import (
    ChildrenEntry,
    FailureEntry,
    ModelEntry,
    ToolEntry,
    ValueEntry,
)
from agentdb.runs.record import RunRecord, forks_of, load_record


def resume_point(record: RunRecord) -> int:
    """The first step to take anew: the one that failed, or else the one after the last."""
    outcome, last, end = record.last(OutcomeEntry), record.steps[-1], len(record.steps)
    if outcome is None:
        return end
    if record.facts.program:  # before the function that raised last, or the failed model calls
        if isinstance(last, ToolEntry) and (failure := last.payload.output.failure):
            return end if failure.name == "UnportableError" else end - 1  # that one had its effect
        while isinstance(step := record.steps[end - 1], ModelEntry) and step.status != "ok":
            end -= 1
        return end
    if (failed := outcome.facts.failed_step) is not None:
        if any(may_have_effects(record, step) for step in record.steps[failed + 1 :]):
            raise UsageError(
                f"Run {record.id} failed at step {failed}, and took steps with effects after that. "
                f"To take them all again, fork it at step {failed}."
            )
        return failed
    if record.setup.handler:
        return end - 1 if isinstance(last, ModelEntry) and last.status != "ok" else end
    # The loop fails on an unusable reply, and `explore` when all of its children have failed.
    return end - 1 if isinstance(last, ModelEntry | ChildrenEntry) else end


def may_have_effects(record: RunRecord, step: Entry) -> bool:
    """Outside the file. What a handler's own function does is unknown."""
    if isinstance(step, ToolEntry):
        return step.status != "denied" and step.name not in record.setup.readonly_tools
    return isinstance(step, ValueEntry | FailureEntry) and not getattr(step.body, "generated", None)


def resumption_of(journal: Journal, record: RunRecord) -> str | None:
    forks = [load_record(journal, str(fork.id)) for fork in forks_of(journal, record.id)]
    found = [fork for fork in forks if _is_resumption(fork, record)]
    completed = [fork for fork in found if fork.status == "completed"]
    return (completed or found)[-1].id if found else None


def _is_resumption(fork: RunRecord, failed: RunRecord) -> bool:
    """Format 1 does not say. There it is a fork that changes nothing, at the run's end."""
    if fork.facts.resumes is not None:
        return fork.facts.resumes
    if any(step > (fork.facts.fork_at or 0) for step, _ in failed.steps_of(ModelEntry)):
        return False
    if fork.opening.body is None or failed.opening.body is None:
        return True
    is_told_more = not set(fork.start.instructions) <= set(failed.start.instructions)
    return fork.start.result is None and not is_told_more
