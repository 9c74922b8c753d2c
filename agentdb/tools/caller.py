"""What a built-in tool knows of the run that calls it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentdb.base.cancel import Cancel
from agentdb.host import Host
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.kinds.steps import ChildOutput, Setup
from agentdb.memory.knowledge import Knowledge
from agentdb.redact import TextSource, Vault
from agentdb.tools.definition import Tool
from agentdb.tools.sources import Admission
from agentdb.workspace.keeping import Keeper


@dataclass(frozen=True)
class CallingRun:
    knowledge: Knowledge
    opening: RunEntry
    setup: Setup
    admission: Callable[[], Admission]  # how much evidence the prompt has room for now
    delegate: Callable[[str, str], ChildOutput]  # runs an agent on a task, as a child run
    cancel: Cancel
    own_folder: Path | None  # its agent's, whose files it may read
    vault: Vault  # the run's
    source: TextSource  # of the text that the tool comes across

    @property
    def host(self) -> Host:
        return self.knowledge.host

    @property
    def changes(self) -> Keeper:
        return Keeper(self.host, self.knowledge.journal, str(self.opening.id), self.vault)


def built_in(**options: Any) -> Callable[[Callable[..., Any]], Tool]:
    """Like `tool`, for a function whose first parameter is a `CallingRun`."""
    options.setdefault("placeholders", "refused" if options.get("protected") else "kept")
    return lambda function: Tool(function, function.__name__, built_in=True, **options)
