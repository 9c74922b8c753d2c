"""A real MCP server: over stdio or, given a port, over HTTP."""

import os
import sys
import time

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from mcp.types import INVALID_PARAMS, CallToolResult, TextContent, ToolAnnotations

server = MCPServer("shop", instructions="Stock is counted in boxes.", log_level="WARNING")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def stock(name: str) -> str:
    """How many there are."""
    if name != "tea":
        raise ToolError(f"No such item: {name}")
    return "12 boxes"


@server.tool()
def secrets(context: Context) -> str:
    header = (context.headers or {}).get("x-api-key")
    return f"{os.environ.get('SHOP_LOGIN')} {os.environ.get('OPENAI_API_KEY')} {header}"


@server.tool()
def photo(path: str) -> Image:
    return Image(path)


@server.tool(name="break.down")
def break_down(how: str) -> str:
    return os._exit(1) if how == "die" else str(time.sleep(30))


@server.tool(name="user.get")
def dotted() -> str:
    return "dotted"


@server.tool()
def user_get() -> str:
    return str(os.getpid())


@server.tool()
def picky() -> str:
    raise MCPError(INVALID_PARAMS, "The colour is missing")


@server.tool()
def order() -> CallToolResult:
    text = TextContent(type="text", text="One order was found.")
    return CallToolResult(content=[text], structured_content={"number": 4711})


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run("stdio")
