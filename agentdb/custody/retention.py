"""Remove the trace payloads of old runs. What a run concluded, remembered and cost stays."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial

import msgspec

from agentdb.base.times import format_time
from agentdb.errors import AgentDBError
from agentdb.host import Host
from agentdb.host.settings import MemorySettings, Retention
from agentdb.journal import Journal, json_list
from agentdb.journal.kinds.runs import RunEntry
from agentdb.observe.exporters import append_runs
from agentdb.runs.record import family_of, forks_of

_PROGRESS = "retention"
_BATCH = 200  # runs that are exported and pruned together
_TRACES = (
    "SELECT seq FROM entries JOIN payloads USING (seq) WHERE run_id IN "
    "(SELECT value FROM json_each(?)) "
    "AND (step IS NOT NULL OR +kind IN ('model', 'pause', 'intent', 'change', 'surroundings'))"
)


class Pruning(msgspec.Struct):
    runs: int = 0
    payloads: int = 0
    memories: int = 0
    exported_to: str | None = None


class _Progress(msgspec.Struct):
    through: int = 0  # the last run entry that was looked at
    waiting: list[str] = []  # runs before it that had to stay


def prune_if_due(journal: Journal, host: Host) -> None:
    """At the end of a run. It looks only at what is new, and its failure is not the run's."""
    try:
        prune_traces(journal, host, journal.store.cached_as(_PROGRESS, _Progress))
    except AgentDBError as error:
        host.listener.notice(f"Old traces were not pruned: {error}")


def prune_traces(journal: Journal, host: Host, progress: _Progress | None = None) -> Pruning:
    settings, store, result = host.config.observability.retention, journal.store, Pruning()
    if settings.ttl_days is None and settings.max_entries is None:
        return result
    progress = progress or _Progress()
    cutoff, surplus = _limits(journal, settings)
    is_past = partial(_is_past, journal, cutoff=cutoff, surplus=surplus)
    fresh = _runs_past(journal, progress.through, cutoff, surplus)
    if journal.user is not None:
        own = set(journal.run_ids())
        fresh = {seq: run_id for seq, run_id in fresh.items() if run_id in own}
    doomed: dict[str, list[str]] = {}
    waiting: list[str] = []
    for run_id in [*progress.waiting, *fresh.values()][::-1]:  # a fork is newer than its ancestor
        family = family_of(journal, run_id)
        later_turns = _later_turns_shown_its_steps(journal, host, run_id) if is_past(run_id) else []
        if not all(map(is_past, [run_id, *later_turns])) or _is_needed(
            journal, [*family, *later_turns], doomed, is_past
        ):
            waiting.insert(0, run_id)
        elif store.value(f"{_TRACES} LIMIT 1", (json_list(family),)):
            doomed[run_id] = family
    families = list(doomed.values())  # newest first, so a kill never leaves a fork without its past
    for start in range(0, len(families), _BATCH):
        runs = [run_id for family in families[start : start + _BATCH] for run_id in family]
        if settings.export_enabled:
            day = format_time(journal.clock())[:10]
            path = host.path(settings.export_path) / f"traces-{day}.ndjson"
            append_runs(journal, host, runs, path)
            result.exported_to = str(path)
        with store.transaction():
            seqs = store.column(_TRACES, (json_list(runs),))
            result.payloads += journal.remove_payloads(seqs, "pruned")
        result.runs += len(runs)
    if fresh or doomed:
        if journal.user is None:
            store.cache(_PROGRESS, _Progress(max(fresh, default=progress.through), waiting))
        store.release_free_pages()
    return result


def _limits(journal: Journal, settings: Retention) -> tuple[str, int]:
    """The time before which runs are too old, and the last run entry beyond the count."""
    cutoff, surplus = "", 0
    if settings.ttl_days is not None:
        cutoff = format_time(journal.clock() - timedelta(min(settings.ttl_days, 365_000)))
    if settings.max_entries is not None:
        surplus = journal.store.value(
            "SELECT seq FROM entries WHERE kind = 'run' AND facts ->> 'parent_run' IS NULL "
            "ORDER BY seq DESC LIMIT 1 OFFSET ?",
            (settings.max_entries,),
        )
    return cutoff, surplus or 0


def _runs_past(journal: Journal, after: int, cutoff: str, surplus: int) -> dict[int, str]:
    """Top-level runs that began before either limit. Time only grows, so it can stop early."""
    runs: dict[int, str] = {}
    while rows := journal.store.rows(
        "SELECT seq, id, recorded_at FROM entries WHERE kind = 'run' AND seq > ? "
        "AND facts ->> 'parent_run' IS NULL ORDER BY seq LIMIT ?",
        (after, _BATCH),
    ):
        for after, id, began in rows:
            if after > surplus and began >= cutoff:
                return runs
            runs[after] = id
    return runs


def _is_past(journal: Journal, run_id: str, cutoff: str, surplus: int) -> bool:
    sql = "SELECT ended_at < ? OR (ended_at IS NOT NULL AND entry <= ?) FROM runs WHERE id = ?"
    return bool(journal.store.value(sql, (cutoff, surplus, run_id)))


def _later_turns_shown_its_steps(journal: Journal, host: Host, run_id: str) -> list[str]:
    """A replay of those reads its tool results. Only turns whose history reached it can be such."""
    opening = journal.with_id(run_id, RunEntry)
    if not (opening and opening.body and opening.body.conversation):
        return []
    reach = 2 * max(host.config.memory.history_messages, MemorySettings().history_messages)
    return journal.store.column(
        "SELECT DISTINCT recall.run_id FROM (SELECT entry FROM memory_versions WHERE "
        "user_id = ?5 AND tier = 'message' AND namespace = ?1 AND position > ?2 "
        "ORDER BY position LIMIT ?3) "
        "CROSS JOIN entries AS message ON message.seq = entry "
        "CROSS JOIN entries AS recall ON recall.run_id = message.run_id AND recall.step = 1 "
        "CROSS JOIN json_each(recall.facts, '$.reads') "
        "CROSS JOIN entries AS shown ON shown.seq = value "
        "WHERE shown.run_id = ?4 AND shown.step IS NOT NULL",
        (opening.body.conversation, opening.seq, reach, run_id, opening.user),
    )


def _is_needed(
    journal: Journal,
    family: list[str],
    doomed: dict[str, list[str]],
    is_past: Callable[[str], bool],
) -> bool:
    """A fork that stays needs the steps that it inherits, even if it has none of its own."""
    forks = [str(fork.id) for member in family for fork in forks_of(journal, member)]
    for fork in forks:
        forks += [str(later.id) for later in forks_of(journal, fork)]
        if fork not in doomed and (
            not is_past(fork) or journal.store.value(f"{_TRACES} LIMIT 1", (json_list([fork]),))
        ):
            return True
    return False
