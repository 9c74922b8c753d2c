"""`@recorded`: make the calls of a program's own function steps of the run that records it."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar, cast, overload

import msgspec

from agentdb.base.portable import Codec, UnportableError
from agentdb.base.records import Json, as_list
from agentdb.engine.failures import exception_of, failure_of
from agentdb.errors import UsageError
from agentdb.journal.kinds.steps import ToolOutput

F = TypeVar("F", bound=Callable[..., Any])

VARIABLE = "AGENTDB_RECORDING"  # the relay's address
BEGIN_PATH, END_PATH = "/steps/begin", "/steps/end"

# What frameworks pass to a tool besides its arguments. It differs from one run to the next.
_NOT_ARGUMENTS = ("self", "cls", "run_manager", "callbacks")
_FRAMEWORKS_OWN = re.compile(r"Context|Runtime|RunnableConfig")
_CODEC = Codec()


class Begin(NamedTuple):
    name: str
    arguments: Json
    idempotent: bool


class End(NamedTuple):
    id: str
    output: ToolOutput


class Steps(Protocol):
    def begin_call(self, name: str, arguments: Json, idempotent: bool) -> ToolOutput | str: ...
    def end_call(self, id: str, output: ToolOutput) -> None: ...


_here: ContextVar[Steps | None] = ContextVar("recording", default=None)
_in_this_process: list[Steps] = []  # a new thread does not inherit the context


@contextmanager
def recording_into(steps: Steps) -> Iterator[None]:
    outer = _here.get()
    _here.set(steps)
    _in_this_process.append(steps)
    try:
        yield
    finally:
        _in_this_process.remove(steps)
        _here.set(outer)


os.register_at_fork(after_in_child=_in_this_process.clear)


@overload
def recorded(function: F, /) -> F: ...
@overload
def recorded(*, idempotent: bool = False, ignore: Iterable[str] = ()) -> Callable[[F], F]: ...
def recorded(
    function: Any = None, /, *, idempotent: bool = False, ignore: Iterable[str] = ()
) -> Any:
    """Under a recording, each call is a step, and is not executed again in a replay or a resume.

    Elsewhere it is a plain call. Put it under a framework's own tool decorator.

    idempotent: after a crash in the middle of a call, execute it again without asking.
    ignore: parameters that are neither stored nor compared.
    """
    if function is None:
        return functools.partial(recorded, idempotent=idempotent, ignore=ignore)
    call = _Function(function, idempotent, as_list(ignore))

    @functools.wraps(function)
    def sync(*arguments: Any, **named: Any) -> Any:
        if (steps := _current()) is None:
            return function(*arguments, **named)
        if isinstance(id := steps.begin_call(*call.begin(arguments, named)), ToolOutput):
            return _value_of(id)
        try:
            value = function(*arguments, **named)
            output = call.output_of(value)
        except Exception as error:
            steps.end_call(id, _output_of_error(error))
            raise
        steps.end_call(id, output)
        return value

    @functools.wraps(function)
    async def awaited(*arguments: Any, **named: Any) -> Any:
        from asyncio import to_thread

        if (steps := _current()) is None:
            return await function(*arguments, **named)
        id = await to_thread(steps.begin_call, *call.begin(arguments, named))  # it may wait
        if isinstance(id, ToolOutput):
            return _value_of(id)
        try:
            value = await function(*arguments, **named)
            output = call.output_of(value)
        except Exception as error:
            steps.end_call(id, _output_of_error(error))
            raise
        steps.end_call(id, output)  # at once: a cancel here would lose an effect's outcome
        return value

    return awaited if inspect.iscoroutinefunction(function) else sync


class _Function:
    def __init__(self, function: Any, idempotent: bool, ignore: list[str]) -> None:
        if not inspect.isroutine(function):
            raise UsageError(
                f"@recorded needs a function, not a {type(function).__name__}. "
                "Put it under the framework's decorator."
            )
        self._name, self._signature = function.__name__, inspect.signature(function)
        self._idempotent, self._ignored = idempotent, {*ignore, *_NOT_ARGUMENTS}
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"{self._name} is a generator, which cannot be recorded. Return a list."
            )
        if unknown := set(ignore) - self._signature.parameters.keys():
            raise UsageError(f"{self._name} has no parameter {min(unknown)} to ignore.")
        for name, parameter in self._signature.parameters.items():
            if "RunnableConfig" in str(parameter.annotation):
                self._ignored.add(name)

    def begin(self, arguments: tuple[Any, ...], named: Json) -> Begin:
        bound = self._signature.bind(*arguments, **named)
        bound.apply_defaults()
        given = {
            name: _described(value)
            for name, value in bound.arguments.items()
            if name not in self._ignored and not _is_a_frameworks(value)
        }
        return Begin(self._name, given, self._idempotent)

    def output_of(self, value: Any) -> ToolOutput:
        try:
            data = _CODEC.encode(value)
        except UnportableError as error:
            raise UnportableError(
                f"{self._name} has run, but its result was not recorded: {error}. Return data."
            ) from None
        if isinstance(data, str):
            return ToolOutput(data)
        return ToolOutput(msgspec.json.encode(data).decode(), value=[data])


def _is_a_frameworks(value: Any) -> bool:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    is_theirs = package.startswith(
        ("pydantic_ai", "agents", "lang", "mcp", "llama_index", "agentdb")
    )
    return is_theirs and bool(_FRAMEWORKS_OWN.search(kind.__name__))


def _described(value: Any) -> Any:
    """An object that is no data, such as a connection, counts only by its type."""
    try:
        return _CODEC.encode(value)
    except UnportableError:
        if isinstance(value, dict):
            return {str(key): _described(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(_described, value))
        return ascii(value) if isinstance(value, str) else f"<{type(value).__name__}>"


def _output_of_error(error: Exception) -> ToolOutput:
    failure = failure_of(error)
    return ToolOutput(f"{failure.name}: {failure.message}", failure=failure)


def _value_of(output: ToolOutput) -> Any:
    if output.failure:
        raise exception_of(output.failure)
    return output.text if output.value is None else _CODEC.decode(output.value[0])


def _current() -> Steps | None:
    if (steps := _here.get()) in _in_this_process:
        return steps
    if len(_in_this_process) > 1:
        raise UsageError(
            "Several recordings are open, and this thread belongs to none. Start it with "
            "contextvars.copy_context().run."
        )
    if _in_this_process:
        return _in_this_process[0]
    return _Remote(url) if (url := os.environ.get(VARIABLE)) else None


class _Remote:
    """The steps of the process that has started this one."""

    def __init__(self, url: str) -> None:
        self._url = url

    def begin_call(self, name: str, arguments: Json, idempotent: bool) -> ToolOutput | str:
        answer = self._post(BEGIN_PATH, Begin(name, arguments, idempotent))
        return cast(ToolOutput | str, msgspec.convert(answer, ToolOutput | str))

    def end_call(self, id: str, output: ToolOutput) -> None:
        self._post(END_PATH, End(id, output))

    def _post(self, path: str, body: Begin | End) -> Any:
        from contextlib import closing
        from http.client import HTTPConnection, HTTPException
        from urllib.parse import urlsplit

        parts = urlsplit(self._url)
        try:
            with closing(HTTPConnection(parts.netloc)) as connection:
                connection.request("POST", parts.path + path, msgspec.json.encode(body))
                answer = msgspec.json.decode(connection.getresponse().read())
        except (OSError, HTTPException, ValueError) as error:
            raise UsageError(f"The recording in {VARIABLE} is over ({error}).") from None
        if "error" in answer:
            raise UsageError(answer["error"]["message"])
        return answer["answer"]
