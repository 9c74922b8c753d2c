"""Compare a suite's grades with a baseline, and keep baselines in the file."""

from pathlib import Path
from statistics import mean

import msgspec

from agentdb.errors import UsageError
from agentdb.evals.grading import Grade
from agentdb.evals.suite import Assertions, Suite
from agentdb.host.settings import convert_known, read_json_or_yaml
from agentdb.journal import Journal
from agentdb.journal.kinds.bookkeeping import BaselineEntry, BaselineFacts, Scores

_MAX_DROP = 0.1


class Baseline(msgspec.Struct, frozen=True):
    agent: str
    suite: str
    metrics: dict[str, float]


class Evaluation(msgspec.Struct, frozen=True):
    agent: str
    suite: str
    passed: bool
    metrics: dict[str, float | None]  # the mean over the tasks; None unless each was measured
    baseline: dict[str, float] | None
    failures: list[str]
    tasks: list[Grade]


def conclude(
    agent: str, suite: Suite, grades: list[Grade], baseline: Baseline | None
) -> Evaluation:
    metrics: dict[str, float | None] = {}
    for metric in suite.metrics:
        scores = [score for grade in grades if (score := grade.scores[metric]) is not None]
        metrics[metric] = round(mean(scores), 4) if len(scores) == len(grades) else None
    failures = [f"Task {n}: {why}" for n, grade in enumerate(grades, 1) for why in grade.failures]
    for name, was in baseline.metrics.items() if baseline else ():
        if (now := metrics.get(name)) is None:
            failures.append(f"{name} is in the baseline, but was not measured")
        elif round(was - now, 9) > _MAX_DROP:
            failures.append(f"{name} fell from {was:.2f} to {now:.2f}")
    asserts = any(task.assertions != Assertions() for task in suite.tasks)
    if not (failures or asserts or any(score is not None for score in metrics.values())):
        failures.append("Nothing was checked: no metric could be measured, and nothing is asserted")
    return Evaluation(
        agent,
        suite.name,
        not failures,
        metrics,
        baseline.metrics if baseline else None,
        failures,
        grades,
    )


def stored_baseline(journal: Journal, agent: str, suite: str) -> Baseline | None:
    entry = _entry(journal, agent, suite)
    return Baseline(agent, suite, entry.payload.metrics) if entry else None


def store_baseline(journal: Journal, evaluation: Evaluation) -> None:
    agent, suite = evaluation.agent, evaluation.suite
    metrics = {name: score for name, score in evaluation.metrics.items() if score is not None}
    facts = BaselineFacts(round(mean(metrics.values()), 4) if metrics else None)
    with journal.store.transaction():
        last = _entry(journal, agent, suite)
        ends = last.seq if last else None
        journal.append(
            BaselineEntry(name=agent, ends=ends, facts=facts, body=Scores(suite, metrics))
        )


def read_baseline(path: Path, agent: str, suite: str) -> Baseline:
    baseline = convert_known(read_json_or_yaml(path), Baseline, str(path), lambda _: None)
    if (baseline.agent, baseline.suite) != (agent, suite):
        raise UsageError(f'{path} is the baseline of {baseline.agent} on "{baseline.suite}".')
    return baseline


def _entry(journal: Journal, agent: str, suite: str) -> BaselineEntry | None:
    sql = "SELECT entry FROM baselines WHERE agent = ? AND suite = ?"
    seq = journal.store.value(sql, (agent, suite))
    return journal.get(seq, BaselineEntry) if seq else None
