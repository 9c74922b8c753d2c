"""A real MCP server: over stdio or, given a port, over HTTP."""

import os
import sys
import time

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="WARNING")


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


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run("stdio")
