"""The half of a run that touches the world. A replay has none."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from agentdb.agents.registry import Agent
from agentdb.base.passages import Passage
from agentdb.base.records import Json, ToolCall
from agentdb.engine.model_step import ModelStep
from agentdb.engine.recall_step import own_scope, recall_for
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.engine.tool_step import ToolStep
from agentdb.engine.transcript import Transcript
from agentdb.journal.steps import Outcome
from agentdb.memory.recall import Scope
from agentdb.providers.router import Router
from agentdb.runs.payloads import ChildOutput, ModelOutput, Plan, Recalled, ToolOutput
from agentdb.runs.stops import Paused
from agentdb.tools.definition import Tool
from agentdb.tools.sources import Admission, Evidence

# Runs a child to its end: the parent, the child's number within its step, its agent and task.
StartChild = Callable[[Run, int, str, str], ChildOutput]

_MAX_SHOWN_CHARS = 40_000
_EXPLOIT_BELOW = 0.4


class Live:
    def __init__(self, session: Session, agent: Agent) -> None:
        self.session = session
        self.agent = agent
        self.parts = session.parts
        self.tools: dict[str, Tool] = {}
        self.run: Run  # the runner sets these two before any tool is called
        self.start_child: StartChild

    @property
    def router(self) -> Router:
        return self.session.router(self.agent.model)

    def scope(self, run: Run) -> Scope:
        return own_scope(run)

    def namespace(self, wanted: str) -> str:
        """Where the run's writes to memory go. A trial has scratch space that ends with it."""
        return f"trial {self.run.record.id} {wanted}" if self.run.record.is_trial else wanted

    def recall(self, run: Run) -> Outcome[Recalled]:
        return recall_for(self.parts, run)

    def ask(self, run: Run, transcript: Transcript, stream: bool) -> Outcome[ModelOutput]:
        self.session.stop_if_interrupted()
        is_child = "parent_run" in run.record.opening.facts
        return ModelStep(self.session, self.router, run, transcript, stream and not is_child).take()

    def is_atomic(self, name: str) -> bool:
        return name in self.tools and self.tools[name].atomic

    def use_tool(
        self, run: Run, call: ToolCall, offered: Sequence[str], asked_by: int | None
    ) -> Outcome[ToolOutput]:
        self.session.stop_if_interrupted()
        # A token is about four characters, so this keeps a result to a quarter of the window.
        step = ToolStep(
            self.session, run, call, min(_MAX_SHOWN_CHARS, self.router.window or _MAX_SHOWN_CHARS)
        )
        tool = self.tools.get(call.name) if call.name in offered else None
        if run.start.result is not None and run.steps.next == run.record.opening.facts["fork_at"]:
            outcome = step.outcome("replaced", run.start.result, tool.name if tool else None)
        elif tool is None:
            message = f'There is no tool "{call.name}" here. Tools: {", ".join(offered) or "none"}.'
            outcome = step.outcome("error", message, None)
        else:
            outcome = step.take(tool, partial(self._admit_from_source, run, tool))
        outcome.facts.update({} if asked_by is None else {"asked_by": asked_by})
        return outcome

    def approve(self, run: Run, plan: Plan) -> bool:
        """Resuming a run that paused to show its plan is the approval."""
        if any(event.facts.get("reason") == "plan" for event in run.record.events):
            return True
        cost = "an unknown cost" if plan.cost_usd is None else f"${plan.cost_usd:.4f}"
        lines = [f"  {number}. {question}" for number, question in enumerate(plan.questions, 1)]
        estimate = f"Estimate: {plan.calls} model calls, {plan.tokens:,} tokens, {cost}."
        raise Paused("plan", "\n".join(["The plan:", *lines, estimate]), plan=plan)

    def children(self, run: Run, tasks: Sequence[str]) -> Outcome[list[ChildOutput]]:
        start = partial(self.start_child, run)
        with ThreadPoolExecutor(len(tasks)) as pool:
            try:
                futures = [pool.submit(start, n, run.record.agent, t) for n, t in enumerate(tasks)]
                outputs = [future.result() for future in futures]
            except KeyboardInterrupt:
                self.session.interrupted.set()
                raise
        reads = {
            reading.entry for output in outputs for reading in output.readings if reading.entry
        }
        return Outcome(outputs, facts={"reads": sorted(reads)})

    def admission(self, run: Run) -> Admission:
        settings, left = self.session.host.config.admission, self.session.budget.share_left
        calls = (entry.facts for entry in reversed(run.steps.record) if entry.kind == "model")
        if (window := self.router.window) and (last := next(calls, None)):
            usage = last["attempts"][-1]["usage"]
            left = min(left, 1 - (usage["input_tokens"] + usage["output_tokens"]) / window)
        task = run.start.original_task or run.start.task
        exploit = settings.exploit or left <= _EXPLOIT_BELOW
        return Admission(self.parts.models.scorer, task, settings.tokens, exploit)

    def _admit_from_source(self, run: Run, tool: Tool, arguments: Json, result: Any) -> Any:
        source = next((s for s in self.session.options.sources if tool in s.tools), None)
        if source is None or not isinstance(result, list | tuple):
            return result
        prefix = f"{source.name}/{run.steps.next}"
        passages = [
            item if isinstance(item, Passage) else Passage(f"{prefix}.{number}", 1, str(item))
            for number, item in enumerate(result, 1)
        ]
        texts = (
            value
            for value in (arguments.get("query"), *arguments.values())
            if isinstance(value, str)
        )
        found = [Evidence(passage, passage) for passage in passages]
        return self.admission(run).admit(
            next(texts, run.start.task), found, source.floor, ranked=False
        )
