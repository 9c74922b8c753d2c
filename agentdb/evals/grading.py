"""Grade one run of one task. Each question to a judge is a run, so it is recorded and budgeted."""

import re
from collections.abc import Callable, Iterator
from string import Template

import msgspec

from agentdb.agents.setup import template
from agentdb.base.citations import without_citations
from agentdb.base.text import brief, shortened
from agentdb.evals.suite import Assertions, Case, Suite, listed
from agentdb.host import Host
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

CRITERIA = {
    "faithfulness": "What share of the answer's claims does the context support?",
    "relevance": "How directly and fully does the answer address the question?",
    "context_recall": "What share of the expected answer's facts does the context hold?",
}
_CONTEXT_CHARS = 8000
_NUMBER = r"(?<![\w.,-])(\d+(?:[.,]\d+)?|\.\d+)"
_SCORE = re.compile(_NUMBER + r"\**(?: *(%)| *(?:/|out of) *(\d+(?:\.\d+)?))?", re.IGNORECASE)
_LABEL = re.compile(r"\b(?:score|rating)\b[\s\"'*]*(?:[:=]|is|of)", re.IGNORECASE)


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


def question_for(host: Host, metric: str, *, context: str, **texts: str) -> str:
    shown = shortened(context, _CONTEXT_CHARS) or "(none)"
    return Template(template(host, "judge_task")).safe_substitute(
        texts, metric=metric, criterion=CRITERIA[metric], context=shown
    )


def read_score(reply: str) -> float | None:
    """From 0 to 1, out of "0.8", "8/10" or "80%". None where the reply gives no one clear score."""
    if labels := list(_LABEL.finditer(reply)):
        found = list(_SCORE.finditer(reply, labels[-1].end()))[:1]
    else:
        found = list(_SCORE.finditer(reply))
        found = [match for match in found if match[2] or match[3]] or found
        first = _SCORE.match(reply.strip().lstrip("*"))
        found = [first] if first and len(found) > 1 and "." in first[1] else found
    if len(found) != 1:
        return None
    number, percent, scale = found[0].groups()
    value = float(number.replace(",", "."))
    most = 100 if percent else float(scale) if scale else 1 if value <= 1 else 10
    return round(value / most, 4) if 0 <= value <= most and most else None
