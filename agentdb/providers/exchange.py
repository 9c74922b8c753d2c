"""What goes to a provider, whatever the wire format."""

from typing import Literal

import msgspec

from agentdb.base.passages import Passage
from agentdb.base.records import Message, ToolSpec

Purpose = Literal["answer", "plan", "merge", "critique"]


class Request(msgspec.Struct, frozen=True):
    system: str
    messages: list[Message]
    tools: tuple[ToolSpec, ...] = ()
    session: str = ""
    # For `local`, which cannot read instructions, and for models that cannot call `search`.
    purpose: Purpose = "answer"
    subject: str = ""
    memories: tuple[Passage, ...] = ()
