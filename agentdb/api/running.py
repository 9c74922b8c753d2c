"""Start, resume and fork runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from agentdb.api.base import PathLike
from agentdb.api.knowledge import Knowledge, as_list, real_path
from agentdb.base.records import Json
from agentdb.errors import NotFoundError
from agentdb.removal.copies import note_copies

if TYPE_CHECKING:
    from agentdb.agents.registry import Agent
    from agentdb.engine.runner import Runner
    from agentdb.engine.session import Group
    from agentdb.runs.payloads import Mode
    from agentdb.runs.record import RunRecord
    from agentdb.runs.result import RunResult
    from agentdb.tools.grants import Grants
    from agentdb.tools.sources import Source


class Authority(TypedDict, total=False):
    """What the host allows. The file never supplies any of it, so give it again on resume."""

    provider: str | None
    model: str | None
    tools: Sequence[Callable[..., Any]]
    grants: "Sequence[str] | Grants | None"  # None denies every protected tool, without asking
    on_denied: Literal["ask", "deny", "pause"]
    on_unknown: Literal["ask", "retry", "skip"]
    budget_usd: float | None
    budget_tokens: int | None
    budget_turns: int | None


def existing(sources: Sequence[PathLike]) -> list[Path]:
    paths = list(map(real_path, sources))
    if missing := next((path for path in paths if not path.exists()), None):
        raise NotFoundError(f"The source {missing} does not exist.")
    return paths


class Running(Knowledge):
    def run(
        self,
        task: str,
        *,
        agent: str | None = None,
        sources: "Sequence[PathLike | Source]" = (),
        mode: "Mode" = "standard",
        stage: str | None = None,
        conversation: str | None = None,
        memory: bool = True,
        correlation_id: str | None = None,
        **authority: Unpack[Authority],
    ) -> "RunResult":
        """Run a task. A run that fails or pauses is returned with that status, not raised.

        Paths in `sources` are indexed first, and the run searches only there.
        """
        from agentdb.runs.payloads import Start
        from agentdb.tools.sources import Source

        accept = self._host.accept_text
        start = Start(
            accept(task, "task"),
            conversation=conversation and accept(conversation, "conversation's id"),
            correlation_id=correlation_id and accept(correlation_id, "correlation id"),
        )
        paths = existing([s for s in as_list(sources) if not isinstance(s, Source)])
        with self._runner(
            authority, [s for s in as_list(sources) if isinstance(s, Source)]
        ) as runner:
            live = runner.prepare(self._choose_agent(agent, start.task, stage), mode)
            return runner.start(
                live, start, mode, memory=memory, scope=self._scope(paths, memory=memory)
            )

    async def arun(self, task: str, **options: Any) -> "RunResult":
        """`run`, on a thread."""
        import asyncio

        return await asyncio.to_thread(self.run, task, **options)

    def resume(
        self, run: str, *, sources: "Sequence[Source]" = (), **authority: Unpack[Authority]
    ) -> "RunResult":
        """Go on from where the record ends.

        A failed run is forked just before its failure. Resuming it again follows that fork.
        """
        with self._runner(authority, sources) as runner:
            return runner.resume(self._journal.resolve_run(run))

    def fork(
        self,
        run: str,
        at: int,
        *,
        instruction: str | None = None,
        result: str | None = None,
        current: bool = False,
        sources: "Sequence[Source]" = (),
        **authority: Unpack[Authority],
    ) -> "RunResult":
        """A new run that inherits the steps before `at`. `result` replaces that step's result.

        current: from `at` on, use today's prompt and tools in place of the recorded ones.
        """
        with self._runner(authority, sources) as runner:
            run_id = self._journal.resolve_run(run)
            return runner.fork(run_id, at, instruction, result, current=current)

    def export(self, run: str, folder: PathLike) -> list[Path]:
        """Write finding.yaml, worklog.yaml and sources.json."""
        from agentdb.export.finding import export_run

        files = export_run(self._journal, self._host, self._journal.resolve_run(run), Path(folder))
        note_copies(self._journal, files)
        return files

    def publish(self, run: str) -> Json:
        """Send the finding to the endpoint that the config names, and move it to `in_review`."""
        from agentdb.export.publishing import publish_run

        with self._writing():
            return publish_run(self._journal, self._host, self._journal.resolve_run(run))

    def _scope(self, sources: Sequence[PathLike], *, memory: bool = True) -> list[str]:
        """Bring the sources and the project's memory up to date. Returns where runs may search."""
        from agentdb.documents.indexer import scope_of
        from agentdb.memory.project import refresh_project

        if paths := existing(sources):
            self._host.listener.info(self.index(paths).summary)
        if memory:
            refresh_project(self._parts.shelf, self.memory.project, self.graph)
        return scope_of(paths, self._host.root)

    @contextmanager
    def _runner(
        self, authority: Authority, sources: "Sequence[Source]", group: "Group | None" = None
    ) -> Iterator["Runner"]:
        from agentdb.engine.runner import Runner
        from agentdb.engine.session import Options, Session
        from agentdb.export.exporters import export_ended
        from agentdb.observe.alerts import judge_run
        from agentdb.removal.retention import prune_if_due

        def on_end(record: "RunRecord") -> None:
            judge_run(self._journal, self._host, record)
            export_ended(self._journal, self._host, record)

        session = Session(self._parts, Options(sources=sources, **authority), group)
        try:
            with self._writing():
                yield Runner(session, on_end)
                prune_if_due(self._journal, self._host)
        finally:
            session.close()

    def _choose_agent(self, name: str | None, task: str, stage: str | None) -> "Agent":
        from agentdb.agents.detection import rank_agents
        from agentdb.agents.registry import DEFAULT_AGENT, all_agents, find_agent

        if name is None:
            best = rank_agents(all_agents(self._host), task, stage, self._host.root)[0]
            name = best.agent if best.score else DEFAULT_AGENT
            self._host.listener.info(f"Agent: {name} ({', '.join(best.reasons) or 'the default'})")
        return find_agent(self._host, name)
