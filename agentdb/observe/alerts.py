"""Judge a run against its agent's stored runs, and record what stands out."""

from datetime import timedelta

from agentdb.base.records import Json
from agentdb.base.times import format_time
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import AlertEntry, AlertFacts
from agentdb.journal.users import entries_of_user
from agentdb.runs.record import RunRecord

_HISTORY = 1000  # the latest runs that a mean is taken over
_EARLIER = f"run_totals WHERE agent = ? AND entry != ? ORDER BY ended_at DESC LIMIT {_HISTORY}"
_ENDINGS = "SELECT seq FROM entries WHERE kind = 'outcome' AND step IS NULL"
_WORDING = {
    "cost": "cost ${value:.4g}, against a mean of ${expected:.4g}",
    "quality": "quality {value:.2f}, against a mean of {expected:.2f}",
    "burst": "{value} runs in a minute, over the limit of {expected}",
}


def judge_run(journal: Journal, host: Host, record: RunRecord) -> None:
    """Alert on a run's cost, rate or quality. Evals, batches and child runs may come in bursts."""
    store, limits = journal.store, host.config.observability.alerts
    if record.facts.trial:
        return
    ((entry, cost, baseline),) = store.rows(
        "SELECT entry, cost_usd, baseline FROM entries JOIN run_totals ON entry = seq "
        "WHERE run_id = ? AND step IS NULL",
        (record.id,),
    )
    if cost and cost >= limits.cost_floor_usd:
        mean = store.value(
            f"SELECT avg(cost_usd) FROM (SELECT cost_usd FROM {_EARLIER})", (record.agent, entry)
        )
        if mean and cost > limits.cost_threshold * mean:
            _record_alert(journal, host, record, "cost", cost, mean)
    minute_ago = format_time(journal.clock() - timedelta(minutes=1))
    is_alone = not (record.facts.parent_run or record.start.digest)
    if is_alone and _may_be_a_burst(journal, host, record, minute_ago):
        recent = store.value(
            "SELECT count(*) FROM (SELECT 1 FROM run_totals JOIN entries AS ending ON ending.seq = "
            "entry "
            "JOIN entries AS run ON run.id = ending.run_id WHERE agent = ? AND ended_at > ? AND "
            "run.facts ->> 'parent_run' IS NULL AND run.facts ->> 'trial' IS NULL "
            "AND coalesce(run.facts ->> 'user', '') = ? LIMIT ?)",
            (
                record.agent,
                minute_ago,
                record.opening.user,  # many users at once are no loop that has run away
                limits.burst_threshold + 1,
            ),
        )
        if recent > limits.burst_threshold:
            _record_alert(journal, host, record, "burst", recent, limits.burst_threshold)
    if baseline is not None:  # a run that has just ended has no score yet
        judge_quality(journal, host, record, entry)


def _may_be_a_burst(journal: Journal, host: Host, record: RunRecord, since: str) -> bool:
    """A look at one index, since counting would slow every run of a busy service."""
    user, most = record.opening.user, host.config.observability.alerts.burst_threshold
    endings = entries_of_user("outcome", "?1") if user else _ENDINGS
    nth_latest = f"{endings} ORDER BY seq DESC LIMIT 1 OFFSET ?2"
    sql = f"SELECT recorded_at FROM entries WHERE seq = ({nth_latest})"
    is_busy = (journal.store.value(sql, (user, most)) or "") > since
    return is_busy and not _is_cooling_down(journal, host, record, "burst")


def _is_cooling_down(journal: Journal, host: Host, record: RunRecord, kind: str) -> bool:
    quiet = timedelta(minutes=min(host.config.observability.alerts.cooldown_minutes, 10**8))
    last = journal.store.value(
        "SELECT recorded_at FROM alerts WHERE agent = ? AND kind = ? ORDER BY entry DESC LIMIT 1",
        (record.agent, kind),
    )
    return bool(last and last > format_time(journal.clock() - quiet))


def judge_quality(journal: Journal, host: Host, record: RunRecord, outcome: int) -> None:
    """Alert if a run's quality is far below its agent's mean, at its end or when it is scored."""
    store = journal.store
    if (quality := store.value("SELECT quality FROM runs WHERE id = ?", (record.id,))) is None:
        return
    mean = store.value(
        "SELECT avg(coalesce((SELECT score FROM scores WHERE run_id = e.run_id), baseline)) "
        f"FROM (SELECT entry, baseline FROM {_EARLIER}) AS earlier "
        "JOIN entries AS e ON e.seq = earlier.entry",
        (record.agent, outcome),
    )
    if (
        mean is not None
        and round(mean - quality, 9) > host.config.observability.alerts.quality_drop
    ):
        _record_alert(journal, host, record, "quality", quality, mean)


def list_alerts(journal: Journal, agent: str | None, limit: int) -> list[Json]:
    rows = journal.store.records(
        "SELECT * FROM alerts WHERE (?1 IS NULL OR agent = ?1) "
        f"AND (?3 = '' OR entry IN ({entries_of_user('alert', '?3')})) "
        "ORDER BY entry DESC LIMIT ?2",
        (agent, limit, journal.user_id),
    )
    return [row | {"message": _WORDING[row["kind"]].format_map(row)} for row in rows]


def _record_alert(
    journal: Journal, host: Host, record: RunRecord, kind: str, value: float, expected: float
) -> None:
    facts = AlertFacts(value, expected)
    with journal.store.transaction():
        if _is_cooling_down(journal, host, record, kind):
            return
        journal.append(AlertEntry(run_id=record.id, name=record.agent, status=kind, facts=facts))
    host.listener.notice(
        f"Alert for {record.agent}: {_WORDING[kind].format(value=value, expected=expected)}."
    )
