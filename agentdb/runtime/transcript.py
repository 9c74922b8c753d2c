"""A conversation with a model, which knows what is new since its last call."""

import hashlib
from collections.abc import Sequence

import msgspec

from agentdb.providers.exchange import Purpose
from agentdb.records import Json, Message, ToolSpec
from agentdb.runtime.payloads import Compaction


class Transcript:
    """A model step stores only what was added. Text that an entry already holds is referred to."""

    def __init__(
        self,
        system: str,
        tools: Sequence[ToolSpec],
        subject: str,
        purpose: Purpose,
        *,
        own_system: bool = False,
    ) -> None:
        self.system = system
        self.tools = tuple(tools)
        self.subject = subject
        self.purpose: Purpose = purpose
        self.messages: list[Message] = []
        self.task_at = 0  # messages before this are an earlier conversation
        self.compaction: Compaction | None = None
        self._since: Json = {"tools": [tool.name for tool in tools]}
        self._since |= {"system": system} if own_system else {}
        self._added: list[Json] = []
        self._digest = hashlib.sha256(msgspec.json.encode(("" if own_system else system, tools)))

    def say(self, text: str) -> None:
        """The step holds these words itself, so they are compared as text, not by the digest."""
        self.messages.append(Message("user", text))
        self._added.append({"text": text})

    def add(self, message: Message, **holder: int) -> None:
        """Add a message that is held elsewhere: in `step=` of this run, or in `entry=`."""
        self.messages.append(message)
        self._added.append(holder)
        neutral = (
            message.role,
            message.text,
            message.tool_calls,
            message.call_id,
            message.is_error,
        )
        self._digest.update(msgspec.json.encode(neutral))

    def step_input(self) -> Json:
        return {**self._since, "adds": self._added, "digest": self._digest.hexdigest()[:32]}

    def sent(self, step: int) -> None:
        self._since, self._added = {"continues": step}, []
