"""The MCP servers that the host's config lists, as tools. Each starts when an agent needs it."""

import hashlib
import re
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from agentdb.base.compat import at_fork, lazy
from agentdb.base.records import Json, ToolSpec
from agentdb.host import Host
from agentdb.host.extras import require_extra
from agentdb.host.settings import McpServer
from agentdb.tools.definition import Tool, ToolError
from agentdb.tools.parameters import ToolContext

if TYPE_CHECKING:
    from agentdb.tools.mcp_client import Connection


@dataclass(frozen=True)
class _RemoteTool(Tool):
    schema: Json = field(default_factory=dict)

    @lazy
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description or self.name, self.schema)

    def _checked(self, arguments: Json) -> dict[str, Any]:
        """The server checks them against its schema."""
        return arguments

    def call(self, values: dict[str, Any], context: Callable[[], ToolContext]) -> Any:
        return self.function(**values)


class McpServers:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.start_afresh()
        _all_servers.add(self)

    def start_afresh(self) -> None:
        """Know of no connection, and close none."""
        self._tools: dict[str, list[Tool]] = {}
        self._latest: dict[str, Connection] = {}
        self._connecting = threading.Lock()

    def close(self) -> None:
        while self._latest:
            self._latest.popitem()[1].close()
        self._tools.clear()

    def instructions_for(self, tools: Collection[str]) -> dict[str, str]:
        """By server, for those of which one of these tools is."""
        with self._connecting:
            used = [name for name, own in self._tools.items() if any(t.name in tools for t in own)]
            return {name: text for name in used if (text := self._latest[name].instructions)}

    def tools(self, wanted: tuple[str, ...] | None) -> list[Tool]:
        """Those that an agent lists, as SERVER__TOOL or as SERVER; all, if it has no list."""
        found = []
        for server, settings in self._host.config.mcp_servers.items():
            whole, prefix = wanted is None or server in wanted, _tool_name(server, "")
            named = [name for name in wanted or () if name.startswith(prefix)]
            if not settings.disabled and (whole or named):
                found += [t for t in self._of(server, settings) if whole or t.name in named]
        return found

    def _of(self, server: str, settings: McpServer) -> list[Tool]:
        require_extra("mcp")
        from agentdb.tools.mcp_client import Connection

        with self._connecting:
            if server not in self._tools or self._latest[server].has_failed:
                if self._tools.pop(server, None) is not None:
                    self._latest.pop(server).close()
                try:
                    connection = self._latest[server] = Connection(self._host, settings)
                except ToolError as error:
                    said = f'Going on without the MCP server "{server}": {error}'
                    self._host.notice_once(self._host.redactor.text(said))
                    return []
                names = _tool_names(server, [listed.name for listed in connection.tools])
                # A server's own hints are not asked: only the host can vouch for a tool.
                self._tools[server] = [
                    _RemoteTool(
                        partial(connection.call, listed.name),
                        names[listed.name],
                        protected=settings.protected and listed.name not in settings.open_tools,
                        description=listed.description or "",
                        schema=listed.input_schema,
                    )
                    for listed in sorted(connection.tools, key=lambda listed: listed.name)
                ]
            return self._tools[server]


def _in_forked_child() -> None:
    """The parent's connections run on threads that the child lacks, so any use would hang."""
    for servers in _all_servers:
        _inherited.append(dict(vars(servers)))  # collecting them would wait for those threads too
        servers.start_afresh()


_all_servers: weakref.WeakSet[McpServers] = weakref.WeakSet()
_inherited: list[object] = []
at_fork(after_in_child=_in_forked_child)


def _tool_names(server: str, tools: list[str]) -> dict[str, str]:
    """Of two that would get the same name, the one that needed no change keeps it."""
    names: dict[str, str] = {}
    for tool in sorted(tools, key=lambda tool: (not _tool_name(server, tool).endswith(tool), tool)):
        name = _tool_name(server, tool)
        if name in names.values():
            name = f"{name[:57]}_{hashlib.sha256(tool.encode()).hexdigest()[:6]}"
        names[tool] = name
    return names


def _tool_name(server: str, tool: str) -> str:
    """Providers take 64 of these characters. A longer name keeps its two ends."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{server[:30]}__{tool}")
    return name if len(name) <= 64 else f"{name[:44]}{name[-20:]}"
