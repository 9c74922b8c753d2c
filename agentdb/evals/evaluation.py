"""Evaluate an agent on a suite, or ask its stored tasks again and report how the answers drift."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from agentdb.agents.definition import Agent
from agentdb.agents.registry import choose_agent
from agentdb.agents.setup import Choices, own_agent
from agentdb.base.records import Json, as_list
from agentdb.core import Core
from agentdb.engine.executing import begin, writing
from agentdb.engine.session import Session
from agentdb.errors import NotFoundError, UsageError
from agentdb.evals.baseline import (
    Evaluation,
    conclude,
    read_baseline,
    store_baseline,
    stored_baseline,
)
from agentdb.evals.grading import Grade, grade, similarity, steps_of
from agentdb.evals.suite import Suite, read_suite
from agentdb.host.options import RunOptions
from agentdb.journal.kinds.runs import RunFacts, Start
from agentdb.memory.knowledge import Knowledge, existing_paths
from agentdb.providers.vendors import LOCAL
from agentdb.runs.record import RunRecord, load_record
from agentdb.runs.result import RunResult, result_of

_SAME_ABOVE = 0.85


class Drift(msgspec.Struct, frozen=True):
    task: str
    drifted: bool  # the answer means something else, or other tools were used
    similarity: float | None  # None without an embedder; then any change of wording is drift
    then: Json
    now: Json


class DriftReport(msgspec.Struct, frozen=True):
    agent: str
    drifted: int
    tasks: list[Drift]


def measure_drift(
    knowledge: Knowledge, agent: str, limit: int, ask_again: Callable[[RunRecord], RunResult]
) -> DriftReport:
    """A turn of a conversation makes no sense alone, so only runs outside one are taken."""
    journal, drifts = knowledge.journal, []
    rows = journal.store.rows(
        "SELECT id FROM runs JOIN payloads ON seq = entry WHERE agent = ? AND answer IS NOT NULL "
        "AND coalesce(parent_run, fork_of, trial, body ->> 'conversation') IS NULL "
        "AND ? IN ('', (SELECT facts ->> 'user' FROM entries WHERE seq = entry)) "
        "ORDER BY entry DESC LIMIT ?",
        (agent, journal.user_id, limit),
    )
    if not rows:
        raise NotFoundError(f"{journal.store.path} holds no completed run of {agent} to ask again.")
    for record, then in [
        (load_record(journal, id), _side(knowledge, result_of(journal, id))) for (id,) in rows
    ]:
        now = _side(knowledge, result_of(journal, ask_again(record).id))
        score = similarity(knowledge, then["answer"], now["answer"]) if now["answer"] else 0.0
        same = then["answer"] == now["answer"] or (score or 0) > _SAME_ABOVE
        drifts.append(
            Drift(record.start.task, not same or then["tools"] != now["tools"], score, then, now)
        )
    return DriftReport(agent, sum(drift.drifted for drift in drifts), drifts)


def _side(knowledge: Knowledge, run: RunResult) -> Json:
    tools = sorted({str(step.name) for step in steps_of(knowledge, run.id) if step.kind == "tool"})
    fields = {
        name: getattr(run, name) for name in ("status", "model", "answer", "error", "cost_usd")
    }
    return {"run_id": run.id, **knowledge.host.redactor.export(fields), "tools": tools}


class Trials(NamedTuple):
    """How an evaluation's runs are made."""

    agent: str | Agent
    options: RunOptions
    judging: RunOptions  # the judge's


def trials_of(
    agent: str | Agent, options: RunOptions, judge_provider: str | None, judge_model: str | None
) -> Trials:
    """The judge is the agent's own provider and model, unless it is named."""
    model = judge_model or (None if judge_provider else options.get("model"))
    model = None if callable(model) else model  # a script has no reply for a judge
    return Trials(
        agent, options, {"provider": judge_provider or options.get("provider"), "model": model}
    )


def evaluate(
    core: Core,
    agent: str,
    path: Path,
    grade_all: Callable[[Suite, list[str]], list[Grade]],
    *,
    sources: Sequence[str | os.PathLike[str]],
    baseline: Path | None,
    update_baseline: bool,
) -> Evaluation:
    """`grade_all` is given the suite, and where its runs may search."""
    if update_baseline and core.journal.user is not None:
        raise UsageError("An agent's baseline is shared, so it cannot be updated for one user.")
    suite, own_sources = read_suite(path, core.host.listener.notice)
    known = None
    if not update_baseline:
        known = stored_baseline(core.journal, agent, suite.name)
        known = read_baseline(baseline, agent, suite.name) if baseline else known
    with core.writing():
        scope = core.knowledge.refresh(existing_paths([*own_sources, *as_list(sources)]))
        evaluation = conclude(agent, suite, grade_all(suite, scope), known)
        if update_baseline and evaluation.passed:
            store_baseline(core.journal, evaluation)
    return evaluation


def grade_here(core: Core, trials: Trials, suite: Suite, scope: Sequence[str]) -> list[Grade]:
    host, grades = core.host, []
    route = Session(core, trials.judging).router(None).routes[0]

    def judge(question: str) -> RunResult:
        return _trial(core, own_agent(host, "judge"), question, (), trials.judging, memory=False)

    for done, case in enumerate(suite.tasks):
        host.listener.progress("Evaluating", done, len(suite.tasks))
        run = _trial(core, choose_agent(host, trials.agent, ""), case.input, scope, trials.options)
        grades.append(
            grade(core.knowledge, suite, case, run, None if route.provider == LOCAL else judge)
        )
    host.listener.progress("Evaluating", len(grades), len(grades))
    return grades


def drift(core: Core, given: str | Agent, limit: int, options: RunOptions) -> DriftReport:
    agent = choose_agent(core.host, given, "")
    denied = options | {"grants": None, "on_denied": "deny"}

    def ask_again(record: RunRecord) -> RunResult:
        scope = record.setup.scope if record.steps[0].body else ()
        task = core.journal.vaults.new(record.opening.seals).exactly(record.start.task)
        return _trial(core.for_owner(record.opening), agent, task, scope, denied)

    core.knowledge.refresh(())
    return measure_drift(core.knowledge, agent.name, limit, ask_again)


def _trial(
    core: Core,
    agent: Agent,
    task: str,
    scope: Sequence[str],
    options: RunOptions,
    *,
    memory: bool = True,
) -> RunResult:
    start, facts = Start(core.host.accept_text(task, "task")), RunFacts("standard", trial=True)
    with writing(session := Session(core, options, agent)):
        return begin(session, session.load(agent), start, facts, Choices("standard", memory, scope))
