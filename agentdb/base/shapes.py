"""Give a user's type a JSON Schema, and turn JSON into a value of that type.

msgspec does both, unless the type uses pydantic or is a JSON Schema itself.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, get_type_hints

import msgspec

from agentdb.base.records import Json, json_object
from agentdb.base.roles import parts_of_type
from agentdb.base.text import shortened

_MOST_ERRORS = 10
_PYDANTIC_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")


class Mismatch(Exception):
    """The data is not of the type. The message says where, from `$` as its root."""


class Shape(ABC):
    """Its `schema` has any definitions that it needs in `$defs`."""

    schema: Json

    @abstractmethod
    def convert(self, data: Any) -> Any:
        """Raises Mismatch."""


def shape_of(hint: Any) -> Shape:
    """Raises TypeError for a type that JSON lacks."""
    if isinstance(hint, Mapping):
        return _BySchema(hint)
    if any(map(_is_pydantics, _reachable(hint))):
        return _ByPydantic(hint)
    try:
        return _ByMsgspec(hint)
    except (TypeError, NameError) as error:
        with suppress(TypeError):  # such as a union of two dataclasses
            return _ByPydantic(hint)
        raise TypeError(str(error)) from error


def with_root_inlined(schema: Json) -> Json:
    """Vendors want the root to be the object itself, and no reference to it."""
    definitions, reference = schema.get("$defs", {}), schema.get("$ref", "")
    if (name := reference.removeprefix("#/$defs/")) not in definitions:
        return schema
    if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):  # else it recurs
        definitions = {other: value for other, value in definitions.items() if other != name}
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "$defs")}
    return dict(schema["$defs"][name]) | rest | ({"$defs": definitions} if definitions else {})


class _ByMsgspec(Shape):
    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self.schema = msgspec.json.schema(hint, schema_hook=_schema_of_path)

    def convert(self, data: Any) -> Any:
        try:
            return msgspec.convert(data, self._hint, strict=False, dec_hook=_path_from)
        except msgspec.ValidationError as error:
            raise Mismatch(str(error)) from error


class _ByPydantic(Shape):
    def __init__(self, hint: Any) -> None:
        try:
            import pydantic

            self._adapter: Any = pydantic.TypeAdapter(hint)
            self.schema = self._adapter.json_schema()
        except (ImportError, NameError, RuntimeError, TypeError) as error:
            raise TypeError(str(error).partition("\n")[0]) from error

    def convert(self, data: Any) -> Any:
        import pydantic

        try:  # as JSON, so that a strict model takes a date or a tuple
            return self._adapter.validate_json(msgspec.json.encode(data))
        except pydantic.ValidationError as error:
            raise _mismatch([(e["msg"], e["loc"]) for e in error.errors()]) from error


class _BySchema(Shape):
    def __init__(self, schema: Mapping[str, Any]) -> None:
        import jsonschema
        import referencing

        self.schema = json_object(schema, "JSON Schema")
        dialect = jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator)
        try:
            dialect.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise TypeError(f"{shortened(error.message, 200)}, at {error.json_path}") from error
        for part in schemas_in(self.schema):
            if not str(reference := part.get("$ref", "#")).startswith("#"):
                raise TypeError(f"it refers to {reference}, and only itself can be referred to")
        # With a registry of its own, it fetches nothing.
        self._validator = dialect(
            self.schema, registry=referencing.Registry(), format_checker=dialect.FORMAT_CHECKER
        )

    def convert(self, data: Any) -> Any:
        if errors := [(e.message, e.absolute_path) for e in self._validator.iter_errors(data)]:
            raise _mismatch(errors)
        return data


def schemas_in(schema: Any) -> Iterator[Json]:
    """A schema and each that is inside it. Property names and example values are no keywords."""
    if isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            for inner in (schema.get(keyword) or {}).values():
                yield from schemas_in(inner)
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from schemas_in(schema.get(keyword))
    elif isinstance(schema, list):
        for inner in schema:
            yield from schemas_in(inner)


def _mismatch(errors: list[tuple[str, Any]]) -> Mismatch:
    lines = []
    for message, place in errors[:_MOST_ERRORS]:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place)
        lines.append(shortened(message, 300) + (f" - at `${path}`" if path else ""))
    more = [f"and {len(errors) - len(lines)} more"] if len(errors) > len(lines) else []
    return Mismatch("; ".join(lines + more))


def _reachable(hint: Any) -> Iterator[Any]:
    """The parts of a type, and those of its fields' types."""
    parts, seen = list(parts_of_type(hint)), set()
    for part in parts:
        yield part
        has_fields = dataclasses.is_dataclass(part) or hasattr(part, "__total__")
        if isinstance(part, type) and part not in seen and (has_fields or hasattr(part, "_fields")):
            seen.add(part)
            with suppress(NameError):
                for field in get_type_hints(part, include_extras=True).values():
                    parts.extend(parts_of_type(field))


def _is_pydantics(part: Any) -> bool:
    package = type(part).__module__.partition(".")[0]
    return package in _PYDANTIC_PACKAGES or hasattr(part, "__get_pydantic_core_schema__")


def _schema_of_path(kind: type) -> Json:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise NotImplementedError


def _path_from(kind: type, data: Any) -> Any:
    if not (issubclass(kind, PurePath) and isinstance(data, str)):
        raise TypeError(f"Expected `str`, got `{type(data).__name__}`")
    return kind(data)
