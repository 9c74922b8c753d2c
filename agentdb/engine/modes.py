"""The four modes. Each is a short program over the loop, and returns the run's answer."""

import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentdb.engine.context import run_handler
from agentdb.engine.loop import converse
from agentdb.engine.run import Run
from agentdb.errors import AgentDBError
from agentdb.runs.payloads import Mode, Plan
from agentdb.runs.stops import RunFailed

_LIST_ITEM = re.compile(r"(?:[-*+\u2022]|\d{1,2}[.)])\s+(.+)")
_PASSED = re.compile(r"[\W_]*(?:verdict[\W_]*)?pass(?:ed)?\b", re.IGNORECASE)


def perform(run: Run, handler: Callable[..., Any] | None) -> str:
    run.recall()
    run.steps.stage = "research"
    return run_handler(run, handler) if handler else _MODES[run.record.mode](run)


def describe_failure(error: Exception) -> str:
    if isinstance(error, RunFailed | AgentDBError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).name == "agent.py"]
    where = "".join(f" (agent.py, line {frame.lineno})" for frame in own[-1:])
    return f"{type(error).__name__}: {error}{where}"


def _standard(run: Run) -> str:
    return converse(run, run.transcript(run.start.task), stream=True)


def _plan(run: Run) -> str:
    questions = _sub_questions(run)
    plan = run.value("plan", {"questions": questions}, Plan, lambda: _estimate(run, questions))
    run.value("approval", {}, bool, lambda: run.live.approve(run, plan))
    run.steps.stage = "research"
    listed = "\n".join(f"- {question}" for question in questions)
    brief = run.words("carry_out", task=run.start.task, plan=listed)
    return converse(run, run.transcript(brief), stream=True)


def _explore(run: Run) -> str:
    questions = _sub_questions(run)
    run.steps.stage = "research"
    children = run.children(questions)
    if all(child.answer is None for child in children):
        raise RunFailed(f"Every sub-question failed. The first: {children[0].error}")
    results = "\n\n".join(
        f"## {question}\n{child.answer or f'(This research failed: {child.error})'}"
        for question, child in zip(questions, children, strict=True)
    )
    run.steps.stage = "merge"
    brief = run.words("merge", task=run.start.task, results=results)
    return converse(run, run.transcript(brief, "merge", tools=()), stream=True)


def _iterate(run: Run) -> str:
    run.steps.stage = "draft"
    work = run.transcript(run.start.task)
    draft, abstained = converse(run, work), run.abstained
    for _ in range(run.setup.revisions):
        run.steps.stage = "critique"
        brief = run.words("critique", task=run.start.task, draft=draft)
        critique = converse(run, run.transcript(brief, "critique", tools=(), history=False))
        if _PASSED.match(critique):
            break
        run.steps.stage = "revise"
        work.say(run.words("revise", critique=critique))
        draft, abstained = converse(run, work), run.abstained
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


def _estimate(run: Run, questions: list[str]) -> Plan:
    """Two calls for each question and one to answer, each twice the size of the last one."""
    last = next(entry for entry in reversed(run.steps.record) if entry.kind == "model").facts
    calls = 2 * len(questions) + 1
    cost = None if last["cost_usd"] is None else round(2 * calls * last["cost_usd"], 6)
    tokens = 2 * calls * (last["input_tokens"] + last["output_tokens"])
    return Plan(tuple(questions), calls, tokens, cost)


_MODES: dict[Mode, Callable[[Run], str]] = {
    "standard": _standard,
    "plan": _plan,
    "explore": _explore,
    "iterate": _iterate,
}
