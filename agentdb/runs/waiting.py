"""Calls that wait for an approval, an outside result or a word on their unknown outcome."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from agentdb.base.records import Json, as_list, json_object
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import (
    IntentEntry,
    Pause,
    PauseEntry,
    PendingCall,
    Verdict,
    VerdictEntry,
    VerdictFacts,
)
from agentdb.runs.record import RunRecord, family_of, forks_of, load_record, outermost

Approvals = Iterable[str] | Mapping[str, bool | Mapping[str, Any]]
Denials = Iterable[str] | Mapping[str, str | None]


def call_id(*parts: Any) -> str:
    """It changes with any of the parts, so an approval holds only for the call that was shown."""
    return sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:24]


def origin_of(steps: Sequence[Entry] | Mapping[int, Entry], step: int, asked_by: int | None) -> str:
    """The run in which a call was asked for. Its forks have that call too, under the same id."""
    return str(steps[asked_by or step - 1].run_id)


def pending_calls(journal: Journal, run_id: str | None = None) -> list[tuple[PendingCall, int]]:
    """Those of the run that has waited longest first, each with the entry that lists it."""
    where = "1" if run_id is None else "run_id = :run"
    if journal.user is not None:
        where += " AND (SELECT facts ->> 'user' FROM entries WHERE seq = entry) = :user"
    rows = journal.store.records(
        f"SELECT * FROM pending_calls WHERE {where} "
        "ORDER BY min(since) OVER (PARTITION BY entry), entry, position",
        {"run": run_id, "user": journal.user_id},
    )
    for row in rows:
        row["arguments"] = msgspec.json.decode(row["arguments"])
    return [(msgspec.convert(row, PendingCall), row["entry"]) for row in rows]


def calls_waiting_in(journal: Journal, run_id: str) -> list[PendingCall]:
    """Of a run or of a child, whose calls are listed under its outermost run."""
    top = outermost(journal, run_id)
    calls = [call for call, _ in pending_calls(journal, top)]
    if top == run_id:
        return calls
    pause = journal.last_of_run(run_id, PauseEntry)
    own = {call.id for call in pause.body.pending} if pause and pause.body else set()
    return [call for call in calls if call.id in own]


class CallHistory(NamedTuple):
    """What a run's record says of a call that has no outcome yet."""

    listed: PendingCall | None = None  # as it last waited, unless it has begun since
    tries: int = 0  # how often it has begun
    edit: Json | None = None  # the arguments that it last began with, if an approver changed them
    denial: VerdictEntry | None = None
    answer: VerdictEntry | None = None  # its result, given from outside

    @classmethod
    def of(cls, record: RunRecord, step: int) -> "CallHistory":
        history = cls()
        approved: Json | None = None
        for event in record.events:
            if isinstance(event.body, Pause):
                for call in event.body.pending:
                    if (call.run_id, call.step) == (record.id, step):
                        history, approved = history._replace(listed=call), history.edit
            elif isinstance(event, IntentEntry) and event.facts.step == step:
                history = history._replace(listed=None, tries=history.tries + 1, edit=approved)
            elif isinstance(event, VerdictEntry) and event.facts.step == step:
                # A denial takes authority away, and a result is data, so they count from the file.
                if not event.facts.approved:
                    history = history._replace(denial=event)
                elif event.status == "answered":
                    history = history._replace(answer=event)
                else:
                    edit = event.payload.arguments if event.body else None
                    approved = history.edit if edit is None else edit
        return history


def begun_elsewhere(journal: Journal, run_id: str, origin: str, asked: int, step: int) -> list[str]:
    """The other runs that have begun the call which step `asked` of the run `origin` led to."""
    related = [origin]
    for id in related:
        related += [str(f.id) for f in forks_of(journal, id) if (f.facts.fork_at or 0) > asked]
    others = (id for id in related if id != run_id)
    return [id for id in others if CallHistory.of(load_record(journal, id), step).tries]


class Verdicts:
    """What the caller of one `resume` has decided."""

    def __init__(
        self,
        approve: Approvals = (),
        deny: Denials = (),
        results: Mapping[str, str] | None = None,
        by: str | None = None,
    ) -> None:
        if not all(isinstance(ids or (), Iterable) for ids in (approve, deny)):
            raise UsageError("approve and deny take the ids of calls, from the run's `pending`.")
        reasons = deny if isinstance(deny, Mapping) else {}
        named = [*as_list(approve or ()), *as_list(deny or ()), *(results or ())]
        for text in (*named, *filter(None, (by, *reasons.values()))):
            if not isinstance(text, str):
                raise UsageError(f"Ids of calls, names and reasons are text, and {text!r} is not.")
        given = [("denied", Verdict(id, by, reasons.get(id))) for id in as_list(deny or ())]
        given += [("answered", Verdict(id, by, result=t)) for id, t in (results or {}).items()]
        for id in as_list(approve or ()):
            decision = approve[id] if isinstance(approve, Mapping) else True
            if not isinstance(decision, bool | Mapping):
                raise UsageError(
                    f"approve takes True, False or the arguments for each id, not {decision!r}."
                )
            edit = None if isinstance(decision, bool) else json_object(decision, "arguments")
            given += [("denied" if decision is False else "approved", Verdict(id, by, None, edit))]
        self._given: dict[str, tuple[str, Verdict]] = {}
        for status, verdict in given:
            if (first := self._given.setdefault(verdict.call_id, (status, verdict))[0]) != status:
                both = " and ".join(sorted((first, status)))
                raise UsageError(f"The call {verdict.call_id} cannot be both {both}.")

    def __bool__(self) -> bool:
        return bool(self._given)

    def approval_of(self, id: str) -> Verdict | None:
        status, verdict = self._given.get(id, (None, None))
        return verdict if status == "approved" else None

    def new_entries(self, journal: Journal, record: RunRecord) -> list[VerdictEntry]:
        """For those that are not on record yet. Raises for one that cannot be followed."""
        if not self:
            return []
        # A resumption inherits calls that were decided in the run which it goes on from.
        attempts = {record.id, *(str(step.run_id) for step in record.steps)}
        runs = {id: load_record(journal, id) for run in attempts for id in family_of(journal, run)}
        own = set(family_of(journal, record.id))  # a fork has its parent's calls, by the same ids
        events = [event for run in runs.values() for event in run.events]
        events.sort(key=lambda event: (event.run_id in own, event.seq))
        earlier = {e.body.call_id: e for e in events if isinstance(e, VerdictEntry) and e.body}
        listed = [call for e in events if isinstance(e.body, Pause) for call in e.body.pending]
        # A tool has given its `call_id` to whoever answers it.
        shown = {id: call for call in listed for id in (call.call_id, call.id) if id}
        waiting = [call.id for call, _ in pending_calls(journal, record.id)]
        entries = []
        for id, (status, verdict) in self._given.items():
            before = earlier.get(id)
            is_of_this_call = before and before.run_id == shown.get(id, before).run_id
            if before and is_of_this_call and _says_the_same(journal, before, status, verdict):
                continue
            call = shown.get(id)
            is_open = call and _is_open(runs.get(call.run_id), call.step)
            if call is None or (is_open and call.run_id not in own):
                raise NotFoundError(
                    f'No call "{id[:80]}" of run {record.id} waits. '
                    f"Waiting: {', '.join(waiting) or 'none'}."
                )
            if not is_open or record.has_ended:
                if record.status == "cancelled":
                    raise UsageError(f"Run {record.id} has been cancelled.")
                how = before.status if before else "settled"
                raise UsageError(f"The call {id} of run {record.id} has been {how} already.")
            history = CallHistory.of(runs[call.run_id], call.step)
            _require_fitting(id, status, history)
            facts = VerdictFacts(call.step, status != "denied")
            entries.append(
                VerdictEntry(
                    run_id=call.run_id, name=call.tool, status=status, facts=facts, body=verdict
                )
            )
        return entries


def _says_the_same(journal: Journal, before: VerdictEntry, status: str, verdict: Verdict) -> bool:
    then = journal.vaults.new(before.seals).restored(before.payload)
    is_same = (then.arguments, then.result) == (verdict.arguments, verdict.result)
    return before.status == status and is_same


def _is_open(record: RunRecord | None, step: int) -> bool:
    if record is None or step < len(record.steps) or step in record.ahead:
        return False
    history = CallHistory.of(record, step)
    return not (history.denial or history.answer)


def _require_fitting(id: str, status: str, history: CallHistory) -> None:
    waits_for_result = history.listed and history.listed.waits_for == "result"
    if status == "answered" and not (history.tries or waits_for_result):
        raise UsageError(f"The call {id} has not run, so it takes an approval and no result.")
    if status == "approved" and waits_for_result:
        raise UsageError(f"The call {id} has run, and waits for its result. Give that, or deny it.")
