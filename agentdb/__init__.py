"""A runtime for LLM agents whose whole state is one SQLite file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentdb.errors import AgentDBError as AgentDBError

# Each is loaded on first use, so that `agentdb --help` pays for none of them.
_HOMES = {
    "base.passages": "Passage",
    "database": "AgentDB open",
    "documents.hit": "Hit",
    "documents.indexer": "IndexStats",
    "engine.context": "Context Reply",
    "engine.replay": "Replay Replayed",
    "evals.baseline": "Evaluation",
    "evals.drift": "Drift DriftReport",
    "evals.grading": "Grade",
    "host.authority": "Grants",
    "host.listener": "Listener",
    "journal.kinds.knowledge": "Edge Node Recollection",
    "journal.kinds.runs": "Citation",
    "journal.kinds.steps": "Plan",
    "journal.verify": "Included Removed Verification",
    "memory.conversations": "StoredMessage",
    "memory.decisions": "Decision Link",
    "memory.facade": "TierStats",
    "memory.graph_tables": "Subgraph",
    "memory.tiers": "Item Preference",
    "memory.why": "Reason",
    "observe.learner": "Feedback Learning",
    "observe.status": "AgentStatus Figures",
    "observe.symptoms": "Symptom",
    "providers.exchange": "Request",
    "removal.report": "Erased Erasure",
    "removal.retention": "Pruning",
    "removal.retraction": "Retraction",
    "runs.diff": "Difference",
    "runs.result": "RunResult",
    "runs.trace": "Event Trace",
    "tools.definition": "ToolError tool",
    "tools.sources": "Source",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:
    from agentdb.base.passages import Passage as Passage
    from agentdb.database import AgentDB as AgentDB
    from agentdb.database import open as open
    from agentdb.documents.hit import Hit as Hit
    from agentdb.documents.indexer import IndexStats as IndexStats
    from agentdb.engine.context import Context as Context
    from agentdb.engine.context import Reply as Reply
    from agentdb.engine.replay import Replay as Replay
    from agentdb.engine.replay import Replayed as Replayed
    from agentdb.evals.baseline import Evaluation as Evaluation
    from agentdb.evals.drift import Drift as Drift
    from agentdb.evals.drift import DriftReport as DriftReport
    from agentdb.evals.grading import Grade as Grade
    from agentdb.host.authority import Grants as Grants
    from agentdb.host.listener import Listener as Listener
    from agentdb.journal.kinds.knowledge import Edge as Edge
    from agentdb.journal.kinds.knowledge import Node as Node
    from agentdb.journal.kinds.knowledge import Recollection as Recollection
    from agentdb.journal.kinds.runs import Citation as Citation
    from agentdb.journal.kinds.steps import Plan as Plan
    from agentdb.journal.verify import Included as Included
    from agentdb.journal.verify import Removed as Removed
    from agentdb.journal.verify import Verification as Verification
    from agentdb.memory.conversations import StoredMessage as StoredMessage
    from agentdb.memory.decisions import Decision as Decision
    from agentdb.memory.decisions import Link as Link
    from agentdb.memory.facade import TierStats as TierStats
    from agentdb.memory.graph_tables import Subgraph as Subgraph
    from agentdb.memory.tiers import Item as Item
    from agentdb.memory.tiers import Preference as Preference
    from agentdb.memory.why import Reason as Reason
    from agentdb.observe.learner import Feedback as Feedback
    from agentdb.observe.learner import Learning as Learning
    from agentdb.observe.status import AgentStatus as AgentStatus
    from agentdb.observe.status import Figures as Figures
    from agentdb.observe.symptoms import Symptom as Symptom
    from agentdb.providers.exchange import Request as Request
    from agentdb.removal.report import Erased as Erased
    from agentdb.removal.report import Erasure as Erasure
    from agentdb.removal.retention import Pruning as Pruning
    from agentdb.removal.retraction import Retraction as Retraction
    from agentdb.runs.diff import Difference as Difference
    from agentdb.runs.result import RunResult as RunResult
    from agentdb.runs.trace import Event as Event
    from agentdb.runs.trace import Trace as Trace
    from agentdb.tools.definition import ToolError as ToolError
    from agentdb.tools.definition import tool as tool
    from agentdb.tools.sources import Source as Source
else:
    __all__ = ["AgentDBError", *_HOME_OF]

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'agentdb' has no attribute {name!r}")
        return getattr(import_module(f"agentdb.{_HOME_OF[name]}"), name)
