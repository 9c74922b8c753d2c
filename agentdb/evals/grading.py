"""Grade one run of one task."""

from collections.abc import Callable, Iterator

import msgspec

from agentdb.base.passages import without_citations
from agentdb.base.text import brief
from agentdb.evals.judge import CRITERIA, question_for, read_score
from agentdb.evals.suite import Assertions, Case, Suite, listed
from agentdb.journal import Entry
from agentdb.journal.kinds.steps import (
    Recalled,
    RecallEntry,
    RecallStep,
    ToolEntry,
    ToolOutput,
    ToolStep,
)
from agentdb.memory.knowledge import Knowledge
from agentdb.observe.learner import score_run
from agentdb.providers.local import FOOTER
from agentdb.runs.record import family_of
from agentdb.runs.result import RunResult, result_of

Judge = Callable[[str], RunResult]


class Grade(msgspec.Struct, frozen=True):
    input: str
    run_id: str
    answer: str | None
    cost_usd: float | None
    scores: dict[str, float | None]  # None: not measured
    failures: list[str]
    judge_runs: list[str]


def grade(
    knowledge: Knowledge, suite: Suite, task: Case, run: RunResult, judge: Judge | None
) -> Grade:
    """Without a judge its metrics are not measured. One that fails to measure is a failure."""
    steps, stored = steps_of(knowledge, run.id), result_of(knowledge.journal, run.id)
    scores: dict[str, float | None] = dict.fromkeys(suite.metrics)
    judge_runs = []
    failures = list(_broken(task.assertions, run, steps))
    if run.answer is None:
        failures = [f"the run {run.status}: {stored.error or stored.pause_message}"]
    for metric in suite.metrics if run.answer is not None else ():
        if metric not in CRITERIA:
            scores[metric] = similarity(knowledge, str(stored.answer), task.expected_output)
        elif judge:
            texts = {
                "question": task.input,
                "expected": task.expected_output,
                "answer": str(stored.answer),
            }
            verdict = judge(question_for(knowledge.host, metric, context=_context(steps), **texts))
            judge_runs.append(verdict.id)
            scores[metric] = read_score(verdict.answer or "")
            if scores[metric] is None:
                said = (
                    verdict.error
                    or verdict.pause_message
                    or f'it said "{brief(verdict.answer, 80)}"'
                )
                failures.append(f"the judge gave no {metric}: {said}")
    if measured := [score for score in scores.values() if score is not None]:
        score_run(knowledge, run.id, round(sum(measured) / len(measured), 4), "eval")
    return Grade(
        knowledge.host.redactor.text(task.input),
        run.id,
        stored.answer,
        run.cost_usd,
        scores,
        failures,
        judge_runs,
    )


def similarity(knowledge: Knowledge, left: str, right: str) -> float | None:
    """The cosine of two answers, without their citations. None without an embedder."""
    if (embedder := knowledge.models.embedder) is None:
        return None
    texts = (
        knowledge.host.redactor.text(without_citations(t).replace(FOOTER, ""))
        for t in (left, right)
    )
    a, b = map(embedder.embed_query, texts)
    return round(min(max(float(a @ b), 0.0), 1.0), 4)


def steps_of(knowledge: Knowledge, run_id: str) -> list[Entry]:
    """The recall and tool steps of a run and its children."""
    journal = knowledge.journal
    return [
        e for id in family_of(journal, run_id) for e in journal.of_run(id, RecallEntry, ToolEntry)
    ]


def _context(steps: list[Entry]) -> str:
    texts = []
    for step in (step for step in steps if step.status == "ok"):
        match step.body:
            case ToolStep(output=ToolOutput(text=text)) | RecallStep(output=Recalled(prompt=text)):
                texts.append(text)
    return "\n\n".join(filter(None, texts))


def _broken(wanted: Assertions, run: RunResult, steps: list[Entry]) -> Iterator[str]:
    answer = " ".join((run.answer or "").casefold().split())
    for text in listed(wanted.contains):
        if " ".join(text.casefold().split()) not in answer:
            yield f'the answer lacks "{text}"'
    for tool in listed(wanted.tool_called):
        if not any(step.name == tool and step.status == "ok" for step in steps):
            yield f"{tool} was not called, or not with success"
    if (most := wanted.cost_at_most) is not None and (run.cost_usd is None or run.cost_usd > most):
        cost = "unknown" if run.cost_usd is None else f"${run.cost_usd:g}"
        yield f"its cost is {cost}, and may be at most ${most:g}"
