"""Fit JSON Schemas to what vendors take. We check arguments and answers against the originals."""

import copy

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Json, ToolSpec
from agentdb.base.shapes import schemas_in, with_root_inlined

_CHOICES = ("anyOf", "oneOf", "allOf")
_NOT_AT_THE_ROOT = (*_CHOICES, "enum", "const", "not")
_STRUCTURE = {
    *("type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "const"),
    *("$ref", "$defs", "title", "description"),
}
_NOT_EXPRESSIBLE = {"allOf", "prefixItems", "patternProperties", "definitions"}
_MOST_UNIONS, _MOST_OPTIONAL = 16, 24  # properties, at Anthropic


def fitted_tool(tool: ToolSpec) -> ToolSpec:
    """Give its schema a plain object as root, every object `properties`, every array `items`."""
    schema: Json = copy.deepcopy(with_root_inlined(tool.parameters)) | {"type": "object"}
    rules = {name: schema.pop(name) for name in _NOT_AT_THE_ROOT if name in schema}
    description = tool.description
    if rules:  # the model still learns of them
        description += f"\n\nThe arguments must also fit: {msgspec.json.encode(rules).decode()}"
    for branch in (branch for name in _CHOICES for branch in rules.get(name, ())):
        for name, given in _properties_of(branch, schema).items():
            known = schema.setdefault("properties", {}).setdefault(name, given)
            if known != given:
                schema["properties"][name] = {"anyOf": [known, given]}
    for part in list(schemas_in(schema)):
        types = part.get("type")
        types = types if isinstance(types, list) else [types]
        if "object" in types and not isinstance(part.get("properties"), dict):
            part["properties"] = {}
        if "array" in types and not isinstance(part.get("items"), dict):
            part["items"] = {}
    return replace(tool, description=description, parameters=schema)


def _properties_of(branch: object, root: Json) -> Json:
    if not isinstance(branch, dict):
        return {}
    section, _, name = str(branch.get("$ref", "")).removeprefix("#/").partition("/")
    named = root.get(section, {}).get(name, {}) if name else {}
    return dict(named.get("properties") or {}) | dict(branch.get("properties") or {})


def openai_format(schema: Json) -> Json | None:
    """Strict mode wants every property given, so it serves only where each has a default."""
    if schema.get("type") != "object":
        return None
    closed = _closed(schema, requiring_all=True)
    return {"name": "answer", "schema": closed or schema, "strict": closed is not None}


def anthropic_format(schema: Json) -> Json | None:
    recurs = _recurs(schema.get("$defs", {}))
    closed = _closed(schema, requiring_all=False) if schema.get("type") == "object" else None
    if not closed or recurs or _is_too_complex_for_anthropic(closed):
        return None
    return {"type": "json_schema", "schema": closed}


def _is_too_complex_for_anthropic(schema: Json) -> bool:
    unions = optional = 0
    for part in schemas_in(schema):
        for name, field in part.get("properties", {}).items():
            optional += name not in part.get("required", ())
            if isinstance(field, dict):
                unions += "anyOf" in field or isinstance(field.get("type"), list)
    return unions > _MOST_UNIONS or optional > _MOST_OPTIONAL


def _closed(schema: Json, *, requiring_all: bool) -> Json | None:
    """The schema's bare structure, closed to further properties. None if that distorts it."""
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
