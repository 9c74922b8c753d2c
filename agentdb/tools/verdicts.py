"""The caller's decisions on single calls. They come with a resume, and never from the file."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from agentdb.base.records import as_list
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import Pause, Verdict, VerdictEntry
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

    def on(self, id: str) -> tuple[bool, Verdict] | None:
        """Whether the call is approved, and the record of that."""
        return (self._approves[id], self._records[id]) if id in self._approves else None

    def require_known_calls(self, journal: Journal, run_id: str) -> None:
        """A decision may be given twice, but not for a call that was settled otherwise."""
        if not self:
            return
        family = {id: load_record(journal, id) for id in family_of(journal, run_id)}
        events = [entry for record in family.values() for entry in record.events]
        earlier = {
            e.body.call_id: e.facts.approved
            for e in events
            if isinstance(e, VerdictEntry) and e.body
        }
        shown = {c.id: c for e in events if isinstance(e.body, Pause) for c in e.body.pending}
        waiting = [
            id for id, call in shown.items() if not _is_taken(family.get(call.run_id), call.step)
        ]
        for id, approves in self._approves.items():
            if id not in shown and id not in earlier:
                raise NotFoundError(
                    f'No call "{id[:80]}" of run {run_id} waits for approval. '
                    f"Waiting: {', '.join(waiting) or 'none'}."
                )
            if id not in waiting and earlier.get(id) is not approves:
                how = {True: "approved", False: "denied", None: "settled"}[earlier.get(id)]
                raise UsageError(f"The call {id} of run {run_id} has been {how} already.")


def _is_taken(record: RunRecord | None, step: int) -> bool:
    return record is None or step < len(record.steps) or step in record.ahead
