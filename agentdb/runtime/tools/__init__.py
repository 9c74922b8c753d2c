"""The built-in tools."""

from dataclasses import replace

from agentdb.runtime.live import Live
from agentdb.runtime.tool import Tool
from agentdb.runtime.tools.delegate import delegate_tool
from agentdb.runtime.tools.fetch import fetch_tool
from agentdb.runtime.tools.files import file_tools
from agentdb.runtime.tools.knowledge import knowledge_tools
from agentdb.runtime.tools.shell import shell_tool

MEMORY_TOOLS = ("recall", "remember")


def built_in_tools(live: Live) -> list[Tool]:
    host = live.session.host
    tools = [
        *knowledge_tools(live),
        *file_tools(live),
        delegate_tool(live),
        shell_tool(host),
        fetch_tool(host.config.fetch),
    ]
    return [replace(tool, takes_placeholders=not tool.protected) for tool in tools]
