"""`@recorded`: make the calls of a program's own function steps of the run that records it."""

import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar, cast, overload
from urllib.parse import quote, unquote, urlsplit

import msgspec

from agentdb.base.portable import Codec, UnportableError
from agentdb.base.records import Json, as_list
from agentdb.engine.failures import exception_of, failure_of
from agentdb.errors import UsageError
from agentdb.journal.kinds.steps import ToolOutput
from agentdb.journal.users import is_in_a_users_run
from agentdb.redact.values import kind_of_name

F = TypeVar("F", bound=Callable[..., Any])

VARIABLE = "AGENTDB_RECORDING"  # the relay's address
_IN_PATH = "/proc/agentdb-recording/"  # nobody can make a folder there
BEGIN_PATH, END_PATH = "/steps/begin", "/steps/end"
NEVER_ENDED = ""  # in a replay, in place of a call's id

# What frameworks pass to a tool besides its arguments. It differs from one run to the next.
_NOT_ARGUMENTS = ("cls", "run_manager", "callbacks")
_FRAMEWORKS_OWN = re.compile(r"Context|Runtime|RunnableConfig")
_CODEC = Codec()


class Begin(NamedTuple):
    name: str
    arguments: Json
    idempotent: bool
    within: str | None  # the call that makes this one


class End(NamedTuple):
    id: str
    output: ToolOutput


class CallLog(Protocol):
    """Where the calls of recorded functions go: a `Program`, here or in another process."""

    def begin_call(self, begin: Begin) -> ToolOutput | str: ...
    def end_call(self, id: str, output: ToolOutput) -> None: ...


class _Open(NamedTuple):
    log: CallLog
    url: str
    process: int
    is_private: bool  # a user's, which no call joins from outside its context


_here: ContextVar[_Open | None] = ContextVar("recording", default=None)
_within: ContextVar[str | None] = ContextVar("recorded call", default=None)
_all_open: list[_Open] = []  # a new thread does not inherit the context
_opening = threading.Lock()


@contextmanager
def recording_into(log: CallLog, url: str, *, is_private: bool) -> Iterator[None]:
    outer, own = _here.get(), _Open(log, url, os.getpid(), is_private)
    _here.set(own)
    _change_open(lambda: _all_open.append(own))
    try:
        yield
    finally:
        _change_open(lambda: _all_open.remove(own))
        _here.set(outer)


def _change_open(change: Callable[[], None]) -> None:
    """Workers that the program starts find the recording, if it is alone and no user's."""
    with _opening:
        change()
        is_found = len(_all_open) == 1 and not _all_open[0].is_private
        if url := _all_open[0].url if is_found else _INHERITED:
            os.environ[VARIABLE] = url
        else:
            os.environ.pop(VARIABLE, None)
        if "PATH" in os.environ:
            os.environ["PATH"] = _search_path_with(url)


def variables_for(url: str) -> dict[str, str]:
    return {VARIABLE: url, "PATH": _search_path_with(url)}


def _search_path_with(url: str | None) -> str:
    """MCP clients pass their servers few variables, but always PATH. So that has it too."""
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    folders = [folder for folder in folders if not folder.startswith(_IN_PATH)]
    return os.pathsep.join([*folders, *([_IN_PATH + quote(url, safe="")] if url else [])])


def _address_in_variables() -> str | None:
    marked = os.environ.get("PATH", "").partition(_IN_PATH)[2].partition(os.pathsep)[0]
    return os.environ.get(VARIABLE) or unquote(marked) or None


_INHERITED = _address_in_variables()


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
        if (log := current_log()) is None:
            return function(*arguments, **named)
        if isinstance(id := log.begin_call(call.begin(arguments, named)), ToolOutput):
            return _value_of(id)
        if id == NEVER_ENDED:
            raise UsageError(f"This call of {function.__name__} never ended in the recording.")
        with call.executing(log, id) as returned:
            returned.append(function(*arguments, **named))
        return returned[0]

    @functools.wraps(function)
    async def awaited(*arguments: Any, **named: Any) -> Any:
        from asyncio import Event, to_thread

        if (log := current_log()) is None:
            return await function(*arguments, **named)
        id = await to_thread(log.begin_call, call.begin(arguments, named))  # it may wait
        if isinstance(id, ToolOutput):
            return _value_of(id)
        if id == NEVER_ENDED:
            await Event().wait()  # until the program cancels it, as it did then
        with call.executing(log, id) as returned:
            returned.append(await function(*arguments, **named))
        return returned[0]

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
        return Begin(self._name, given, self._idempotent, _within.get())

    @contextmanager
    def executing(self, log: CallLog, id: str) -> Iterator[list[Any]]:
        """Commits what the block puts in the list, or the error that it raises."""
        returned, token = list[Any](), _within.set(id)
        try:
            yield returned
            output = self._output_of(returned[0])
        except Exception as error:
            log.end_call(id, _output_of_error(error))
            raise
        finally:
            _within.reset(token)
        log.end_call(id, output)

    def _output_of(self, value: Any) -> ToolOutput:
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
    """An object that is no data counts by its type, and by its public texts and numbers."""
    try:
        return _CODEC.encode(value)
    except UnportableError:
        if isinstance(value, dict):
            return {str(key): _described(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(_described, value))
        if isinstance(value, str):
            return ascii(value)
        fields = getattr(value, "__dict__", {}).items()
        return {"object": type(value).__name__} | {
            name: _described(item)
            for name, item in fields
            if isinstance(item, str | int | float) and name[0] != "_" and not kind_of_name(name)
        }


def _output_of_error(error: Exception) -> ToolOutput:
    failure = failure_of(error)
    return ToolOutput(f"{failure.name}: {failure.message}", failure=failure)


def _value_of(output: ToolOutput) -> Any:
    if output.failure:
        raise exception_of(output.failure)
    return output.text if output.value is None else _CODEC.decode(output.value[0])


def current_log() -> CallLog | None:
    found = [own for own in _all_open if own is _here.get()]
    if not found and is_in_a_users_run():  # what it returns is theirs
        return _Remote(_INHERITED) if _INHERITED else None
    found = found or [own for own in _all_open if not own.is_private]
    if len(found) > 1:
        raise UsageError(
            "Several recordings are open, and this thread belongs to none. Start it with "
            "contextvars.copy_context().run."
        )
    for own in found:
        return own.log if own.process == os.getpid() else _Remote(own.url)
    return _Remote(url) if (url := _address_in_variables()) else None


class _Remote:
    """The call log of the process that started this one, reached through its relay."""

    def __init__(self, url: str) -> None:
        self._url = url

    def begin_call(self, begin: Begin) -> ToolOutput | str:
        answer = self._post(BEGIN_PATH, begin)
        return cast(ToolOutput | str, msgspec.convert(answer, ToolOutput | str))

    def end_call(self, id: str, output: ToolOutput) -> None:
        self._post(END_PATH, End(id, output))

    def _post(self, path: str, body: Begin | End) -> Any:
        from contextlib import closing
        from http.client import HTTPConnection, HTTPException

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
