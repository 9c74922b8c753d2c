"""Store an exception that a step raised, and raise its like again in a replay or a resume.

The file only names the exception's classes. They are looked up among those that the program has
loaded already, and none of their own code runs, so a file cannot choose what is imported or run.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agentdb.base.portable import Codec, UnportableError
from agentdb.journal.kinds.steps import Failure

_CODEC = Codec()
_OBJECT = "$object"
_BYTES = "$bytes"  # how files of format 2 hold bytes
_AGENT_MODULE = re.compile(r"^agentdb_agent_[0-9a-f]+")  # its name differs with the agent's folder


def failure_of(error: Exception) -> Failure:
    classes = tuple(_name_of(base) for base in type(error).__mro__ if issubclass(base, Exception))
    if isinstance(error, ExceptionGroup):
        members = tuple(map(failure_of, error.exceptions))
        return Failure(classes, str(error), [error.message], members=members)
    # An OSError's file name is among these arguments, but not in its `args`.
    arguments = list(map(_stored, _built_in_base(type(error)).__reduce__(error)[1]))
    attributes = {name: _stored(value) for name, value in vars(error).items()}
    return Failure(classes, str(error), arguments, attributes)


def exception_of(failure: Failure) -> Exception:
    """Of the recorded class or, if that is not loaded, of the nearest base class that is."""
    loaded = list(_subclasses(Exception))
    for name in failure.classes:
        # Loading an agent's code again makes its classes anew, so a name may have several.
        if bases := tuple(dict.fromkeys(found for found in loaded if _name_of(found) == name)):
            with suppress(Exception):  # such as a class that only native code can make
                return _instance(bases, failure)
    return Exception(failure.message)


def _instance(bases: tuple[type[Exception], ...], failure: Failure) -> Exception:
    if len(bases) == 1 and bases[0].__name__ == failure.name:
        with suppress(Exception):
            if str(error := _filled(bases[0], failure)) == failure.message:
                return error
    stand_in = type(failure.name, bases, {"__str__": lambda _: failure.message, "_stand_in": True})
    return _filled(stand_in, failure)


def _filled(kind: type[Exception], failure: Failure) -> Exception:
    base, arguments = _built_in_base(kind), tuple(map(_restored, failure.args or ()))
    if failure.members:
        arguments = (*arguments, list(map(exception_of, failure.members)))
    error = base.__new__(kind, *arguments)
    with suppress(TypeError):  # it wants an argument that was not JSON
        base.__init__(error, *arguments)
    vars(error).update({name: _restored(v) for name, v in (failure.attributes or {}).items()})
    return error


def _built_in_base(kind: type[Exception]) -> type[Exception]:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    if "_stand_in" not in vars(kind):
        yield kind
        for subclass in kind.__subclasses__():
            yield from _subclasses(subclass)


def _name_of(kind: type) -> str:
    return f"{_AGENT_MODULE.sub('agent', str(kind.__module__))}:{kind.__qualname__}"


def _stored(value: Any) -> Any:
    """Of an object, such as an HTTP response, that is its text and its public, plain attributes."""
    if isinstance(value, str):
        return str.__str__(value)
    if not hasattr(value, "__dict__"):
        with suppress(UnportableError):
            return _CODEC.encode(value)
    fields = {}
    for name, item in getattr(value, "__dict__", {}).items():
        if not (name.startswith("_") or hasattr(item, "__dict__")):
            with suppress(UnportableError):
                fields[name] = _CODEC.encode(item)
    return {_OBJECT: str(value), "fields": fields}


def _restored(value: Any) -> Any:
    if isinstance(value, dict) and _BYTES in value:
        return value[_BYTES].encode("latin-1", "replace")
    if isinstance(value, dict) and _OBJECT in value:
        stand_in = type("RecordedObject", (), {"__repr__": lambda _: value[_OBJECT]})()
        vars(stand_in).update({name: _restored(item) for name, item in value["fields"].items()})
        return stand_in
    try:
        return _CODEC.decode(value)
    except UnportableError:  # it holds an object whose class the program has not loaded
        return value
