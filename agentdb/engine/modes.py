"""The four modes. Each is a short program over the loop."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agentdb.base.records import Record
from agentdb.engine.distilling import distil
from agentdb.engine.handler import run_handler
from agentdb.engine.loop import answer, converse, standard
from agentdb.engine.run import Run
from agentdb.engine.steps import Done, side_by_side
from agentdb.journal.kinds.runs import Mode, PauseEntry, PauseFacts
from agentdb.journal.kinds.steps import (
    ApprovalEntry,
    ChildOutput,
    ChildrenEntry,
    ChildTasks,
    ModelEntry,
    Plan,
    PlanEntry,
    Questions,
    ReadingFacts,
    StepFacts,
)
from agentdb.runs.record import RunRecord
from agentdb.runs.stops import Paused, RunFailed

_LIST_ITEM = re.compile(r"(?:[-*+\u2022]|\d{1,2}[.)])\s+(.+)")
_PASSED = re.compile(r"[\W_]*(?:verdict[\W_]*)?pass(?:ed)?\b", re.IGNORECASE)


def program_of(record: RunRecord, handler: Callable[..., Any] | None) -> Callable[[Run], str]:
    """What decides a run's steps."""
    if handler:
        return partial(run_handler, handler=handler)
    return distil if record.facts.distils else _MODES[record.facts.mode]


def _plan(run: Run) -> str:
    questions = _sub_questions(run)
    asked = Questions(tuple(questions))
    plan = run.steps.step(PlanEntry, asked, lambda: _estimate(run, questions)).payload.output
    run.steps.step(ApprovalEntry, Record(), lambda: _approval(run, plan))
    run.steps.stage = "research"
    listed = "\n".join(f"- {question}" for question in questions)
    brief = run.words("carry_out", task=run.start.task, plan=listed)
    return answer(run, run.transcript(brief, is_answer=True), stream=True)


def _explore(run: Run) -> str:
    questions = _sub_questions(run)
    run.steps.stage = "research"
    children = _children(run, questions)
    if all(child.answer is None for child in children):
        raise RunFailed(f"Every sub-question failed. The first: {children[0].error}")
    results = "\n\n".join(
        f"## {question}\n{child.answer or f'(This research failed: {child.error})'}"
        for question, child in zip(questions, children, strict=True)
    )
    run.steps.stage = "merge"
    brief = run.words("merge", task=run.start.task, results=results)
    return answer(run, run.transcript(brief, "merge", tools=(), is_answer=True), stream=True)


def _children(run: Run, tasks: Sequence[str]) -> list[ChildOutput]:
    """Run the tasks side by side, with this run's agent. Results come in the order given."""

    def take() -> Done:
        start, agent = partial(run.live.start_child, run), run.record.agent
        starts = [partial(start, n, agent, t, run.start.attachments) for n, t in enumerate(tasks)]
        outputs = side_by_side(starts, run.live.session.cancel, len(starts))
        reads = {reading.entry for child in outputs for reading in child.readings if reading.entry}
        return Done(outputs, ReadingFacts(reads=tuple(sorted(reads))))

    outputs = run.steps.step(ChildrenEntry, ChildTasks(tuple(tasks)), take).payload.output
    run.readings += [reading for child in outputs for reading in child.readings]
    return outputs


def _iterate(run: Run) -> str:
    run.steps.stage = "draft"
    work = run.transcript(run.start.task, is_answer=True)
    draft, abstained = answer(run, work), run.abstained
    for _ in range(run.setup.revisions):
        run.steps.stage = "critique"
        brief = run.words("critique", task=run.start.task, draft=draft)
        critique = converse(run, run.transcript(brief, "critique", tools=(), history=False))
        if _PASSED.match(critique):
            break
        run.steps.stage = "revise"
        work.say(run.words("revise", critique=critique))
        draft, abstained = answer(run, work), run.abstained
    run.abstained = abstained
    return draft


def _sub_questions(run: Run) -> list[str]:
    run.steps.stage = "plan"
    limit = run.setup.sub_questions
    brief = run.words("plan", task=run.start.task, limit=limit)
    reply = converse(run, run.transcript(brief, "plan", tools=run.setup.readonly_tools))
    lines = [line.strip() for line in reply.split("\n")]
    questions = [item[1] for line in lines if (item := _LIST_ITEM.fullmatch(line))]
    questions = questions or [line for line in lines if len(line) > 1 and line.endswith("?")]
    return list(dict.fromkeys(questions))[:limit] or [run.start.task]


def _estimate(run: Run, questions: list[str]) -> Done:
    """Two calls for each question and one to answer, each twice the size of the last one."""
    last = next(e for e in reversed(run.steps.record) if isinstance(e, ModelEntry)).facts
    calls = 2 * len(questions) + 1
    cost = None if last.cost_usd is None else round(2 * calls * last.cost_usd, 6)
    tokens = 2 * calls * (last.input_tokens + last.output_tokens)
    return Done(Plan(tuple(questions), calls, tokens, cost), StepFacts())


def _approval(run: Run, plan: Plan) -> Done:
    """Resuming a run that paused to show its plan is the approval."""
    if any(isinstance(e, PauseEntry) and e.facts.reason == "plan" for e in run.record.events):
        return Done(True, StepFacts())
    cost = "an unknown cost" if plan.cost_usd is None else f"${plan.cost_usd:.4f}"
    lines = [f"  {number}. {question}" for number, question in enumerate(plan.questions, 1)]
    estimate = f"Estimate: {plan.calls} model calls, {plan.tokens:,} tokens, {cost}."
    raise Paused("\n".join(["The plan:", *lines, estimate]), PauseFacts("plan"), plan)


_MODES: dict[Mode, Callable[[Run], str]] = {
    "standard": standard,
    "plan": _plan,
    "explore": _explore,
    "iterate": _iterate,
}
