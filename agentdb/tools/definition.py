"""A tool is a typed callable with a docstring."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

from agentdb.base.compat import lazy
from agentdb.base.records import Json, ToolSpec
from agentdb.base.shapes import Mismatch
from agentdb.base.text import shortened
from agentdb.errors import UsageError
from agentdb.journal.kinds.steps import Reading, Scored
from agentdb.tools.parameters import Parameters, ToolContext, original, takes_context

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolError(Exception):
    """Raise it in a tool to give the model this message and nothing else."""


class Wait(Exception):
    """Raise it in a tool to pause the run, until `resume(results={context.call_id: ...})`."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = str(reason)


@dataclass(frozen=True)
class ToolResult:
    """A built-in tool's result, with what the journal should know of it."""

    text: str
    entries: dict[str, int] = field(default_factory=dict)  # that hold its passages, by source
    reads: Sequence[int] = ()
    wrote: int | None = None
    readings: Sequence[Reading] | None = None  # if not the passages in `text`
    scores: Sequence[Scored] = ()
    quotes: bool = True  # outside its passages it has only our wording, and what `reads` hold


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    name: str
    protected: bool | Callable[..., Any] = False
    idempotent: bool = False
    readonly: bool = False
    secrets: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    parallel: bool | None = None
    atomic: bool = False  # it writes only to the file, so it can commit with its step
    built_in: bool = False  # its parameter `caller` is a `CallingRun`, which the model does not see
    in_workspace: bool = False  # what it returns comes from the workspace's files
    # What it does with a placeholder in its arguments: it never gets one; it works on redacted
    # text, as the file does; or it gets those that the model saw, and sees to them.
    placeholders: Literal["refused", "kept", "own"] = "refused"
    description: str | None = None  # in place of the docstring

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        """A tool that is a method is bound like one."""
        function: Any = self.function
        first = next(
            iter(inspect.signature(getattr(function, "__func__", function)).parameters), ""
        )
        if first not in ("self", "cls") or inspect.ismethod(function):
            return self
        return dataclasses.replace(self, function=function.__get__(instance, owner))

    @property
    def is_safe_to_repeat(self) -> bool:
        return self.idempotent or self.readonly or self.atomic

    @lazy
    def spec(self) -> ToolSpec:
        description = self.description or self._parameters.description or self.name
        return ToolSpec(self.name, description, self._parameters.schema)

    def parse(self, arguments: Json | str) -> dict[str, Any]:
        if isinstance(arguments, str):
            raise ToolError(f"The arguments are not a JSON object: {shortened(arguments, 200)}")
        return self._checked(arguments)

    def call(self, values: dict[str, Any], context: Callable[[], ToolContext]) -> Any:
        name = self._parameters.context
        return self._parameters.call(self.function, values | ({name: context()} if name else {}))

    def protection_for(self, arguments: dict[str, Any], context: Callable[[], ToolContext]) -> Any:
        """What `protected` says of this call.

        A function gets the arguments that it names. One whose only parameter names none of them
        gets them all, as a dict.
        """
        if not callable(self.protected):
            return self.protected
        wanted = inspect.signature(self.protected).parameters
        named: dict[str, Any] = {}
        for name, parameter in wanted.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named |= arguments
            elif name == self._parameters.context or takes_context(parameter):
                named[name] = context()
            elif name in arguments:
                named[name] = arguments[name]
            elif len(wanted) == 1:
                return self.protected(dict(arguments))
        return self.protected(**named)

    def _checked(self, arguments: Json) -> dict[str, Any]:
        try:
            return self._parameters.parse(arguments)
        except Mismatch as error:
            raise ToolError(f"Bad arguments for {self.name}: {error}") from error

    @lazy
    def _parameters(self) -> Parameters:
        try:
            return Parameters(self.function, ["caller"] if self.built_in else self.secrets)
        except (TypeError, ValueError) as error:
            raise UsageError(f"The tool {self.name} {error}") from error


class _Options(TypedDict, total=False):
    name: str | None
    protected: bool | Callable[..., Any]
    idempotent: bool
    readonly: bool
    secrets: Mapping[str, str] | None
    timeout: float | None
    parallel: bool | None


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    protected: bool | Callable[..., Any] = False,
    idempotent: bool = False,
    readonly: bool = False,
    secrets: Mapping[str, str] | None = None,
    timeout: float | None = None,
    parallel: bool | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of any callable, sync or async.

    protected: it runs only under a grant or an approval. A function of the arguments says
        whether one call is protected.
    idempotent: running it twice does no harm, so after a crash it is retried without asking.
    readonly: it changes nothing, so it may also be used while planning.
    secrets: parameters to fill from the host's variables, as {"token": "STRIPE_KEY"}. The model
        never sees those parameters, and their values are redacted from the result.
    timeout: the seconds after which the model is told that it did not finish.
    parallel: whether it may run beside other calls of the same reply. By default a read-only
        tool does, if its agent allows that.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"A tool's timeout must be a positive number of seconds, not {timeout!r}.")

    def make(function: Callable[..., Any]) -> Tool:
        if not (callable(function) or isinstance(function, classmethod)):
            raise UsageError(f"A tool must be callable, and {function!r} is not.")
        flags = (protected, idempotent, readonly, secrets or {}, timeout, parallel)
        made = Tool(function, name or _name_of(function), *flags)
        if not _NAME.fullmatch(made.name):
            raise UsageError(f'"{made.name}" cannot name a tool. Use up to 64 of A-Z a-z 0-9 _ -.')
        if secrets and (unknown := secrets.keys() - inspect.signature(function).parameters.keys()):
            raise UsageError(f"The tool {made.name} has no parameter {', '.join(unknown)}.")
        return made

    return make if function is None else make(function)


def as_tool(function: Callable[..., Any]) -> Tool:
    """A partial of a tool stays as protected as that tool."""
    if isinstance(function, partial) and isinstance(inner := function.func, Tool):
        bound = partial(inner.function, *function.args, **function.keywords)
        return dataclasses.replace(inner, function=bound)
    return function if isinstance(function, Tool) else tool(function)


def _name_of(function: Callable[..., Any]) -> str:
    named = original(function)
    return str(type(named.__self__).__name__ if named.__name__ == "__call__" else named.__name__)
