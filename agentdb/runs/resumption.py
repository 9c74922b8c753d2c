"""A failed run is final, so resuming it makes a fork: its resumption. It has at most one."""

from agentdb.journal import Journal
from agentdb.runs.record import RunRecord, forks_of, load_record


def resume_point(record: RunRecord) -> int:
    """The first step to take anew: the one that failed, or else the one after the last."""
    last, end = record.steps[-1], len(record.steps)
    if record.status != "failed":
        return end
    # The loop fails on an unusable reply, and `explore` when all of its children have failed.
    is_to_blame = last.kind in ("model", "children") and not record.setup.handler
    has_failed = last.kind == "failure" or (last.kind == "model" and last.status != "ok")
    return end - 1 if is_to_blame or has_failed else end


def resumption_of(journal: Journal, record: RunRecord) -> str | None:
    forks = [load_record(journal, id) for id in forks_of(journal, record.id)]
    found = [f for f in forks if f.opening.facts.get("resumes", _looks_resumed(f, record))]
    completed = [fork for fork in found if fork.status == "completed"]
    return (completed or found)[-1].id if found else None


def _looks_resumed(fork: RunRecord, failed: RunRecord) -> bool:
    """Format 1 did not mark them. There it is a fork that changes nothing, at the run's end."""
    at = fork.opening.facts["fork_at"]
    if any(entry.kind == "model" for entry in failed.steps[at + 1 :]):
        return False
    if fork.opening.body is None or failed.opening.body is None:
        return True
    is_told_more = not set(fork.start.instructions) <= set(failed.start.instructions)
    return fork.start.result is None and not is_told_more
