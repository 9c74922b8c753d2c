"""A model for users' tests, which says what it was told to."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from agentdb.base.records import Completion, Message, ToolCall, json_object, new_id
from agentdb.errors import UsageError
from agentdb.wire.requests import Request

SCRIPTED = "scripted"  # in place of a provider's name

_Call = tuple[str, Mapping[str, Any]]
Reply = str | _Call | list[_Call] | Callable[[Request], "Reply"]


class ScriptedModel:
    """Pass it as `model=`, to a run or to an `Agent`. It needs no server, and costs nothing.

    replies: one for each call, in order. Each is a text, a `(tool, arguments)` pair, a list of
        such pairs, or a function of the `Request` that gives one of those. A function alone
        answers every call.
    """

    def __init__(self, replies: Iterable[Reply] | Callable[[Request], Reply]) -> None:
        self.requests: list[Request] = []  # those that it has been sent
        self._always = replies if callable(replies) else None
        given = () if callable(replies) else [replies] if isinstance(replies, str) else replies
        self._replies = deque(given)
        self._lock = threading.Lock()
        for reply in self._replies:
            if not callable(reply):
                _message_of(reply)

    def __call__(self, request: Request) -> Completion:
        with self._lock:
            self.requests.append(replace(request, messages=list(request.messages)))
            if not (self._always or self._replies):
                raise UsageError(f"The script has no reply for call {len(self.requests)}.")
            reply = self._always or self._replies.popleft()
        return Completion(_message_of(reply(request) if callable(reply) else reply))


def _message_of(reply: object) -> Message:
    if isinstance(reply, str):
        return Message("assistant", reply)
    calls = []
    for call in reply if isinstance(reply, list) and reply else [reply]:
        match call:
            case (str(tool), Mapping() as arguments):
                calls.append(ToolCall(f"call_{new_id()}", tool, json_object(arguments, "call")))
            case _:
                raise UsageError(
                    "A scripted reply is a text, a (tool, arguments) pair, a list of pairs or a "
                    f"function, not {reply!r}."
                )
    return Message("assistant", tool_calls=tuple(calls))
