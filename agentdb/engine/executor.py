"""Take the steps that touch the world: recall, model calls, tool calls and child runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from agentdb.agents.setup import LoadedAgent
from agentdb.base.records import ToolCall
from agentdb.engine.model_step import ModelCall
from agentdb.engine.recall_step import recall_for
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.engine.steps import Done
from agentdb.engine.tool_step import ToolUse
from agentdb.engine.transcript import Transcript
from agentdb.journal.kinds.steps import ChildOutput, ModelEntry, ReadingFacts
from agentdb.tools.caller import Caller
from agentdb.tools.definition import Tool
from agentdb.tools.sources import Admission

# Runs a child to its end, given its parent, its number within the step, its agent and its task.
StartChild = Callable[[Run, int, str, str], ChildOutput]

_MAX_SHOWN_CHARS = 40_000
_EXPLOIT_BELOW = 0.4


class LiveExecutor:
    def __init__(self, session: Session, agent: LoadedAgent, start_child: StartChild) -> None:
        self._session = session
        self._agent = agent
        self._start_child = start_child
        self._router = session.router(agent.definition.model)

    def recall(self, run: Run) -> Done:
        return recall_for(run)

    def ask(self, run: Run, transcript: Transcript, stream: bool) -> Done:
        self._session.stop_if_interrupted()
        streams = stream and not run.record.facts.parent_run
        return ModelCall(self._session, self._router, run, transcript, streams).take()

    def tool(self, name: str) -> Tool | None:
        return self._agent.tools.get(name)

    def use_tool(self, run: Run, call: ToolCall, offered: Sequence[str]) -> Done:
        self._session.stop_if_interrupted()
        # A token is about four characters, so this keeps a result to a quarter of the window.
        max_shown = min(_MAX_SHOWN_CHARS, self._router.window or _MAX_SHOWN_CHARS)
        tool = self.tool(call.name) if call.name in offered else None
        use = ToolUse(self._session, run, call, tool.name if tool else None, max_shown)
        if run.start.result is not None and run.steps.next == run.record.facts.fork_at:
            return use.done("replaced", run.start.result)
        if tool is None:
            tools = ", ".join(offered) or "none"
            return use.done("error", f'There is no tool "{call.name}" here. Tools: {tools}.')
        caller = Caller(
            run.core.knowledge,
            run.record.opening,
            run.setup,
            partial(self._admission, run),
            partial(self._start_child, run, 0),
        )
        return use.take(
            tool, caller, next((s for s in self._agent.sources if tool in s.tools), None)
        )

    def children(self, run: Run, tasks: Sequence[str]) -> Done:
        start = partial(self._start_child, run)
        with ThreadPoolExecutor(len(tasks)) as pool:
            try:
                futures = [pool.submit(start, n, run.record.agent, t) for n, t in enumerate(tasks)]
                outputs = [future.result() for future in futures]
            except KeyboardInterrupt:
                self._session.interrupted.set()
                raise
        reads = {reading.entry for child in outputs for reading in child.readings if reading.entry}
        return Done(outputs, ReadingFacts(reads=tuple(sorted(reads))))

    def _admission(self, run: Run) -> Admission:
        settings, left = self._session.host.config.admission, self._session.budget.share_left
        calls = (entry for entry in reversed(run.steps.record) if isinstance(entry, ModelEntry))
        if (window := self._router.window) and (last := next(calls, None)):
            left = min(left, 1 - last.facts.attempts[-1].usage.total / window)
        task = run.start.original_task or run.start.task
        exploit = settings.exploit or left <= _EXPLOIT_BELOW
        return Admission(run.core.knowledge.models.scorer, task, settings.tokens, exploit)
