"""What goes to a provider and what comes back, whatever the wire format."""

from typing import Literal

import msgspec

from agentdb.base.passages import Passage
from agentdb.base.records import Message, Record, ToolSpec, Usage

Purpose = Literal["answer", "plan", "merge", "critique"]
Stop = Literal["end", "length", "abstained"]


class Request(msgspec.Struct, frozen=True):
    system: str
    messages: list[Message]
    tools: tuple[ToolSpec, ...] = ()
    session: str = ""
    # For `local`, which cannot read instructions, and for models that cannot call `search`.
    purpose: Purpose = "answer"
    subject: str = ""
    memories: tuple[Passage, ...] = ()


class Reply(msgspec.Struct, frozen=True):
    message: Message
    stop: Stop = "end"


class Attempt(Record, frozen=True):
    """One try at one model. It holds no free text, so it can live in an entry's facts."""

    provider: str
    model: str
    status: str  # "ok", "skipped", "interrupted" or a fault's kind
    usage: Usage
    cost_usd: float | None
    estimated: bool  # the provider took the request, but reported no usage
    without_tools: bool = False
