"""What a tool is, who may call one, the built-in tools, and those of MCP servers."""
