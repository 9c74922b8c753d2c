"""A tool is a typed function with a docstring."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_type_hints, overload

import msgspec

from agentdb.base.lazy import lazy
from agentdb.base.records import Json, ToolSpec
from agentdb.base.text import shortened
from agentdb.errors import UsageError
from agentdb.journal.kinds.steps import Reading, Scored

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolError(Exception):
    """Raise it in a tool to give the model this message and nothing else."""


@dataclass(frozen=True)
class ToolResult:
    """A built-in tool's result, with what the journal should know of it."""

    text: str
    entries: dict[str, int] = field(default_factory=dict)  # that hold its passages, by source
    reads: Sequence[int] = ()
    wrote: int | None = None
    readings: Sequence[Reading] | None = None  # if not the passages in `text`
    scores: Sequence[Scored] = ()


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    name: str
    protected: bool = False
    idempotent: bool = False
    readonly: bool = False
    secrets: Mapping[str, str] = field(default_factory=dict)
    atomic: bool = False  # it writes only to the file, so it can commit with its step
    built_in: bool = False  # its first parameter is a `Caller`, which the model does not see
    # What it does with a placeholder in its arguments: it never gets one; it works on redacted
    # text, as the file does; or it gets only those of credentials, and sees to them.
    placeholders: Literal["refused", "kept", "own"] = "refused"
    description: str | None = None  # in place of the docstring

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def is_safe_to_repeat(self) -> bool:
        return self.idempotent or self.readonly or self.atomic

    @lazy
    def spec(self) -> ToolSpec:
        try:
            schema = msgspec.json.schema(self._arguments)
        except (TypeError, NameError) as error:
            raise UsageError(f"The tool {self.name} has a type that JSON lacks: {error}") from error
        definitions = schema["$defs"]
        parameters = definitions.pop(self._arguments.__name__)
        parameters = {k: v for k, v in parameters.items() if k not in ("title", "description")}
        parameters |= {"$defs": definitions} if definitions else {}
        return ToolSpec(
            self.name, self.description or inspect.getdoc(self.function) or self.name, parameters
        )

    def parse(self, arguments: Json | str) -> dict[str, Any]:
        if isinstance(arguments, str):
            raise ToolError(f"The arguments are not a JSON object: {shortened(arguments, 200)}")
        return self._checked(arguments)

    def _checked(self, arguments: Json) -> dict[str, Any]:
        try:
            return msgspec.structs.asdict(msgspec.convert(arguments, self._arguments, strict=False))
        except msgspec.ValidationError as error:
            raise ToolError(f"Bad arguments for {self.name}: {error}") from error

    @lazy
    def _arguments(self) -> type[msgspec.Struct]:
        hints = get_type_hints(self.function, include_extras=True)
        fields: list[Any] = []
        parameters = list(inspect.signature(self.function).parameters.items())
        for name, parameter in parameters[self.built_in :]:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(
                    f"The tool {self.name} can take only named parameters: {parameter}"
                )
            if name not in self.secrets:
                default = () if parameter.default is parameter.empty else (parameter.default,)
                fields.append((name, hints.get(name, Any), *default))
        return msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    protected: bool = False,
    idempotent: bool = False,
    readonly: bool = False,
    secrets: Mapping[str, str] | None = None,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    protected: bool = False,
    idempotent: bool = False,
    readonly: bool = False,
    secrets: Mapping[str, str] | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a function, sync or async.

    protected: it runs only under a grant.
    idempotent: running it twice does no harm, so after a crash it is retried without asking.
    readonly: it changes nothing, so it may also be used while planning.
    secrets: parameters to fill from the host's variables, as {"token": "STRIPE_KEY"}. The model
        never sees those parameters, and their values are redacted from the result.
    """

    def make(function: Callable[..., Any]) -> Tool:
        made = Tool(
            function, name or function.__name__, protected, idempotent, readonly, secrets or {}
        )
        if not _NAME.fullmatch(made.name):
            raise UsageError(f'"{made.name}" cannot name a tool. Use up to 64 of A-Z a-z 0-9 _ -.')
        if unknown := made.secrets.keys() - inspect.signature(function).parameters.keys():
            raise UsageError(f"The tool {made.name} has no parameter {', '.join(unknown)}.")
        return made

    return make if function is None else make(function)
