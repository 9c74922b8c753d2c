"""Take the calls of one reply: in turn, side by side, or as far as their approvals allow."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

from agentdb.agents.setup import LoadedAgent
from agentdb.base.records import Attached
from agentdb.engine.run import Run, ToolRequest
from agentdb.engine.session import Session
from agentdb.engine.side_by_side import side_by_side
from agentdb.engine.tool_step import ToolUse
from agentdb.journal.kinds.steps import ChildOutput, ModelEntry, ToolEntry
from agentdb.redact import Source
from agentdb.runs.stops import Paused, first_of
from agentdb.tools.caller import Caller
from agentdb.tools.definition import Tool
from agentdb.tools.sources import Admission

# Runs a child to its end, given its parent, its number within the step, its agent, its task and
# its attachments.
StartChild = Callable[[Run, int, str, str, tuple[Attached, ...]], ChildOutput]

_MAX_SHOWN_CHARS = 40_000
_EXPLOIT_BELOW = 0.4


class ToolCalls:
    def __init__(
        self, session: Session, agent: LoadedAgent, run: Run, start_child: StartChild
    ) -> None:
        self._session = session
        self._agent = agent
        self._run = run
        self._steps = run.steps
        self._start_child = start_child
        self._window = session.router(agent.definition.model).window

    def take_first(self, requests: Sequence[ToolRequest]) -> ToolEntry:
        """The step of the first request. Later ones may be taken meanwhile, for their turn."""
        waiting = [request for request in requests if not self._steps.has(request.step)]
        together = list(takewhile(self._runs_beside_others, waiting))
        try:
            if len(together) < 2:
                return self._take_in_turn(waiting[0])
            most = self._session.host.config.limits.parallel_tools
            side_by_side(
                [partial(self._take_ahead, r) for r in together], self._session.cancel, most
            )
            return self._steps.recorded(ToolEntry, requests[0].input)
        except Paused as pause:
            if pause.facts.reason not in ("approval", "unknown_outcome"):
                raise
            raise first_of([pause, *self._settle(waiting[max(len(together), 1) :])]) from None

    def _take_in_turn(self, request: ToolRequest) -> ToolEntry:
        use = self._use(request)
        atomic = bool(use.tool and use.tool.atomic)
        if atomic:  # the caller's code must not be waited for inside a transaction
            use.announce()
        entry = self._steps.step(
            ToolEntry, request.input, use.take, atomic=atomic, repeatable=use.is_safe_to_repeat
        )
        use.report(entry)
        return entry

    def _take_ahead(self, request: ToolRequest) -> None:
        use = self._use(request)
        use.report(
            self._steps.take_ahead(
                request.step, ToolEntry, request.input, use.take, use.is_safe_to_repeat
            )
        )

    def _settle(self, later: Sequence[ToolRequest]) -> list[Paused]:
        """Before a pause: carry out the verdicts on later calls, and list those that need one.

        An approval lasts only as long as this process, so it cannot wait for its call's turn.
        """
        pauses = []
        for request in later:
            use = self._use(request)
            try:
                if use.has_verdict:
                    self._take_ahead(request)
                else:
                    use.pause_if_it_needs_approval()
            except Paused as pause:
                pauses.append(pause)
        return pauses

    def _tool(self, request: ToolRequest) -> Tool | None:
        name = request.call.name
        return self._agent.tools.get(name) if name in request.offered else None

    def _runs_beside_others(self, request: ToolRequest) -> bool:
        tool = self._tool(request)
        return tool is not None and self._agent.runs_beside_others(tool)

    def _use(self, request: ToolRequest) -> ToolUse:
        run, tool = self._run, self._tool(request)
        caller = Caller(
            run.core.knowledge,
            run.record.opening,
            run.setup,
            self._admission,
            lambda agent, task: self._start_child(run, 0, agent, task, ()),
            self._session.cancel,
            getattr(self._agent.definition, "folder", None),
            run.vault,
            _source_of(tool, request),
        )
        source = next((s for s in self._agent.sources if tool in s.tools), None)
        # A token is about four characters, so this keeps a result to a quarter of the window.
        max_shown = min(_MAX_SHOWN_CHARS, self._window or _MAX_SHOWN_CHARS)
        return ToolUse(self._session, run, request, tool, caller, source, max_shown)

    def _admission(self) -> Admission:
        run, settings = self._run, self._session.host.config.admission
        left = self._session.budget.share_left
        calls = (entry for entry in reversed(run.steps.record) if isinstance(entry, ModelEntry))
        if self._window and (last := next(calls, None)):
            left = min(left, 1 - last.facts.attempts[-1].usage.total / self._window)
        task = run.start.original_task or run.start.task
        exploit = settings.exploit or left <= _EXPLOIT_BELOW
        return Admission(run.core.knowledge.models.scorer_for(task), task, settings.tokens, exploit)


def _source_of(tool: Tool | None, request: ToolRequest) -> Source:
    if not (tool and tool.in_workspace):
        return Source.GIVEN
    # A handler gets a file as it is, since it may write it somewhere else.
    return Source.DOCUMENT if request.asked_by is None else Source.WORKSPACE
