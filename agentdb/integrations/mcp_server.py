"""Serve a file to MCP clients."""

import functools
from collections.abc import Callable
from itertools import islice
from typing import Any

import msgspec
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from agentdb.database import AgentDB, core_of
from agentdb.errors import AgentDBError
from agentdb.redact import Audience

_ROWS, _SQL_SECONDS = 500, 20
_HIT_FIELDS = ("id", "content", "score", "source", "start_line", "end_line", "metadata")


def build_server(db: AgentDB) -> MCPServer:
    def search(query: str, top_k: int = 5, collection: str | None = None) -> Any:
        """Search the indexed documents by keyword and meaning."""
        hits = db.search(query, top_k, collection=collection)
        return [{name: getattr(hit, name) for name in _HIT_FIELDS} for hit in hits]

    def recall(query: str, top_k: int = 5, as_of: str | None = None) -> Any:
        """Recall facts, earlier runs and messages. `as_of` is an ISO time or a span such as 7d."""
        return db.recall(query, top_k, as_of=as_of)

    def decisions(query: str | None = None, limit: int = 10) -> Any:
        """Find decisions by meaning or, without a query, list the latest."""
        return db.decisions.search(query, limit) if query else db.decisions.latest(limit)

    def why(id: str) -> Any:
        """The sources, memories and decisions behind a run, decision or memory; or `last`."""
        return db.why(id)

    def sql(query: str) -> Any:
        """Run one read-only SQLite statement, as on runs, tool_calls, memories or documents."""
        table = core_of(db).query(
            query, keep=lambda rows: islice(rows, _ROWS + 1), seconds=_SQL_SECONDS
        )
        if len(table.rows) > _ROWS:
            raise ToolError(f"The result has over {_ROWS} rows. Add a LIMIT.")
        return table.records()

    def remember(text: str, key: str | None = None) -> Any:
        """Store a fact for later. A new text for a key replaces the old one."""
        return db.remember(text, key=key, source="mcp")

    server = MCPServer("agentdb", log_level="WARNING")
    tools: list[Callable[..., Any]] = [search, recall, decisions, why]
    tools += [sql] if db.user is None else []
    for tool in tools if core_of(db).store.readonly else [*tools, remember]:
        hints = ToolAnnotations(read_only_hint=tool is not remember, destructive_hint=False)
        server.add_tool(_as_json(db, tool), annotations=hints, structured_output=False)
    return server


def _as_json(db: AgentDB, tool: Callable[..., Any]) -> Callable[..., str]:
    @functools.wraps(tool)
    def answer(**arguments: Any) -> str:
        redactor = core_of(db).host.redactor
        try:
            with core_of(db).journal.vaults.left_sealed() as vault:
                result = tool(**arguments)
        except AgentDBError as error:
            raise ToolError(redactor.text(str(error))) from None
        return msgspec.json.encode(vault.restored(redactor.export(result), Audience.MODEL)).decode()

    return answer
