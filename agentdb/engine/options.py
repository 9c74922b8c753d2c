"""What `run`, `resume` and `fork` take, and so their async and streamed forms too."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agentdb.base.attachments import Attachment
from agentdb.host.options import RunOptions
from agentdb.journal.kinds.runs import Mode
from agentdb.tools.sources import Source


class StartOptions(RunOptions, total=False):
    sources: Sequence[str | os.PathLike[str] | Source]
    attachments: Sequence[str | os.PathLike[str] | Attachment]
    mode: Mode
    stage: str | None
    conversation: str | None
    memory: bool | None
    correlation_id: str | None
    where: Mapping[str, Any] | None
    collection: str | None


class ResumeOptions(RunOptions, total=False):
    sources: Sequence[Source]
    approve: Iterable[str]
    deny: Iterable[str] | Mapping[str, str | None]
    by: str | None


class ForkOptions(RunOptions, total=False):
    sources: Sequence[Source]
    instruction: str | None
    result: str | None
    current: bool


class StreamOptions(StartOptions, total=False):
    """Those of `run` with a task, and those of `resume` with a run."""

    approve: Iterable[str]
    deny: Iterable[str] | Mapping[str, str | None]
    by: str | None
