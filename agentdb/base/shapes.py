"""Give a user's type a JSON Schema, and turn JSON into a value of that type.

msgspec does both, unless the type uses pydantic or is a JSON Schema itself.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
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
    parts = list(_reachable(hint))
    has_bounds = any(isinstance(part, msgspec.Meta) and _has_bounds(part) for part in parts)
    if any(map(_is_pydantics, parts)):
        return _ByBoth(hint) if has_bounds else _ByPydantic(hint)
    try:
        return _ByMsgspec(hint)
    except (TypeError, NameError, AttributeError) as error:
        if not has_bounds and not dataclasses.is_dataclass(type(hint)):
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
            return _finite(msgspec.convert(data, self._hint, strict=False, dec_hook=_path_from))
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
            return _finite(self._adapter.validate_json(msgspec.json.encode(data)))
        except pydantic.ValidationError as error:
            raise _mismatch([(e["msg"], e["loc"]) for e in error.errors()]) from error


class _ByBoth(Shape):
    """pydantic ignores the bounds of `msgspec.Meta`, and msgspec those of `pydantic.Field`."""

    def __init__(self, hint: Any) -> None:
        try:
            self._first, self._second = _ByMsgspec(hint), _ByPydantic(hint)
        except TypeError as error:
            raise TypeError("msgspec.Meta cannot bound this type. Use pydantic.Field") from error
        self.schema = self._second.schema | self._first.schema

    def convert(self, data: Any) -> Any:
        self._first.convert(data)
        return self._second.convert(data)


class _BySchema(Shape):
    def __init__(self, schema: Mapping[str, Any]) -> None:
        import jsonschema
        import referencing.exceptions
        import referencing.jsonschema

        self.schema = json_object(schema, "JSON Schema")
        dialect = jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator)
        try:
            dialect.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise TypeError(f"{shortened(error.message, 200)}, at {error.json_path}") from error
        resource = referencing.jsonschema.DRAFT202012.create_resource(self.schema)
        own = referencing.Registry().resolver_with_root(resource)
        for part in schemas_in(self.schema):
            try:
                own.lookup(part.get("$ref", "#"))
            except referencing.exceptions.Unresolvable:
                problem = f"it refers to {part['$ref']}, and only itself can be referred to"
                raise TypeError(problem) from None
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


def require_known_fields(schema: Json, data: Any) -> None:
    """At any depth. A misspelt field would be dropped, and its default take its place."""
    if place := _unknown_field(schema, data, schema.get("$defs", {})):
        raise Mismatch(f"Object contains unknown field `{place[-1]}` - at `${''.join(place[:-1])}`")


def _unknown_field(schema: Any, data: Any, definitions: Json) -> list[str]:
    """The path to the first one, and then its name."""
    if not (isinstance(schema, dict) and isinstance(data, dict | list)):
        return []
    if reference := schema.get("$ref"):
        return _unknown_field(definitions.get(reference.rpartition("/")[2]), data, definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        kind = "object" if isinstance(data, dict) else "array"
        fitting = [choice for choice in choices if choice.get("type", kind) == kind]
        found = [_unknown_field(choice, data, definitions) for choice in fitting]
        return found[0] if found and all(found) else []
    if isinstance(data, list):
        firsts = schema.get("prefixItems", [])
        parts = {
            f"[{n}]": (firsts[n] if n < len(firsts) else schema.get("items"), item)
            for n, item in enumerate(data)
        }
    else:
        fields, others = schema.get("properties"), schema.get("additionalProperties")
        if fields is not None and not others and (unknown := data.keys() - fields.keys()):
            return [min(unknown)]
        parts = {f".{name}": ((fields or {}).get(name, others), v) for name, v in data.items()}
    places = ((step, _unknown_field(*part, definitions)) for step, part in parts.items())
    return next(([step, *place] for step, place in places if place), [])


def _finite(value: Any) -> Any:
    """The text "nan" converts to a number that passes any test of being too large."""
    parts = [value]
    for part in parts:
        if isinstance(part, float | Decimal) and not Decimal(part).is_finite():
            raise Mismatch(f"Expected a finite number, got {part}")
        if isinstance(part, dict | list | tuple | set | frozenset):
            parts += part.values() if isinstance(part, dict) else part
        elif dataclasses.is_dataclass(part):
            parts += (getattr(part, field.name, None) for field in dataclasses.fields(part))
        else:
            names = getattr(part, "__struct_fields__", None) or getattr(
                type(part), "model_fields", ()
            )
            parts += (getattr(part, name, None) for name in names)
    return value


def _has_bounds(meta: msgspec.Meta) -> bool:
    names = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length")
    return any(getattr(meta, name) is not None for name in names)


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
