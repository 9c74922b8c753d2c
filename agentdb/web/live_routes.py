"""What is going on now: the calls that wait, why runs are paused, and whether anything changed."""

from agentdb.base.records import Json, as_json
from agentdb.journal.kinds.runs import PauseEntry, PendingCall
from agentdb.observe.listings import user_ids_of
from agentdb.runs.record import outermost
from agentdb.runs.result import list_runs
from agentdb.web import list_routes
from agentdb.web.request import ApiCall

_CALLS, _CALLS_ABOVE_RUNS, _RUNNING = 50, 3, 10_000


def stamp(request: ApiCall) -> str:
    """It changes with each new entry, and when a run's process dies."""
    running = list_runs(request.journal, None, "running", None, None, None, _RUNNING)
    return f"{request.journal.length()} {len(running)}"


def waiting(request: ApiCall) -> Json:
    now, start = stamp(request), request.number("start") or 0
    calls = _pending(request)
    return {"stamp": now, "calls": as_json(calls[start : start + _CALLS]), "total": len(calls)}


def runs_now(request: ApiCall) -> Json:
    """A page of runs, each with what it waits for, and the calls that have waited longest."""
    journal, now = request.journal, stamp(request)  # taken first, so that no change is missed
    page, calls = list_routes.runs(request), _pending(request)
    waits_for: dict[str, set[str]] = {}
    for call in calls:
        waits_for.setdefault(call.run_id, set()).add(call.waits_for)
    for row in page["runs"]:
        pause = journal.last_of_run(row["id"], PauseEntry) if row["state"] == "paused" else None
        row["pause_reason"] = pause and pause.facts.reason
        row["waits_for"] = sorted(waits_for.get(row["id"], ()))
        if pause and row["parent_run"]:  # its calls are listed under the run that is resumed
            row["paused_with"] = outermost(journal, row["id"])
    longest = {"calls": as_json(calls[:_CALLS_ABOVE_RUNS]), "total": len(calls)}
    return page | {"stamp": now, "waiting": longest}


def _pending(request: ApiCall) -> list[PendingCall]:
    """What `agentdb pending` lists, narrowed to the address's user and agent."""
    db, agent = request.db, request.query.get("agent")
    if user := request.query.get("user"):
        user_ids_of(request.journal, user)  # it raises for a stranger: an empty list would mislead
        db = db.for_user(user)
    return [call for call in db.pending() if agent in (None, call.agent)]
