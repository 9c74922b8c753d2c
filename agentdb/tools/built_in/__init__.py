"""The built-in tools."""

import dataclasses
from collections.abc import Iterable

from agentdb.tools.built_in import delegation, fetch, files, knowledge, shell
from agentdb.tools.definition import Tool

MEMORY_TOOLS = ("recall", "remember")


def built_in_tools(agents: Iterable[str]) -> list[Tool]:
    """In the order in which a model is told of them. `agents` are those to delegate to."""
    description = f"{delegation.delegate.spec.description} Agents: {', '.join(agents)}."
    return [
        *(knowledge.search, knowledge.recall, knowledge.remember, knowledge.graph),
        *(knowledge.record_decision, files.read_file, files.list_files, files.grep),
        *(files.write_file, files.edit_file),
        dataclasses.replace(delegation.delegate, description=description),
        *(shell.shell, fetch.fetch_url),
    ]
