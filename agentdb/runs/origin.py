"""Where a run came from, if it was first written to another file."""

import msgspec

from agentdb.journal import Journal
from agentdb.journal.kinds.bookkeeping import BaseEntry
from agentdb.runs.record import RunRecord

_FIRST_RUN = "SELECT min(seq) FROM entries WHERE kind = 'run'"


class Arrival(msgspec.Struct, frozen=True):
    file: str  # the id of the file that it was first written to
    hash: str  # of its opening there
    how: str | None  # shared or merged. None in a shared file into which others were merged
    at: str  # when it came into this file
    went_on_at: int | None  # the first step that it took here


def arrival_of(journal: Journal, record: RunRecord) -> Arrival | None:
    if (origin := record.opening.origin) is None:
        return None
    # Sharing writes its base before the runs, and merging after them.
    first_run = journal.store.value(_FIRST_RUN)
    ways = {"shared" if base.seq < first_run else "merged" for base in journal.of_kind(BaseEntry)}
    how = None if len(ways) > 1 else next(iter(ways), "merged")  # a cluster merges without a base
    at = journal.store.value("SELECT recorded_at FROM entries WHERE seq = ?", (record.opening.seq,))
    here = (step.step for step in record.steps if step.run_id == record.id and not step.origin)
    return Arrival(origin.file, origin.hash, how, at, next(here, None))
