"""A conversation with a model, which knows what is new since its last call."""

import hashlib
from collections.abc import Sequence

import msgspec

from agentdb.base.records import Attached, Message
from agentdb.journal.kinds.steps import Added, Compaction, Prompt, Recalled, Setup
from agentdb.providers.exchange import Purpose
from agentdb.runs.messages import system_prompt, with_attachments


class Transcript:
    """A model step stores only what was added. Text that an entry already holds is referred to."""

    def __init__(
        self,
        setup: Setup,
        recalled: Recalled,
        subject: str,
        purpose: Purpose,
        *,
        tools: Sequence[str] | None,
        system: str | None,
        is_answer: bool,
    ) -> None:
        """`tools=None` offers all of the set-up's. `system` replaces its prompt.

        is_answer: it ends with the run's answer, which must have the run's output type.
        """
        self.may_call_tools = True
        self._is_answer = is_answer
        self.subject = subject
        self.purpose: Purpose = purpose
        self.messages: list[Message] = []
        self.task_at = 0  # messages before this are an earlier conversation
        self.compaction: Compaction | None = None
        self._recalled = recalled
        self._wanted_tools = tools
        self._own_system = system
        self._continues: int | None = None
        self._added: list[Added] = []
        self._digest = hashlib.sha256()
        self.use(setup)

    def use(self, setup: Setup) -> None:
        """Take the system prompt and the tools from this set-up, from the next call on."""
        wanted = self._wanted_tools
        self.setup = setup
        self.system = self._own_system or system_prompt(
            setup, self._recalled, typed=self._is_answer
        )
        self.output = setup.output if self._is_answer else None
        self.tools = tuple(tool for tool in setup.tools if wanted is None or tool.name in wanted)
        self._tools_are_new = True
        # A handler's own prompt is stored in the step, and compared there.
        hashed = "" if self._own_system else self.system
        self._digest.update(msgspec.json.encode((hashed, self.tools)))
        if setup.settings or setup.provider_settings:
            settings = (setup.settings, setup.provider_settings)
            self._digest.update(msgspec.json.encode(settings, order="sorted"))

    @property
    def offered(self) -> tuple[str, ...]:
        return tuple(tool.name for tool in self.tools) if self.may_call_tools else ()

    def close_tools(self) -> None:
        self.may_call_tools, self._tools_are_new = False, True

    def say(self, text: str, attachments: tuple[Attached, ...] = ()) -> None:
        """The step holds these words itself, so they are compared as text, not by the digest."""
        self.messages.append(with_attachments(Message("user", text), attachments))
        self._added.append(Added(text, attachments=attachments))

    def add(self, message: Message, holder: Added) -> None:
        """Add a message that another step or entry holds."""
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
        if message.attachments:
            self._digest.update(msgspec.json.encode(message.attachments))

    def prompt(self, salt: bytes) -> Prompt:
        """What the next model step stores. Formats 1 and 2 had no `salt`."""
        digest = self._digest.copy()
        digest.update(salt)
        return Prompt(
            continues=self._continues,
            tools=self.offered if self._tools_are_new else None,
            typed=self._tools_are_new and self.output is not None,
            system=(self._own_system or None) if self._continues is None else None,
            adds=tuple(self._added),
            digest=digest.hexdigest()[:32],
            salted=bool(salt),
        )

    def sent(self, step: int, compaction: Compaction | None) -> None:
        self._continues, self._added, self._tools_are_new = step, [], False
        self.compaction = compaction
