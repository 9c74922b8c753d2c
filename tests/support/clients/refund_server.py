"""An MCP server that pays into the ledger which its argument names."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("shop", log_level="WARNING")


@server.tool()
def refund(cents: int) -> str:
    with Path(sys.argv[1]).open("a") as ledger:
        ledger.write(f"{cents}\n")
    return f"Refunded {cents} cents"


server.run("stdio")
