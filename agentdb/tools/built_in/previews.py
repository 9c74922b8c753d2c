"""Show a person what a built-in tool is about to do."""

import difflib
from contextlib import suppress

from agentdb.base.records import Json
from agentdb.tools.built_in.workspace import Workspace
from agentdb.tools.caller import CallingRun
from agentdb.tools.definition import ToolError


def preview_of(caller: CallingRun, tool: str, arguments: Json) -> str | None:
    """The whole command, or the whole diff. None if the arguments say it best."""
    if tool == "shell":
        return "\n".join(f"  $ {line}" for line in arguments["command"].split("\n"))
    if tool not in ("write_file", "edit_file"):
        return None
    with suppress(ToolError, OSError):  # the tool itself will say what is wrong
        workspace = Workspace(caller)
        file = workspace.resolve(arguments["path"])
        before = workspace.redacted_text(file) if file.exists() else ""
        before, arguments = caller.vault.restored((before, arguments))
        if tool == "write_file":
            return _diff(workspace.name(file), before, arguments["content"])
        old, new = arguments["old"], arguments["new"]
        if before.count(old) == 1:
            old, new = before, before.replace(old, new)
        return _diff(workspace.name(file), old, new)
    return None


def _diff(name: str, before: str, after: str) -> str:
    old, new = (text.removesuffix("\n").split("\n") if text else [] for text in (before, after))
    lines = difflib.unified_diff(old, new, name, name, lineterm="")
    return "\n".join(lines) or f"No line of {name} changes."
