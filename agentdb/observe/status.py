"""Each agent's figures over the last hour, day and week, and over all time."""

from collections.abc import Iterable
from datetime import timedelta
from itertools import accumulate, pairwise

import msgspec

from agentdb.base.times import format_time
from agentdb.journal import Journal
from agentdb.journal.users import entries_of_user

_WINDOWS = {"1h": timedelta(hours=1), "24h": timedelta(days=1), "7d": timedelta(days=7)}
_SPAN = "agent = :agent AND ended_at <= :end AND ended_at > :start"


class Figures(msgspec.Struct, frozen=True):
    runs: int  # that have ended
    errors: int
    cost_usd: float | None  # None if some run's is unknown
    tokens: int
    latency_ms: int | None  # the mean
    quality: float | None  # the mean, of the runs that have one
    scored: int  # runs whose quality is their own score, and not the agent's baseline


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


def status_of(journals: Iterable[Journal], only: str | None) -> list[AgentStatus]:
    """Each run is read once: the windows are added up from spans that do not overlap."""
    spans: dict[str, list[list[float]]] = {}
    for journal in journals:
        borders = ["9999", *(format_time(journal.clock() - s) for s in _WINDOWS.values()), ""]
        for agent in (name for name in agents_with_runs(journal) if only in (None, name)):
            own = [_sums(journal, agent, *span) for span in pairwise(borders)]
            spans[agent] = list(map(_added, spans[agent], own)) if agent in spans else own
    return [
        AgentStatus(
            agent,
            dict(zip([*_WINDOWS, "all"], map(_figures, accumulate(sums, _added)), strict=True)),
        )
        for agent, sums in sorted(spans.items())
    ]


def _sums(journal: Journal, agent: str, end: str, start: str) -> list[float]:
    totals, span = totals_of(journal), {"agent": agent, "end": end, "start": start}
    span["user"] = journal.user_id
    ((*added, rated, quality),) = journal.store.rows(
        "SELECT count(*), total(failed), count(cost_usd), total(cost_usd), total(tokens), "
        f"total(duration_ms), count(baseline), total(baseline) FROM {totals} WHERE {_SPAN}",
        span,
    )
    ((scored, unrated, gain),) = journal.store.rows(
        "SELECT count(*), total(baseline IS NULL), total(score - coalesce(baseline, 0)) "
        f"FROM scores CROSS JOIN {totals} AS t ON t.entry = outcome_entry WHERE {_SPAN}",
        span,
    )
    return [*added, rated + unrated, quality + gain, scored]


def _added(left: list[float], right: list[float]) -> list[float]:
    return [a + b for a, b in zip(left, right, strict=True)]


def _figures(sums: list[float]) -> Figures:
    runs, errors, priced, cost, tokens, duration, rated, quality, scored = sums
    return Figures(
        int(runs),
        int(errors),
        round(cost, 12) if priced == runs else None,
        int(tokens),
        round(duration / runs) if runs else None,
        round(quality / rated, 4) if rated else None,
        int(scored),
    )
