"""Fit a tool's parameters to what every vendor takes. The tool itself checks the rest."""

import copy

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Json, ToolSpec
from agentdb.base.shapes import schemas_in, with_root_inlined

_CHOICES = ("anyOf", "oneOf", "allOf")
_NOT_AT_THE_ROOT = (*_CHOICES, "enum", "const", "not")


def fitted_tool(tool: ToolSpec) -> ToolSpec:
    """Its root is a plain object. Every object has `properties`, and every array `items`."""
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
