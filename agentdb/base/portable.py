"""Turn Python values into JSON that says what they were, and back into equal values.

The JSON only names a class. It is looked up among those that the program has loaded, and must be
a plain holder of data, whose fields are then filled in. So a file imports and calls nothing.
"""

import dataclasses
import ipaddress
import math
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, cast
from uuid import UUID
from weakref import WeakValueDictionary
from zoneinfo import ZoneInfo

import msgspec

from agentdb.base.records import MAX_NESTING, Json
from agentdb.base.text import ERASED
from agentdb.errors import UsageError

_TYPE = "$type"
_SURROGATE = re.compile("[\ud800-\udfff]")
_PRIVATE, _NO_TEXT = 0xF700, re.compile("[\udc80-\udcff\uf780-\uf7ff]+")
_FACTORIES: dict[str, Any] = {k.__name__: k for k in (list, dict, set, int, float, str)}
_FACTORIES["none"] = None
_ADDRESSES = (
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
)
_classes_seen: WeakValueDictionary[str, type] = WeakValueDictionary()  # local ones have no module


class UnportableError(UsageError, TypeError):
    pass


class Form(NamedTuple):
    """How the values of one type are taken apart into simpler ones, and put together."""

    type: type
    apart: Callable[[Any], Any]
    together: Callable[[Any], Any]


def _moment_apart(moment: datetime | time) -> Any:
    if isinstance(moment.tzinfo, ZoneInfo) and moment.tzinfo.key:
        return [moment.replace(tzinfo=None).isoformat(), moment.tzinfo.key, moment.fold]
    return moment.isoformat()


def _moment_form(kind: type[datetime] | type[time]) -> Form:
    def together(parts: Any) -> datetime | time:
        if isinstance(parts, str):
            return kind.fromisoformat(parts)
        return kind.fromisoformat(parts[0]).replace(tzinfo=ZoneInfo(parts[1]), fold=parts[2])

    return Form(kind, _moment_apart, together)


def _defaultdict_apart(value: defaultdict[Any, Any]) -> Any:
    names = (name for name, factory in _FACTORIES.items() if factory is value.default_factory)
    if not (name := next(names, "")):
        raise UnportableError("a defaultdict with a factory of its own cannot be stored")
    return [name, dict(value)]


def _bytes_apart(data: bytes) -> str:
    """As text, so that redaction and erasure can read it. Other bytes become private characters."""
    text = bytes(data).decode(errors="surrogateescape")
    return _NO_TEXT.sub(lambda found: _as_private(found[0].encode(errors="surrogateescape")), text)


def _as_private(data: bytes) -> str:
    return "".join(chr(_PRIVATE + byte) for byte in data)


def _bytes_together(text: str) -> bytes:
    escapes = {_PRIVATE + byte: 0xDC00 + byte for byte in range(0x80, 0x100)}
    return text.translate(escapes).encode(errors="surrogateescape")


def _view_together(parts: list[Any]) -> memoryview:
    view = memoryview(_bytes_together(parts[0]))
    return view.cast(*parts[1:]) if view else view


def _view_apart(view: memoryview) -> list[Any]:
    parts = [_bytes_apart(view.tobytes()), view.format, list(view.shape or ())]
    try:
        _view_together(parts)
    except (TypeError, ValueError):
        raise UnportableError(
            f"a memoryview of the format {view.format} cannot be stored"
        ) from None
    return parts


_FORMS = {
    "tuple": Form(tuple, list, tuple),
    "set": Form(set, lambda items: sorted(items, key=repr), set),
    "frozenset": Form(frozenset, lambda items: sorted(items, key=repr), frozenset),
    "deque": Form(deque, lambda d: [list(d), d.maxlen], lambda parts: deque(*parts)),
    "dict": Form(dict, lambda d: list(map(list, d.items())), dict),
    "ordered": Form(OrderedDict, dict, OrderedDict),
    "counter": Form(Counter, dict, Counter),
    "defaultdict": Form(
        defaultdict, _defaultdict_apart, lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1])
    ),
    "bytes": Form(bytes, _bytes_apart, _bytes_together),
    "bytearray": Form(bytearray, _bytes_apart, lambda text: bytearray(_bytes_together(text))),
    "memoryview": Form(memoryview, _view_apart, _view_together),
    "int": Form(int, hex, lambda text: int(text, 16)),
    "float": Form(float, str, float),
    "complex": Form(complex, str, complex),
    "decimal": Form(Decimal, str, Decimal),
    "uuid": Form(UUID, str, UUID),
    "path": Form(type(Path()), str, Path),
    "pure path": Form(PurePosixPath, str, PurePosixPath),
    "datetime": _moment_form(datetime),
    "time": _moment_form(time),
    "date": Form(date, str, date.fromisoformat),
    "timedelta": Form(
        timedelta, lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)
    ),
    "timezone": Form(timezone, lambda zone: zone.utcoffset(None), timezone),
    "zone": Form(ZoneInfo, lambda zone: zone.key, ZoneInfo),
    **{kind.__name__: Form(kind, str, kind) for kind in _ADDRESSES},
    "pattern": Form(re.Pattern, lambda p: [p.pattern, p.flags], lambda parts: re.compile(*parts)),
}


class Codec:
    def __init__(self, more: Mapping[str, Form] | None = None) -> None:
        """The forms in `more` also stand for their types' subclasses."""
        self._more = dict(more or {})
        self._forms = _FORMS | self._more
        self._names = {form.type: name for name, form in self._forms.items()}

    def encode(self, value: Any, depth: int = MAX_NESTING) -> Any:
        """Raises UnportableError for what would not come back equal."""
        kind = type(value)
        if kind is str:
            if not value.isascii() and _SURROGATE.search(value):
                raise UnportableError("a text with half of a surrogate pair cannot be stored")
            return value
        if value is None or kind is bool or _is_a_plain_number(value):
            return value
        if not depth:
            raise UnportableError(f"a value nested over {MAX_NESTING} levels cannot be stored")
        if kind is list:
            return [self.encode(item, depth - 1) for item in value]
        if kind is dict and _TYPE not in value and all(type(key) is str for key in value):
            return {self.encode(key): self.encode(item, depth - 1) for key, item in value.items()}
        if name := self._names.get(kind) or self._name_by_base(value):
            return {_TYPE: name, "value": self.encode(self._forms[name].apart(value), depth - 1)}
        if (fields := _fields_of(value)) is not None:
            _classes_seen[name := f"{kind.__module__}:{kind.__qualname__}"] = kind
            return {_TYPE: name, **{k: self.encode(item, depth - 1) for k, item in fields.items()}}
        if (numpy := sys.modules.get("numpy")) and (
            kind is numpy.ndarray or isinstance(value, numpy.generic)
        ):
            parts = [value.tolist(), value.dtype.str, list(value.shape)]
            if value.dtype.kind in "biufcU":
                return {_TYPE: "array", "value": self.encode(parts, depth - 1)}
        for base in (str, int, float, dict, list):  # a subclass that adds no data of its own
            if isinstance(value, base) and not getattr(value, "__dict__", None):
                plain: Any = str.__str__ if base is str else base
                return self.encode(plain(value), depth - 1)
        raise UnportableError(f"a {kind.__name__} cannot be stored")

    def decode(self, data: Any) -> Any:
        kind = type(data)
        if kind is list:
            return [item if type(item) is str else self.decode(item) for item in data]
        if kind is not dict:
            return data
        fields = {k: item if type(item) is str else self.decode(item) for k, item in data.items()}
        if (name := fields.pop(_TYPE, None)) is None:
            return fields
        try:
            if name in self._forms:
                return self._forms[name].together(fields["value"])
            return _array(*fields["value"]) if name == "array" else _instance(_class(name), fields)
        except UnportableError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            if ERASED in str(data):  # such as a date that `forget` has taken
                return ERASED
            raise UnportableError(f"a stored {name} cannot be rebuilt ({error})") from error

    def _name_by_base(self, value: Any) -> str | None:
        return next((n for n, form in self._more.items() if isinstance(value, form.type)), None)


def _is_a_plain_number(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return type(value) is float and math.isfinite(value)


def _array(items: Any, dtype: str, shape: list[int]) -> Any:
    import numpy

    return numpy.array(items, dtype).reshape(shape)[()]


@lru_cache
def _is_model(kind: Any) -> bool:
    """Of pydantic's, which need not be installed."""
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(kind, pydantic.BaseModel)


def _is_old_model(kind: Any) -> bool:
    """Of pydantic's first version."""
    pydantic = sys.modules.get("pydantic.v1.main")
    is_model = pydantic is not None and issubclass(kind, pydantic.BaseModel)
    return is_model and not kind.__private_attributes__


@lru_cache
def _holds_only_data(kind: Any) -> bool:
    if hasattr(kind, "__del__"):
        return False
    if issubclass(kind, msgspec.Struct):
        return not hasattr(kind, "__post_init__")  # one cannot be made without running that
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_record = _is_model(kind) or _is_old_model(kind) or dataclasses.is_dataclass(kind)
    return is_record or is_named_tuple or issubclass(kind, Enum) or _is_url(kind)


def _is_url(kind: type) -> bool:
    return kind.__module__ == "pydantic.networks" and kind.__name__.endswith(("Url", "Dsn"))


def _fields_of(value: Any) -> Json | None:
    kind: Any = type(value)
    if not _holds_only_data(kind):
        return None
    if _is_model(kind):
        return _fields_of_model(value)
    if _is_old_model(kind):
        return {**vars(value), "$unset": sorted(vars(value).keys() - value.__fields_set__)}
    if _is_url(kind):
        return {"url": str(value)}
    if isinstance(value, Enum):
        return {"flags": value.value} if isinstance(value, Flag) else {"name": value.name}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    names = [*(field.name for field in dataclasses.fields(value)), *getattr(value, "__dict__", ())]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _fields_of_model(model: Any) -> Json:
    """One that was never set, and has its empty default, is left out."""
    fields, unset = {}, []
    for name, field in type(model).__pydantic_fields__.items():
        value = vars(model).get(name)
        if name not in model.__pydantic_fields_set__:
            if name not in vars(model) or _is_empty_default(field, value):
                continue
            unset.append(name)
        fields[name] = value
    more = {"$unset": unset, "$extra": model.__pydantic_extra__}
    more["$private"] = model.__pydantic_private__
    return fields | {name: value for name, value in more.items() if value}


def _is_empty_default(field: Any, value: Any) -> bool:
    if value is None:
        return field.default is None
    if type(value) not in (list, dict) or value:
        return False
    return field.default_factory is type(value) or bool(field.default == value)


def _class(name: str) -> type:
    if seen := _classes_seen.get(name):
        return seen
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # getattr could import it
    if found is None:
        raise UnportableError(f"the class {name} is not loaded, so import it first")
    if not (isinstance(found, type) and _holds_only_data(cast(Any, found))):
        raise UnportableError(f"{name} is no class of plain data")
    return found


def _instance(kind: Any, fields: Json) -> Any:
    if _is_model(kind):
        return _model(kind, fields)
    if _is_url(kind):
        return kind(fields["url"])
    if issubclass(kind, Enum):
        return kind(fields["flags"]) if issubclass(kind, Flag) else kind.__members__[fields["name"]]
    if issubclass(kind, msgspec.Struct):
        return kind(**fields)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [fields[name] for name in kind._fields])
    instance = object.__new__(kind)
    if _is_old_model(kind):
        unset = fields.pop("$unset")
        object.__setattr__(instance, "__fields_set__", set(fields).difference(unset))
    for name, value in fields.items():
        if hasattr(instance, "__dict__") and name not in getattr(kind, "__slots__", ()):
            vars(instance)[name] = value
        else:
            object.__setattr__(instance, name, value)
    return instance


def _model(kind: Any, fields: Json) -> Any:
    unset, private = fields.pop("$unset", ()), fields.pop("$private", None)
    extra = fields.pop("$extra", {} if kind.model_config.get("extra") == "allow" else None)
    values = {
        name: fields[name] if name in fields else _default_of(field)
        for name, field in kind.__pydantic_fields__.items()
        if name in fields or not field.is_required()
    }
    model, set_ = object.__new__(kind), object.__setattr__
    set_(model, "__dict__", values)
    set_(model, "__pydantic_fields_set__", {*fields, *(extra or ())}.difference(unset))
    set_(model, "__pydantic_extra__", extra)
    set_(model, "__pydantic_private__", private or ({} if kind.__private_attributes__ else None))
    return model


def _default_of(field: Any) -> Any:
    if field.default is None:
        return None
    if field.default_factory in (list, dict):
        return field.default_factory()
    return field.get_default(call_default_factory=True, validated_data={})
