"""Type variables that default to `Any`, so that `RunResult` alone is a type."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Answer = TypeVar("Answer", default=Any)
    Deps = TypeVar("Deps", default=Any)
else:  # `typing` has defaults only from Python 3.13 on
    from typing import TypeVar

    Answer, Deps = TypeVar("Answer"), TypeVar("Deps")
