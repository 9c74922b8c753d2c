"""The `delegate` tool: a child run with its parent's budget and no more than its grants."""

import dataclasses

from agentdb.base.words import content_words
from agentdb.journal.kinds.steps import Scored
from agentdb.tools.caller import CallingRun, built_in
from agentdb.tools.definition import ToolError, ToolResult

_ECHO_OVERLAP = 0.9


@built_in(idempotent=True)  # after a crash the child is found again by its id, and resumed
def delegate(caller: CallingRun, agent: str, task: str) -> ToolResult:
    """Give one part of your task to an agent, and get its answer."""
    host = caller.host
    if caller.opening.facts.depth >= (limit := host.config.limits.delegation_depth):
        raise ToolError(f"Refused: delegation may go {limit} deep (limits.delegationDepth).")
    doubt, scores = _judge(caller, task)
    if doubt and host.config.admission.off_task_delegation == "refuse":
        raise ToolError(f"Refused: that task {doubt}.")
    if doubt:
        host.listener.notice(f"The task delegated to {agent} {doubt}.")
    answer = answer_of(caller, agent, task)
    warning = f"\n\n(Warning: the task that you delegated {doubt}.)" if doubt else ""
    return dataclasses.replace(answer, text=answer.text + warning, scores=scores)


def answer_of(caller: CallingRun, agent: str, task: str) -> ToolResult:
    child = caller.delegate(agent, task)
    if child.answer is None:
        raise ToolError(f"{agent} failed: {child.error}")
    return ToolResult(child.answer, readings=child.readings, quotes=False)


def _judge(caller: CallingRun, task: str) -> tuple[str | None, list[Scored]]:
    start, scorer = caller.opening.payload, caller.knowledge.models.scorer_for(task)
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
