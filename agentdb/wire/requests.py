"""A request in no format's terms, and what all formats share in writing one."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from agentdb.base.passages import Passage
from agentdb.base.records import Attached, Json, Message, ToolCall, ToolSpec
from agentdb.host.settings import Settings

T = TypeVar("T")
Convert = Callable[[Message], list[T]]
Purpose = Literal["answer", "plan", "merge", "critique"]
# What some servers of Chat Completions want beyond that format, or in place of it.
Need = Literal["reasoning_content", "thought_signature", "cache_marks", "mistral"]
PdfPart = Literal["file", "image_url", "document_url"]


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
        """The results of the tools that were called for the present task."""
        return [m for m in self.messages if m.role == "tool" and not m.is_earlier]


class Recipient(NamedTuple):
    """The model that a request is written for."""

    model: str
    author: str  # reasoning goes back only to the model that is its author
    needs: Collection[Need]
    cap_field: str  # what Chat Completions calls the output cap at this vendor
    context_window: int | None
    pdf_part: PdfPart = "file"


class PrefixCache(Generic[T]):
    """Converts each message of a run once, though every call sends all of them again."""

    def __init__(self) -> None:
        self._last: list[tuple[list[Message], list[T], Convert[T]]] = []

    def converted(self, messages: list[Message], start: Callable[[], Convert[T]]) -> list[T]:
        """`start` gives a function that is called for each message in turn. Do not change items."""
        try:
            done, items, convert = self._last.pop()  # so no two threads work on the same
        except IndexError:
            done, items, convert = [], [], start()
        if messages[: len(done)] != done:
            done, items, convert = [], [], start()
        items = items + [item for message in messages[len(done) :] for item in convert(message)]
        self._last[:] = [(list(messages), items, convert)]
        return items


class Builder(ABC):
    """Writes the body of a request in one format. It always asks for a stream."""

    path: ClassVar[str]  # follows the base URL
    valid_id = re.compile(r"[\w-]{1,40}", re.ASCII)  # for a tool call
    takes_pdfs: ClassVar[bool] = True
    settings: Mapping[str, str]  # the field for each setting that it has, as in "options.seed"

    def __init__(
        self, recipient: Recipient, bytes_of: Callable[[str], bytes], sent: PrefixCache[Json]
    ) -> None:
        """`bytes_of` gives an attachment by its digest. A run's calls to a model share `sent`."""
        self.recipient = recipient
        self._bytes_of = bytes_of
        self._sent = sent

    @staticmethod
    def headers(key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, request: Request, max_output: int) -> Json:
        body = self._body(request, max_output)
        for name, value in request.settings.given.items():
            if name in self.settings:
                *sections, field = self.settings[name].split(".")
                inner = reduce(lambda outer, name: outer.setdefault(name, {}), sections, body)
                inner[field] = self._setting(name, value)
        return _merged(body, request.settings.extra_body or {})

    @abstractmethod
    def _body(self, request: Request, max_output: int) -> Json:
        """The body without the request's settings."""

    @abstractmethod
    def _encode(self, message: Message, reasoning: list[Json]) -> list[Json]:
        """`reasoning` is what came with the message, if this same model wrote it."""

    def _setting(self, name: str, value: Any) -> Any:
        """A setting's value as this format writes it."""
        return value

    def _new_id(self, number: int) -> str:
        return f"call_mapped_{number}"

    def _base64(self, item: Attached) -> str:
        return base64.b64encode(self._bytes_of(str(item.digest))).decode()

    def _data_url(self, item: Attached) -> str:
        return f"data:{item.media_type};base64,{self._base64(item)}"

    def _encoded(self, messages: list[Message]) -> list[Json]:
        return self._sent.converted(messages, self._encoder)

    def _encoder(self) -> Callable[[Message], list[Json]]:
        """Returns a function that encodes messages in turn, with unique ids that are valid here."""
        used: set[str] = set()
        renamed: dict[str, str] = {}

        def encode(message: Message) -> list[Json]:
            for call in message.tool_calls:
                keep = call.id not in used and self.valid_id.fullmatch(call.id)
                renamed[call.id] = call.id if keep else self._new_id(len(used))
                used.add(renamed[call.id])
            message = replace(
                message,
                tool_calls=tuple(replace(c, id=renamed[c.id]) for c in message.tool_calls),
                call_id=renamed.get(message.call_id, message.call_id),
            )
            thought = message.reasoning
            is_own = thought is not None and thought.author == self.recipient.author
            return self._encode(message, thought.blocks if thought and is_own else [])

        return encode


def arguments_object(call: ToolCall) -> Json:
    return call.arguments if isinstance(call.arguments, dict) else {}


def arguments_text(call: ToolCall) -> str:
    return msgspec.json.encode(arguments_object(call)).decode()


def system_message(request: Request) -> list[Json]:
    return [{"role": "system", "content": request.system}] if request.system else []


def function_tool(tool: ToolSpec) -> Json:
    return {"type": "function", "function": msgspec.structs.asdict(tool)}


def _merged(body: Json, extra: Json) -> Json:
    both = {
        k for k in body.keys() & extra if isinstance(body[k], dict) and isinstance(extra[k], dict)
    }
    return body | extra | {key: _merged(body[key], extra[key]) for key in both}
