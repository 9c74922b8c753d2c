"""`AgentDB`, put together from its areas."""

from agentdb.api.auditing import Auditing
from agentdb.api.evaluating import Evaluating
from agentdb.api.observing import Observing
from agentdb.api.removing import Removing


class AgentDB(Evaluating, Auditing, Observing, Removing):
    """One open file. Threads may share it. Get one from `agentdb.open`."""
