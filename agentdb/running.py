"""Give a `Runner` its session, and do what follows each run: alerts, exports and pruning."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from agentdb.core import Core
from agentdb.engine.runner import Runner
from agentdb.engine.session import Group, Session
from agentdb.export.exporters import export_ended
from agentdb.host.authority import Authority
from agentdb.observe.alerts import judge_run
from agentdb.removal.retention import prune_if_due
from agentdb.runs.record import RunRecord
from agentdb.tools.sources import Source


@contextmanager
def runner_for(
    core: Core, authority: Authority, sources: Sequence[Source] = (), group: Group | None = None
) -> Iterator[Runner]:
    def on_end(record: RunRecord) -> None:
        judge_run(core.journal, core.host, record)
        export_ended(core.journal, core.host, record)

    with closing(Session(core, authority, sources, group)) as session, core.writing(embed=True):
        yield Runner(session, on_end)
        prune_if_due(core.journal, core.host)
