"""Read a callable's signature and docstring: what a model is told, and how it is then called."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    NamedTuple,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

from agentdb.base.compat import Deps
from agentdb.base.records import Json
from agentdb.base.roles import parts_of_type
from agentdb.base.shapes import Mismatch, Shape, require_known_fields, schemas_in, shape_of

if TYPE_CHECKING:
    from agentdb.database import AgentDB
_NO_DEFAULT = inspect.Parameter.empty
# Google's, NumPy's and Sphinx's ways to describe parameters.
_LISTS_PARAMETERS = re.compile(
    r"^(?:Args:|Arguments:|Parameters:?|Params:)$|^:param ", re.MULTILINE
)
_NAMES_CONTEXT = re.compile(r"['\"]?(?:Optional\[['\"]?)?(?:\w+\.)*ToolContext(?:$|['\"\[\]]| \|)")


@dataclass(frozen=True)
class ToolContext(Generic[Deps]):
    """A tool's parameter of this type is filled in by agentdb, and hidden from the model."""

    deps: Deps = dataclasses.field(repr=False)  # what the caller passed as `deps`
    user: str | None
    run_id: str
    call_id: str  # the same on a retry, so it can be an idempotency key; empty for instructions
    db: "AgentDB" = dataclasses.field(
        repr=False
    )  # what it hands out is recorded as the step's reads


class _Field(NamedTuple):
    shape: Shape
    default: Any
    description: str | None

    def convert(self, value: Any) -> Any:
        """A value that fits as it is stays so. Else, take the one other reading that it has."""
        try:
            return self._exactly(value)
        except Mismatch:
            if value is None and self.default is not _NO_DEFAULT:
                return self.fresh_default()
            if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
                with suppress(msgspec.DecodeError, RecursionError):
                    return self._exactly(msgspec.json.decode(value))
            raise

    def _exactly(self, value: Any) -> Any:
        require_known_fields(self.shape.schema, value)
        return self.shape.convert(value)

    def fresh_default(self) -> Any:
        is_mutable = isinstance(self.default, list | dict | set)
        return copy.deepcopy(self.default) if is_mutable else self.default


class Parameters:
    def __init__(self, function: Callable[..., Any], hidden: Collection[str]) -> None:
        """Raises TypeError for a callable that cannot be described. We fill in `hidden`."""
        self.context: str | None = None  # the one that takes a ToolContext
        self.description, described = _read_docstring(inspect.getdoc(original(function)) or "")
        self._fields: dict[str, _Field] = {}
        self._positional: list[str] = []
        bound = function.keywords if isinstance(function, partial) else {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"can take only named parameters: {parameter}")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            if name in hidden or name in bound:
                continue
            try:
                if takes_context(parameter):
                    self.context = name
                else:
                    self._fields[name] = _field_of(function, parameter, described.get(name))
            except (TypeError, NameError) as error:
                raise TypeError(f"has a type that JSON lacks, for {name}: {error}") from error

    @property
    def schema(self) -> Json:
        definitions: Json = {}
        properties = {name: _property(field, definitions) for name, field in self._fields.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": [n for n, field in self._fields.items() if field.default is _NO_DEFAULT],
            "additionalProperties": False,
        } | ({"$defs": definitions} if definitions else {})

    def parse(self, arguments: Json) -> dict[str, Any]:
        """Raises Mismatch."""
        for name in sorted(arguments.keys() - self._fields.keys()):
            raise Mismatch(f"Object contains unknown field `{name}`")
        parsed = {}
        for name, field in self._fields.items():
            if name not in arguments and field.default is _NO_DEFAULT:
                raise Mismatch(f"Object missing required field `{name}`")
            try:
                is_given = name in arguments
                parsed[name] = field.convert(arguments[name]) if is_given else field.fresh_default()
            except Mismatch as error:
                inside = str(error).replace("`$", f"`$.{name}")
                raise Mismatch(inside if "`$" in inside else f"{error} - at `$.{name}`") from error
        return parsed

    def call(self, function: Callable[..., Any], values: dict[str, Any]) -> Any:
        named = {name: value for name, value in values.items() if name not in self._positional}
        return function(*(values[name] for name in self._positional), **named)


def original(function: Callable[..., Any]) -> Any:
    """What gives a callable its name and its docstring."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    if hasattr(function, "__name__"):
        return function
    return function.__call__ if type(function).__doc__ is None else type(function)  # type: ignore[operator]


def takes_context(parameter: inspect.Parameter) -> bool:
    """A quoted type is not evaluated, since its type of `deps` may be unknown at run time."""
    parts = list(parts_of_type(parameter.annotation))
    quoted = (getattr(part, "__forward_arg__", part) for part in parts)
    return ToolContext in (get_origin(part) or part for part in parts) or any(
        isinstance(text, str) and _NAMES_CONTEXT.match(text) for text in quoted
    )


def _field_of(
    function: Callable[..., Any], parameter: inspect.Parameter, description: str | None
) -> _Field:
    hint, default = _hint_of(function, parameter), parameter.default
    if type(default).__name__ == "FieldInfo":  # as in `cents: int = pydantic.Field(gt=0)`
        hint = Annotated[hint, default]
        default = (
            _NO_DEFAULT if default.is_required() else default.get_default(call_default_factory=True)
        )
    for note in get_args(hint)[1:] if get_origin(hint) is Annotated else ():
        description = note if isinstance(note, str) else getattr(note, "documentation", description)
    return _Field(shape_of(hint), default, description)


def _hint_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    home = inspect.unwrap(original(function))
    names = getattr(home, "__globals__", None) or vars(inspect.getmodule(home) or inspect)
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    return get_type_hints(holder, names, include_extras=True)["it"]


def _property(field: _Field, definitions: Json) -> Json:
    """Adds what its schema refers to to `definitions`."""
    schema = copy.deepcopy(field.shape.schema)
    own = schema.get("$defs", {})
    if any(definitions.get(name, value) != value for name, value in own.items()):
        suffix = f"_{len(definitions)}"  # another type has the same name
        for part in filter(lambda part: "$ref" in part, schemas_in(schema)):
            part["$ref"] += suffix
        own = {name + suffix: value for name, value in own.items()}
    definitions |= own
    schema.pop("$defs", None)
    if field.description:
        schema.setdefault("description", field.description)
    if field.default is not _NO_DEFAULT:
        with suppress(TypeError):  # it is no JSON
            schema["default"] = msgspec.json.decode(msgspec.json.encode(field.default))
    return schema


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The text without its list of parameters, and what that list says of each."""
    if not _LISTS_PARAMETERS.search(text):
        return text, {}
    import docstring_parser

    try:
        parsed = docstring_parser.parse(text)
    except docstring_parser.ParseError:
        return text, {}
    described = {
        p.arg_name: " ".join(p.description.split()) for p in parsed.params if p.description
    }
    parsed.meta = [item for item in parsed.meta if item not in parsed.params]
    return (docstring_parser.compose(parsed).strip(), described) if described else (text, {})
