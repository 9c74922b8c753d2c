"""Give a `Runner` its session, and do what follows each run: alerts, exports and pruning."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentdb.engine.runner import Runner
from agentdb.engine.session import Session
from agentdb.export.exporters import export_ended
from agentdb.observe.alerts import judge_run
from agentdb.removal.retention import prune_if_due
from agentdb.runs.record import RunRecord


@contextmanager
def runner_for(session: Session) -> Iterator[Runner]:
    core = session.core

    def on_end(record: RunRecord) -> None:
        judge_run(core.journal, core.host, record)
        export_ended(core.journal, core.host, record)

    with core.writing(embed=True):
        yield Runner(session, on_end)
        prune_if_due(core.journal, core.host)
