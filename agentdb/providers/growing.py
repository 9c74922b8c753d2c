"""Work on a run's messages once each, though every call sends all of them again."""

from collections.abc import Callable
from typing import Generic, TypeVar

from agentdb.base.records import Message

T = TypeVar("T")
Convert = Callable[[Message], list[T]]


class Growing(Generic[T]):
    """Keeps what was made of the last list of messages, for a next list that starts with it."""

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
