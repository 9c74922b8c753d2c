"""The built-in tools."""

from dataclasses import replace

from agentdb.engine.live import Live
from agentdb.tools.built_in.delegate import delegate_tool
from agentdb.tools.built_in.fetch import fetch_tool
from agentdb.tools.built_in.files import file_tools
from agentdb.tools.built_in.knowledge import knowledge_tools
from agentdb.tools.built_in.shell import shell_tool
from agentdb.tools.definition import Tool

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
