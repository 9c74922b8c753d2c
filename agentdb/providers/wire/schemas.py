"""Fit an output schema to what a vendor can enforce. We check the answer against all of it."""

import copy

from agentdb.base.records import Json
from agentdb.base.shapes import schemas_in

_STRUCTURE = {
    *("type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "const"),
    *("$ref", "$defs", "title", "description"),
}
_NOT_EXPRESSIBLE = {"allOf", "prefixItems", "patternProperties", "definitions"}


def openai_format(schema: Json) -> Json | None:
    """Strict mode wants every property given, so it serves only where each has a default."""
    if schema.get("type") != "object":
        return None
    closed = _closed(schema, requiring_all=True)
    return {"name": "answer", "schema": closed or schema, "strict": closed is not None}


def anthropic_format(schema: Json) -> Json | None:
    recurs = _recurs(schema.get("$defs", {}))
    closed = _closed(schema, requiring_all=False) if schema.get("type") == "object" else None
    return {"type": "json_schema", "schema": closed} if closed and not recurs else None


def _closed(schema: Json, *, requiring_all: bool) -> Json | None:
    """Its structure alone, with no further properties allowed. None if that would distort it."""
    schema = copy.deepcopy(schema)
    for part in list(schemas_in(schema)):
        if "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
        if "type" not in part and all(isinstance(value, str) for value in part.get("enum", [0])):
            part["type"] = "string"
        types = part.get("type", [])
        if part.keys() & _NOT_EXPRESSIBLE or not (types or part.keys() & {"anyOf", "$ref"}):
            return None
        if "array" in types and not isinstance(part.get("items"), dict):
            return None
        if "object" in types:
            properties = part.get("properties")
            if not properties or part.get("additionalProperties"):
                return None  # a dict, whose keys are data
            part["additionalProperties"] = False
            if requiring_all:
                optional = (
                    p for name, p in properties.items() if name not in part.get("required", ())
                )
                if not all(isinstance(p, dict) and "default" in p for p in optional):
                    return None
                part["required"] = list(properties)
        for keyword in part.keys() - ({"$ref", "$defs"} if "$ref" in part else _STRUCTURE):
            del part[keyword]
    return schema


def _recurs(definitions: Json) -> bool:
    """Whether a definition leads back to itself."""
    uses = {
        name: {part.get("$ref", "").rpartition("/")[2] for part in schemas_in(definition)}
        for name, definition in definitions.items()
    }
    while leaves := [name for name, used in uses.items() if used.isdisjoint(uses)]:
        for name in leaves:
            del uses[name]
    return bool(uses)
