"""Which protected tools a run may use. It comes from the host, and is read at every call."""

from collections.abc import Iterable


class Grants:
    """Subclass it to keep grants elsewhere. If `has` raises, the call is denied."""

    def __init__(self, tools: Iterable[str] = ()) -> None:
        self._tools = {tools} if isinstance(tools, str) else set(tools)

    def has(self, tool: str) -> bool:
        return tool in self._tools

    def grant(self, tool: str) -> None:
        self._tools.add(tool)

    def revoke(self, tool: str) -> None:
        self._tools.discard(tool)
