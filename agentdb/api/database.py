"""`AgentDB`, put together from its areas."""

from agentdb.api.auditing import Auditing
from agentdb.api.removing import Removing
from agentdb.api.running import Running


class AgentDB(Running, Auditing, Removing):
    """One open file. Threads may share it. Get one from `agentdb.open`."""
