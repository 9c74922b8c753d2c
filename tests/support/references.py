"""The pages that `make reference` writes from the code: signatures and payloads."""

import inspect
import json
import re
import typing

import msgspec
from msgspec import inspect as shapes

import agentdb
from agentdb import errors, langgraph, operations, testing
from agentdb.engine import session
from agentdb.journal import kinds
from agentdb.journal.kinds.entry import kind_of, shapes_of
from agentdb.recording import recorder

_SIGNATURES = """# Python signatures

`make reference` writes this page from the code. [Python](../python.md) explains how the parts fit
together. `**authority` stands for the arguments that it lists for `run`.
"""
_PAYLOADS = """# Facts and payloads

`make reference` writes this page from the declarations. Read it with
[the file format](../file-format.md). Each type below is a JSON object unless it says otherwise. A
field with a default may be left out, and a reader should ignore fields that it does not know.

| Kind | Records | Facts | Payload |
|---|---|---|---|"""
_SIMPLE = {
    shapes.StrType: "string",
    shapes.IntType: "integer",
    shapes.FloatType: "number",
    shapes.BoolType: "boolean",
    shapes.NoneType: "null",
    shapes.AnyType: "any",
}


class _Text(str):
    __repr__ = str.__str__


def _annotation(value):
    text = value if isinstance(value, str) else inspect.formatannotation(value)
    text = re.sub(r"(?:\w+\.)+(?=\w)|['~]", "", text) if "Literal" not in text else text
    return _Text(text.replace("typing.", "").replace("NoneType", "None"))


def signature_of(function):
    """With each key of `**options: Unpack[...]` as a parameter."""
    found, parameters = inspect.signature(function), []
    for p in found.parameters.values():
        named = re.fullmatch(r"Unpack\[(\w+)\]", str(p.annotation))
        if not named:
            parameters.append(p)
            continue
        kind = next(vars(m)[named[1]] for m in (session, recorder) if named[1] in vars(m))
        parameters += [
            inspect.Parameter(name, p.KEYWORD_ONLY, default=_Text("..."), annotation=annotation)
            for name, annotation in kind.__annotations__.items()
        ]
    return found.replace(parameters=parameters)


def _signature(name, function):
    found = signature_of(function)

    def shown(annotation):
        return annotation if annotation is found.empty else _annotation(annotation)

    parameters = [
        p.replace(
            annotation=shown(p.annotation),
            default=_Text("...") if " at 0x" in repr(p.default) else p.default,
        )
        for p in found.parameters.values()
        if p.name not in ("self", "cls")
    ]
    return name + str(
        inspect.Signature(parameters, return_annotation=shown(found.return_annotation))
    )


def _paragraphs(value):
    """Its docstring. Each argument that it explains becomes an item of a list."""
    said = re.sub(r"^(\w+): ", r"\n- `\1`: ", inspect.cleandoc(value.__doc__ or ""), flags=re.M)
    return [" ".join(part.split()) for part in said.split("\n\n") if part.strip()]


def _item(heading, value):
    return "\n\n  ".join([f"- `{heading}`", *_paragraphs(value)])


def _comment_on(struct, field):
    sources = (
        inspect.getsource(c) for c in struct.__mro__ if field in vars(c).get("__annotations__", ())
    )
    found = re.search(
        rf"^((?:    #.*\n)*)    {field}:.*?(?:  # (?!noqa)(.*))?$", next(sources), re.M
    )
    return " ".join(f"{found[1]} {found[2] or ''}".replace("#", "").split())


def _class(owner, has_constructor):
    parts = [f"## {owner.__name__}", *_paragraphs(owner)]
    if issubclass(owner, msgspec.Struct):
        hints = typing.get_type_hints(owner)
        fields = (f"`{name}: {_annotation(hints[name])}`" for name in owner.__struct_fields__)
        return [*parts, f"Fields: {', '.join(fields)}."]
    if has_constructor and inspect.isfunction(owner.__init__):
        parts.append(f"`{_signature(owner.__name__, owner.__init__).removesuffix(' -> None')}`")
    for name, member in vars(owner).items():
        if name[0] != "_" and isinstance(member, property):
            parts.append(_item(_signature(name, member.fget).replace("() ->", ":"), member))
        elif name[0] != "_" and inspect.isfunction(member):
            parts.append(_item(_signature(name, member), member))
    return parts


def signatures(other_classes):
    """`other_classes` are those that users meet, but do not import."""
    named = [
        (m, name, getattr(m, name))
        for m in (agentdb, operations, testing, langgraph)
        for name in m.__all__
    ]
    parts = [_SIGNATURES.rstrip(), "## Functions"]
    for module, name, value in named:
        if inspect.isfunction(value):
            parts.append(_item(_signature(f"{module.__name__}.{name}", value), value))
    classes = [
        value
        for _, _, value in named
        if inspect.isclass(value) and value.__module__ != errors.__name__
    ]
    for owner in sorted({*classes, *other_classes}, key=lambda owner: owner.__name__):
        parts += _class(owner, has_constructor=owner in classes)
    return "\n\n".join(parts) + "\n"


def payloads():
    structs = {}

    def name_of(shape):
        match shape:
            case shapes.Metadata():
                return name_of(shape.type)
            case shapes.StructType():
                name = shape.cls.__name__
                assert structs.setdefault(name, shape).cls is shape.cls, f"two are called {name}"
                return f"[{name}](#{name.lower()})"
            case shapes.UnionType():
                return " or ".join(map(name_of, shape.types))
            case shapes.LiteralType():
                return " or ".join(f"`{json.dumps(value)}`" for value in shape.values)
            case shapes.ListType() | shapes.VarTupleType():
                item = name_of(shape.item_type)
                return f"list of ({item})" if " or " in item else f"list of {item}"
            case shapes.TupleType():
                return f"list ({', '.join(map(name_of, shape.item_types))})"
            case shapes.DictType():
                return f"object of {name_of(shape.value_type)}"
        return _SIMPLE[type(shape)]

    def default_of(field):
        value = field.default_factory() if callable(field.default_factory) else field.default
        return "" if field.required else f"`{msgspec.json.encode(value).decode()}`"

    lines = [_PAYLOADS]
    for kind in kinds.KINDS.values():
        facts, payload = (name_of(shapes.type_info(shape)) for shape in shapes_of(kind))
        cells = (f"`{kind_of(kind)}`", *_paragraphs(kind), facts, payload.replace("null", ""))
        lines.append(f"| {' | '.join(cells)} |")
    sections = {}
    while pending := sorted(structs.keys() - sections.keys()):
        for name in pending:
            shape = structs[name]
            said = " ".join((shape.cls.__doc__ or "").split())
            said += " It is a list of these, in this order." * shape.array_like
            rows = [
                f"| `{f.encode_name}` | {name_of(f.type)} | {default_of(f)} | "
                f"{_comment_on(shape.cls, f.name)} |"
                for f in shape.fields
            ]
            table = "\n".join(["| Field | Type | Default | |", "|---|---|---|---|", *rows])
            body = (said.strip(), table if rows else "It has no fields.")
            sections[name] = "\n\n".join(filter(None, (f"\n## {name}", *body)))
    return "\n".join([*lines, *(sections[name] for name in sorted(sections))]) + "\n"
