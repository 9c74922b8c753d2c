"""Sums over the whole journal, kept up to date by reading only the entries that are new.

They hold no text, only what the chain keeps for good, so an erasure does not outdate them.
"""

import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from agentdb.base.records import Json
from agentdb.journal import Journal
from agentdb.journal.rows import WRITTEN_AT
from agentdb.journal.users import SHARED

_SLOT_SECONDS = 900  # every zone's midnight falls on a quarter of an hour
_STRETCH = 50_000  # entries read at once, so that no read holds up a writer for long
_FIGURES = ("runs", "completed", "failed", "tokens", "cost_usd", "unpriced", "scored", "score")
_SUMS = f"""
SELECT unixepoch({WRITTEN_AT("run.")}) / {_SLOT_SECONDS},
       run.name, coalesce(run.facts ->> 'user', ''),
       total(e.kind = 'run'),
       total(e.kind = 'outcome' AND e.status = 'completed'),
       total(e.kind = 'outcome' AND e.status = 'failed'),
       total(iif(e.kind = 'model',
                 (e.facts ->> 'input_tokens') + (e.facts ->> 'output_tokens'), 0)),
       total(iif(e.kind = 'model', e.facts ->> 'cost_usd', 0)),
       total(e.kind = 'model' AND e.facts ->> 'cost_usd' IS NULL),
       total(e.kind = 'score' AND e.ends IS NULL),
       total(iif(e.kind = 'score', (e.facts ->> 'score') - coalesce(
         (SELECT facts ->> 'score' FROM entries WHERE seq = e.ends), 0), 0))
FROM entries AS e CROSS JOIN entries AS run ON run.id = e.run_id
WHERE e.seq > ? AND e.seq <= ? AND +e.kind IN ('run', 'outcome', 'model', 'score')
GROUP BY 1, 2, 3
"""
_READS = """
SELECT value, (SELECT seq FROM entries WHERE id = e.run_id)
FROM entries AS e, json_each(facts, '$.reads')
WHERE seq > ? AND seq <= ? AND (step IS NOT NULL OR kind = 'provenance')
"""

Sums = defaultdict[tuple[int, str], Counter[str]]  # by time slot and agent


class Tallies:
    """Threads may share it. A run counts on the day that it started, ended or not."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reset()

    def by_day(self, journal: Journal, edges: Sequence[int], user: str = SHARED) -> list[Json]:
        """Each agent's figures between each two of `edges`, which are Unix times."""
        days: Sums = defaultdict(Counter)
        with self._lock:
            self._catch_up(journal)
            for (slot, agent), sums in self._sums.get(user, {}).items():
                days[bisect_right(edges, slot * _SLOT_SECONDS) - 1, agent].update(sums)
        return [
            {"day": day, "agent": agent} | {name: round(sums[name], 12) for name in _FIGURES}
            for (day, agent), sums in sorted(days.items())
            if 0 <= day < len(edges) - 1
        ]

    def readers(self, journal: Journal, seq: int) -> list[int]:
        """The opening entries of the runs that read an entry, latest first."""
        with self._lock:
            self._catch_up(journal)
            return sorted(set(self._readers.get(seq, ())), reverse=True)

    def _reset(self) -> None:
        self._sums: defaultdict[str, Sums] = defaultdict(lambda: defaultdict(Counter))  # by user
        self._readers: defaultdict[int, list[int]] = defaultdict(list)
        self._last: tuple[int, str | None] = (0, None)

    def _catch_up(self, journal: Journal) -> None:
        if journal.hash_at(self._last[0]) != self._last[1]:  # another file has taken its place
            self._reset()
        end = journal.length()
        for span in pairwise([*range(self._last[0], end, _STRETCH), end]):
            sums, reads = journal.store.rows(_SUMS, span), journal.store.rows(_READS, span)
            for slot, agent, user, *figures in sums:
                for whose in {SHARED, user}:  # the shared sums are everybody's
                    self._sums[whose][slot, agent].update(dict(zip(_FIGURES, figures, strict=True)))
            for read, run in reads:
                self._readers[read].append(run)
            self._last = (span[1], journal.hash_at(span[1]))
