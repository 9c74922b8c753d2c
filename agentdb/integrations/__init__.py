"""What reaches beyond one file: folders of files, the mirrors and the MCP server."""
