"""Evaluate an agent on a suite, or against its own stored runs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from agentdb.api.base import PathLike
from agentdb.api.knowledge import as_list
from agentdb.api.running import Authority, Running

if TYPE_CHECKING:
    from agentdb.agents.registry import Agent
    from agentdb.evals.baseline import Evaluation
    from agentdb.evals.drift import DriftReport
    from agentdb.evals.grading import Grade
    from agentdb.evals.suite import Suite, Task
    from agentdb.runs.record import RunRecord
    from agentdb.runs.result import RunResult


def judge_authority(provider: str | None, model: str | None, agents: Authority) -> Authority:
    return {
        "provider": provider or agents.get("provider"),
        "model": model or (None if provider else agents.get("model")),
    }


class Evaluating(Running):
    def evaluate(
        self,
        agent: str,
        suite: PathLike,
        *,
        sources: Sequence[PathLike] = (),
        baseline: PathLike | None = None,
        update_baseline: bool = False,
        judge_provider: str | None = None,
        judge_model: str | None = None,
        **authority: Unpack[Authority],
    ) -> "Evaluation":
        """Run a suite, and compare it with the stored baseline or with the file `baseline`.

        `update_baseline` stores the result instead, unless a task failed. The judge is the
        agent's own provider and model, unless it is named.
        """

        judging = judge_authority(judge_provider, judge_model, authority)

        def grade_all(loaded: "Suite", scope: list[str]) -> list["Grade"]:
            grades = []
            for done, task in enumerate(loaded.tasks):
                self._host.listener.progress("Evaluating", done, len(loaded.tasks))
                grades.append(self._grade(agent, loaded, task, scope, judging, authority))
            self._host.listener.progress("Evaluating", len(grades), len(grades))
            return grades

        return self._evaluate(agent, Path(suite), sources, baseline, update_baseline, grade_all)

    def drift(
        self, agent: str, *, limit: int = 10, **authority: Unpack[Authority]
    ) -> "DriftReport":
        """Ask today's model the agent's latest tasks, with every protected tool denied."""
        from agentdb.agents.registry import find_agent
        from agentdb.evals.drift import measure_drift

        chosen, denied = (
            find_agent(self._host, agent),
            authority | {"grants": None, "on_denied": "deny"},
        )

        def ask_again(record: "RunRecord") -> "RunResult":
            scope = record.setup.scope if record.steps[0].body else ()
            return self._trial(chosen, record.start.task, scope, denied)

        self._scope(())
        return measure_drift(self._parts, agent, limit, ask_again)

    def _evaluate(
        self,
        agent: str,
        path: Path,
        sources: Sequence[PathLike],
        baseline: PathLike | None,
        update: bool,
        grade_all: "Callable[[Suite, list[str]], list[Grade]]",
    ) -> "Evaluation":
        from agentdb.evals.baseline import conclude, read_baseline, store_baseline, stored_baseline
        from agentdb.evals.suite import read_suite

        suite, own_sources = read_suite(path, self._host.listener.notice)
        known = None if update else stored_baseline(self._journal, agent, suite.name)
        if baseline and not update:
            known = read_baseline(Path(baseline), agent, suite.name)
        with self._writing():
            scope = self._scope([*own_sources, *as_list(sources)])
            evaluation = conclude(agent, suite, grade_all(suite, scope), known)
            if update and evaluation.passed:
                store_baseline(self._journal, evaluation)
        return evaluation

    def _grade(
        self,
        agent: str,
        suite: "Suite",
        task: "Task",
        scope: Sequence[str],
        judging: Authority,
        authority: Authority,
    ) -> "Grade":
        from agentdb.agents.registry import find_agent
        from agentdb.engine.setup import judge_agent
        from agentdb.evals.grading import grade
        from agentdb.providers.choice import choose_routes
        from agentdb.providers.vendors import LOCAL

        is_local = (
            choose_routes(self._host, judging["provider"], judging["model"])[0].provider == LOCAL
        )

        def judge(question: str) -> "RunResult":
            return self._trial(judge_agent(self._host), question, (), judging)

        run = self._trial(find_agent(self._host, agent), task.input, scope, authority)
        return grade(self._parts, suite, task, run, None if is_local else judge)

    def _trial(
        self, agent: "Agent", task: str, scope: Sequence[str], authority: Authority
    ) -> "RunResult":
        from agentdb.runs.payloads import Start

        start = Start(self._host.accept_text(task, "task"))
        with self._runner(authority, ()) as runner:
            return runner.start(
                runner.prepare(agent),
                start,
                "standard",
                memory=not agent.bare,
                scope=scope,
                trial=True,
            )
