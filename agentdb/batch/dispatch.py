"""Run a batch or a suite here or on a Dask cluster. Dask is imported only for the latter."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from agentdb.batch.local import BatchInterrupted, BatchResult, Common, load_batch, run_here
from agentdb.batch.tasks import Tasks
from agentdb.core import Core
from agentdb.errors import UsageError
from agentdb.evals.evaluation import Trials, grade_here
from agentdb.evals.grading import Grade
from agentdb.evals.suite import Suite
from agentdb.host.extras import require_extra
from agentdb.host.options import RunOptions, check_options
from agentdb.memory.knowledge import existing_paths

_JOBS = 4


def run_batch(
    core: Core,
    tasks: Tasks,
    name: str | None,
    common: Common,
    sources: Sequence[str | os.PathLike[str]],
    jobs: int | None,
    scheduler: str | None,
) -> BatchResult:
    check_options(common.options)
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise UsageError(f"jobs must be a whole number of at least 1, not {jobs!r}.")
    if scheduler:
        _require_fit_for_a_cluster(common.options)
    name = name or (Path(tasks).stem if isinstance(tasks, str | os.PathLike) else "tasks")
    # The budgets are for all runs together, and nobody is there to be asked.
    own: Any = {n: value for n, value in common.options.items() if not n.startswith("budget_")}
    with core.writing(), ExitStack() as locks:
        batch = load_batch(core, tasks, name, common.options, locks)
        scope = core.knowledge.refresh(existing_paths(sources), memory=common.memory is not False)
        common = common._replace(options=RunOptions(on_denied="deny") | own, scope=scope)
        try:
            if scheduler and batch.left:
                from agentdb.batch.cluster import RemoteBatch, connected

                with connected(core.shared, scheduler, name) as cluster:
                    RemoteBatch(batch, common, cluster).run(jobs)
            else:
                run_here(batch, common, jobs or _JOBS)
        except KeyboardInterrupt:
            raise BatchInterrupted(batch.result()) from None
    return batch.result()


def grade_suite(
    core: Core, trials: Trials, scheduler: str | None, suite: Suite, scope: Sequence[str]
) -> list[Grade]:
    if not scheduler:
        return grade_here(core, trials, suite, scope)
    _require_fit_for_a_cluster(trials.options)
    from agentdb.batch.cluster import connected, grade_remotely

    with connected(core, scheduler, f"{trials.agent} on {suite.name}") as cluster:
        return grade_remotely(cluster, core.host.listener, trials, suite, scope)


def _require_fit_for_a_cluster(options: RunOptions) -> None:
    require_extra("dask")
    if options.get("grants"):
        raise UsageError("A worker has its own grants: set AGENTDB_GRANTS=TOOL,TOOL where it runs.")
