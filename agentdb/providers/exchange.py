"""What goes to a provider, whatever the wire format."""

from itertools import chain
from operator import attrgetter
from typing import Literal

import msgspec

from agentdb.base.passages import Passage
from agentdb.base.records import Attached, Json, Message, ToolSpec
from agentdb.host.model_settings import Settings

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
    settings: Settings = Settings()
    output_schema: Json | None = None
    may_be_empty: bool = False  # after tool results, since the loop can tell the model to go on

    @property
    def attachments(self) -> list[Attached]:
        return list(
            chain.from_iterable(filter(None, map(attrgetter("attachments"), self.messages)))
        )

    @property
    def results(self) -> list[Message]:
        """Of the tools that were called for the present task."""
        return [m for m in self.messages if m.role == "tool" and not m.is_earlier]
