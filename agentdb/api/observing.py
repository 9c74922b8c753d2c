"""See and judge what agents did."""

from typing import TYPE_CHECKING

from agentdb.api.base import OpenFile
from agentdb.base.records import Json

if TYPE_CHECKING:
    from agentdb.observe.learner import Feedback, Learning
    from agentdb.observe.status import AgentStatus
    from agentdb.observe.symptoms import Symptom


class Observing(OpenFile):
    def status(self, agent: str | None = None) -> list["AgentStatus"]:
        """Each agent's runs, errors, cost, tokens, latency and quality over 1h, 24h, 7d and all."""
        from agentdb.observe.status import status_of

        return status_of([self._journal], agent)

    def alerts(self, agent: str | None = None, limit: int = 20) -> list[Json]:
        """Rows of the `alerts` view, newest first, each with a `message`."""
        from agentdb.observe.alerts import list_alerts

        return list_alerts(self._journal, agent, limit)

    def learning(self, agent: str | None = None) -> list["Learning"]:
        """Each agent's scores by band, their trend, and the patterns learned from them."""
        from agentdb.observe.learner import learning_of
        from agentdb.observe.status import agents_with_runs

        names = agents_with_runs(self._journal)
        return [learning_of(self._parts, name) for name in names if agent in (None, name)]

    def feedback(self, run: str, score: float, *, comment: str | None = None) -> "Feedback":
        """Score a run from 0 to 1."""
        from agentdb.observe.learner import score_run

        with self._writing():
            result = score_run(
                self._parts, self._journal.resolve_run(run), score, "feedback", comment
            )
            self._parts.shelf.index.embed_pending()
        return result

    def explain(self, run: str) -> list["Symptom"]:
        """The symptoms that a run's events show, each with its likely cause."""
        from agentdb.observe.symptoms import explain_run

        return explain_run(self._journal, self._journal.resolve_run(run))
