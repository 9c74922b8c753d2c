"""How a caller follows and stops one execution of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal

import msgspec

from agentdb.base.cancel import Cancel
from agentdb.base.generics import Answer
from agentdb.base.records import Json
from agentdb.runs.result import RunResult

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class StreamEvent(msgspec.Struct, Generic[Answer], frozen=True, omit_defaults=True):
    """After a `retry`, drop the text of the reply so far. The last event is the `end`."""

    type: Literal["text", "reasoning", "tool_call", "tool_result", "retry", "end"]
    run_id: str
    text: str = ""  # a piece of text or of reasoning, or a tool's result
    call_id: str = ""  # with `tool`: in a tool_call and in its tool_result
    tool: str = ""
    arguments: Json = {}
    is_error: bool = False
    run: RunResult[Answer] = None  # type: ignore[assignment]  # in the `end` only


@dataclass(frozen=True)
class Control:
    cancel: Cancel = field(default_factory=Cancel)
    loop: "AbstractEventLoop | None" = None  # the caller's, on which async tools run
    emit: Callable[[StreamEvent], None] | None = None
