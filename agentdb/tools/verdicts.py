"""The caller's decisions on single calls. An approval never comes from the file."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from agentdb.base.records import as_list
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import Pause, Verdict, VerdictEntry, VerdictFacts
from agentdb.runs.record import RunRecord, family_of, load_record


def call_id(origin: str, step: int, tool: str, arguments: Any) -> str:
    """It changes with any of these, so an approval holds only for the call that was shown."""
    call = msgspec.json.encode((origin, step, tool, arguments), order="sorted")
    return sha256(call).hexdigest()[:24]


class Verdicts:
    def __init__(
        self,
        approve: Iterable[str] = (),
        deny: Iterable[str] | Mapping[str, str | None] = (),
        by: str | None = None,
    ) -> None:
        """A mapping gives the reason for each denial."""
        if not all(isinstance(ids or (), Iterable) for ids in (approve, deny)):
            raise UsageError("approve and deny take the ids of calls, from the run's `pending`.")
        approved, denied = as_list(approve or ()), as_list(deny or ())
        reasons = deny if isinstance(deny, Mapping) else {}
        for text in (*approved, *denied, *filter(None, (by, *reasons.values()))):
            if not isinstance(text, str):
                raise UsageError(f"Ids of calls, names and reasons are text, and {text!r} is not.")
        for id in sorted(set(approved).intersection(denied)):
            raise UsageError(f"The call {id} cannot be both approved and denied.")
        self._approves = dict.fromkeys(approved, True) | dict.fromkeys(denied, False)
        self._records = {id: Verdict(id, by, reasons.get(id)) for id in self._approves}

    def __bool__(self) -> bool:
        return bool(self._approves)

    def approves(self, id: str) -> bool:
        return self._approves.get(id, False)

    def new_entries(self, journal: Journal, record: RunRecord) -> list[VerdictEntry]:
        """For those that are not on record yet. Raises for one that cannot be followed."""
        if not self:
            return []
        # A resumption inherits calls that were decided in the run which it goes on from.
        attempts = {record.id, *(str(step.run_id) for step in record.steps)}
        runs = {id: load_record(journal, id) for run in attempts for id in family_of(journal, run)}
        events = sorted((e for run in runs.values() for e in run.events), key=lambda e: e.seq)
        earlier = {
            e.body.call_id: e.facts.approved
            for e in events
            if isinstance(e, VerdictEntry) and e.body
        }
        shown = {c.id: c for e in events if isinstance(e.body, Pause) for c in e.body.pending}
        waiting = [id for id, c in shown.items() if not _is_taken(runs.get(c.run_id), c.step)]
        entries = []
        for id, approves in self._approves.items():
            if earlier.get(id) is approves:
                continue
            if id not in shown and id not in earlier:
                raise NotFoundError(
                    f'No call "{id[:80]}" of run {record.id} waits for approval. '
                    f"Waiting: {', '.join(waiting) or 'none'}."
                )
            if id not in waiting or earlier.get(id) is False:
                how = {True: "approved", False: "denied", None: "settled"}[earlier.get(id)]
                raise UsageError(f"The call {id} of run {record.id} has been {how} already.")
            call = shown[id]
            entries.append(
                VerdictEntry(
                    run_id=call.run_id,
                    name=call.tool,
                    status="approved" if approves else "denied",
                    facts=VerdictFacts(call.step, approves),
                    body=self._records[id],
                )
            )
        return entries


def _is_taken(record: RunRecord | None, step: int) -> bool:
    return record is None or step < len(record.steps) or step in record.ahead
