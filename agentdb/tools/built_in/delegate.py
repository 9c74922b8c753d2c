"""The `delegate` tool: a child run with its parent's budget and no more than its grants."""

from agentdb.agents.registry import agent_folders
from agentdb.base.words import content_words
from agentdb.engine.live import Live
from agentdb.runs.payloads import Scored
from agentdb.tools.definition import Tool, ToolError, tool
from agentdb.tools.sources import Found

_ECHO_OVERLAP = 0.9


def delegate_tool(live: Live) -> Tool:
    host = live.session.host

    def delegate(agent: str, task: str) -> Found:
        limit = host.config.limits.delegation_depth
        if live.run.record.opening.facts.get("depth", 0) >= limit:
            raise ToolError(f"Refused: delegation may go {limit} deep (limits.delegationDepth).")
        doubt, scores = _judge(live, task)
        if doubt and host.config.admission.off_task_delegation == "refuse":
            raise ToolError(f"Refused: that task {doubt}.")
        if doubt:
            host.listener.notice(f"The task delegated to {agent} {doubt}.")
        child = live.start_child(live.run, 0, agent, task)
        if child.answer is None:
            raise ToolError(f"{agent} failed: {child.error}")
        warning = f"\n\n(Warning: the task that you delegated {doubt}.)" if doubt else ""
        return Found(child.answer + warning, readings=child.readings, scores=scores)

    agents = ", ".join(agent_folders(host.root))
    delegate.__doc__ = (
        f"Give one part of your task to an agent, and get its answer. Agents: {agents}."
    )
    # After a crash the child is found again by its id, and resumed.
    return tool(idempotent=True)(delegate)


def _judge(live: Live, task: str) -> tuple[str | None, list[Scored]]:
    start, scorer = live.run.start, live.parts.models.scorer
    words, own = set(content_words(task)), set(content_words(start.task))
    echoes = len(words & own) >= _ECHO_OVERLAP * len(words | own)
    doubt = "only echoes the run's own" if echoes else None
    if scorer is None:
        return doubt, []
    (similarity,) = scorer.similarity(start.task, [task])
    (entailment,) = (
        scorer.entailment(start.original_task, [task]) if start.original_task else [similarity]
    )
    if not (doubt or scorer.should_proceed(entailment)):
        doubt = "seems to be off the run's original task"
    return doubt, [Scored("delegated task", similarity, entailment, doubt is None)]
