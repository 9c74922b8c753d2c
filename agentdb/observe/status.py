"""Each agent's figures: over the last hour, day and week and over all time, or day by day."""

import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import accumulate, pairwise

import msgspec

from agentdb.base.records import Json
from agentdb.base.times import format_time
from agentdb.journal import Journal, json_list
from agentdb.journal.rows import WRITTEN_AT
from agentdb.journal.users import SHARED, entries_of_user

_WINDOWS = {"1h": timedelta(hours=1), "24h": timedelta(days=1), "7d": timedelta(days=7)}
_IS_NO_REPEAT = "NOT IN (SELECT value FROM json_each(:repeats))"
_SPAN = f"agent = :agent AND ended_at <= :end AND ended_at > :start AND t.entry {_IS_NO_REPEAT}"

_SLOT_SECONDS = 900  # every zone's midnight falls on a quarter of an hour
_STRETCH = 50_000  # entries read at once, so that no read holds up a writer for long
_FIGURES = (
    *("runs", "completed", "failed", "tokens"),
    *("cost_usd", "estimated_cost_usd", "unpriced", "scored", "score"),
)
_ESTIMATED_PART = (
    "(SELECT total(value ->> 'cost_usd') FROM json_each(e.facts, '$.attempts') "
    "WHERE value ->> 'estimated')"
)
_ESTIMATES = f"""
SELECT agent, (SELECT count(*) FROM json_each(:starts) WHERE ended_at <= value),
       total({_ESTIMATED_PART})
FROM entries AS e CROSS JOIN run_totals AS t ON t.entry = (
  SELECT max(+seq) FROM entries WHERE run_id = e.run_id AND step IS NULL AND +kind = 'outcome')
WHERE e.kind = 'model' AND e.facts ->> 'estimated' AND (:user = '' OR e.facts ->> 'user' = :user)
  AND t.entry {_IS_NO_REPEAT}
GROUP BY 1, 2
"""
_SUMS = f"""
SELECT unixepoch({WRITTEN_AT("run.")}) / {_SLOT_SECONDS},
       run.name, coalesce(run.facts ->> 'user', ''),
       total(e.kind = 'run'),
       total(e.kind = 'outcome' AND e.status = 'completed'),
       total(e.kind = 'outcome' AND e.status = 'failed'),
       total(iif(e.kind = 'model',
                 (e.facts ->> 'input_tokens') + (e.facts ->> 'output_tokens'), 0)),
       total(iif(e.kind = 'model', e.facts ->> 'cost_usd', 0)),
       total(iif(e.kind = 'model' AND e.facts ->> 'estimated', {_ESTIMATED_PART}, 0)),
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


class Figures(msgspec.Struct, frozen=True):
    runs: int  # that have ended
    errors: int
    cost_usd: float | None  # None if some run's is unknown
    tokens: int
    latency_ms: int | None  # the mean
    quality: float | None  # the mean, of the runs that have one
    scored: int  # runs whose quality is their own score, and not the agent's baseline
    tool_errors: int = 0  # calls that raised or were refused for their arguments
    estimated_cost_usd: float = 0.0  # the part of the cost that could not be priced in full


class AgentStatus(msgspec.Struct, frozen=True):
    agent: str
    windows: dict[str, Figures]


def totals_of(journal: Journal) -> str:
    """SQL for the rows of `run_totals` of the journal's user, who is the parameter :user."""
    own = f"(SELECT * FROM run_totals WHERE entry IN ({entries_of_user('outcome')}) LIMIT -1)"
    return "run_totals" if journal.user is None else own


def agents_with_runs(journal: Journal) -> list[str]:
    agents = [""]
    while agent := journal.store.value(
        f"SELECT min(agent) FROM {totals_of(journal)} WHERE agent > :last",
        {"last": agents[-1], "user": journal.user_id},
    ):
        agents.append(agent)
    return agents[1:]


def status_of(
    journals: Iterable[Journal], only: str | None, *, may_overlap: bool = False
) -> list[AgentStatus]:
    """Each run is read once: the windows are added up from spans that do not overlap.

    may_overlap: several of the files may hold a run, which then counts in the first.
    """
    spans: dict[str, list[list[float]]] = {}
    seen: set[tuple[str, int | None]] = set()
    for journal in journals:
        repeats = json_list(_repeats_in(journal, seen) if may_overlap else ())
        borders = ["9999", *(format_time(journal.clock() - s) for s in _WINDOWS.values()), ""]
        values = {"starts": json_list(borders[1:]), "user": journal.user_id, "repeats": repeats}
        estimates = {(agent, n): usd for agent, n, usd in journal.store.rows(_ESTIMATES, values)}
        for agent in (name for name in agents_with_runs(journal) if only in (None, name)):
            own = [
                [*_sums(journal, agent, repeats, *span), estimates.get((agent, n), 0.0)]
                for n, span in enumerate(pairwise(borders))
            ]
            spans[agent] = list(map(_added, spans[agent], own)) if agent in spans else own
    return [
        AgentStatus(
            agent,
            dict(zip([*_WINDOWS, "all"], map(_figures, accumulate(sums, _added)), strict=True)),
        )
        for agent, sums in sorted(spans.items())
    ]


def _repeats_in(journal: Journal, seen: set[tuple[str, int | None]]) -> list[int]:
    """Its outcomes and failed tool calls that an earlier file had. `seen` gains the others."""
    rows = journal.store.rows(
        "SELECT seq, run_id, step FROM entries WHERE kind = 'outcome' AND step IS NULL UNION ALL "
        "SELECT seq, run_id, step FROM entries WHERE kind = 'tool' AND status = 'error'"
    )
    repeats = [seq for seq, run_id, step in rows if (run_id, step) in seen]
    seen.update((run_id, step) for _, run_id, step in rows if run_id)
    return repeats


def _sums(journal: Journal, agent: str, repeats: str, end: str, start: str) -> list[float]:
    totals, span = totals_of(journal), {"agent": agent, "end": end, "start": start}
    span |= {"user": journal.user_id, "repeats": repeats}
    ((*added, rated, quality),) = journal.store.rows(
        "SELECT count(*), total(failed), count(cost_usd), total(cost_usd), total(tokens), "
        f"total(duration_ms), count(baseline), total(baseline) FROM {totals} AS t "
        f"WHERE {_SPAN}",
        span,
    )
    ((scored, unrated, gain),) = journal.store.rows(
        "SELECT count(*), total(baseline IS NULL), total(score - coalesce(baseline, 0)) "
        f"FROM scores CROSS JOIN {totals} AS t ON t.entry = outcome_entry WHERE {_SPAN}",
        span,
    )
    tool_errors = journal.store.value(
        "SELECT count(*) FROM entries AS e CROSS JOIN entries AS run ON run.id = e.run_id "
        "WHERE e.kind = 'tool' AND e.status = 'error' AND e.recorded_at <= :end "
        "AND e.recorded_at > :start AND run.name = :agent "
        f"AND (:user = '' OR e.facts ->> 'user' = :user) AND e.seq {_IS_NO_REPEAT}",
        span,
    )
    return [*added, rated + unrated, quality + gain, scored, tool_errors]


def _added(left: list[float], right: list[float]) -> list[float]:
    return [a + b for a, b in zip(left, right, strict=True)]


def _figures(sums: list[float]) -> Figures:
    runs, errors, priced, cost, tokens, duration, rated, quality, scored, tool_errors, usd = sums
    return Figures(
        int(runs),
        int(errors),
        round(cost, 12) if priced == runs else None,
        int(tokens),
        round(duration / runs) if runs else None,
        round(quality / rated, 4) if rated else None,
        int(scored),
        int(tool_errors),
        round(usd, 12),
    )


class Tallies:
    """Sums over the whole journal, kept up to date by reading only the entries that are new.

    They hold no text, so an erasure does not outdate them. Threads may share them. A run counts on
    the day that it started, ended or not.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reset()

    def by_day(
        self, journal: Journal, edges: Sequence[int], users: Iterable[str] = (SHARED,)
    ) -> list[Json]:
        """Each agent's figures between each two of `edges`, which are Unix times."""
        days: Sums = defaultdict(Counter)
        with self._lock:
            self._catch_up(journal)
            for user in users:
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
