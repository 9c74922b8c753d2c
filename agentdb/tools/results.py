"""Turn whatever a user's function returns into text for a model, and attachments."""

import inspect
import re
from collections.abc import AsyncIterable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from agentdb.base.attachments import Attachment, media_type_of
from agentdb.base.records import NoJsonError, plain

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_UNREAD = "(There are more items. They were not read, since the result is over its limit.)"


class ResultWriter:
    def __init__(self, most_bytes: int) -> None:
        """A generator is read until it has given `most_bytes`, since it may never end."""
        self.attachments: list[Attachment] = []
        self._room = most_bytes

    def text_of(self, result: Any) -> str:
        """Raises TypeError for an object that has no data to show."""
        if isinstance(result, bytes) and (media_type := media_type_of(result)):
            result = Attachment(result, media_type)
        if isinstance(result, bytes):
            return result.decode(errors="replace")
        if isinstance(result, str):
            return str(result)
        if isinstance(result, Attachment):
            return self._attach(result)
        kinds = set(map(type, result)) if type(result) in (list, tuple) else set()
        if kinds in ({Attachment}, {Attachment, str}):
            return "\n".join(map(self.text_of, result))
        return "Done." if result is None else self.json_of(result)

    def json_of(self, value: Any) -> str:
        return msgspec.json.encode(value, enc_hook=self._data_of).decode()

    def items_of(self, iterable: Iterable[Any]) -> list[Any]:
        items: list[Any] = []
        for item in iterable:
            if not self._keep(item, items):
                break
        return items

    async def async_items_of(self, iterable: AsyncIterable[Any]) -> list[Any]:
        items: list[Any] = []
        async for item in iterable:
            if not self._keep(item, items):
                break
        if inspect.isasyncgen(iterable):
            await iterable.aclose()
        return items

    def _keep(self, item: Any, items: list[Any]) -> bool:
        """Returns whether there is room for more."""
        items.append(item if self._room > 0 else _UNREAD)
        if self._room <= 0:
            return False
        measuring = ResultWriter(self._room)
        self._room -= len(measuring.json_of(item)) + sum(
            len(a.data) // 100 for a in measuring.attachments
        )
        return True

    def _attach(self, attachment: Attachment) -> str:
        self.attachments.append(attachment)
        return f"[Attached: {attachment.name or attachment.media_type}]"

    def _data_of(self, value: Any) -> Any:
        """`plain`, and for what that refuses to store, whatever a model could still read."""
        if isinstance(value, Attachment):
            return self._attach(value)
        with suppress(NoJsonError):
            return plain(value)
        has_text = any("__str__" in vars(base) for base in type(value).__mro__[:-1])
        if isinstance(value, Iterable) and not has_text:
            return list(value) if hasattr(value, "__len__") else self.items_of(value)
        if not _ADDRESS.search(text := str(value)):
            return text
        names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
        if callable(value) or not (public := [name for name in names if name[:1] != "_"]):
            raise TypeError(f"a {type(value).__name__} has no data to show")
        return {name: getattr(value, name, None) for name in public}
