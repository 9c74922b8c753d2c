"""What the caller allows a run. The file never supplies any of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import msgspec

from agentdb.errors import UsageError
from agentdb.host.settings import Ceilings


class Grants:
    """Which protected tools a run may use. It is asked at every call.

    A built-in tool can be narrowed, as in "shell:git diff" or "edit_file:src".
    Subclass it to keep grants elsewhere. If `has` raises, the call is denied.
    """

    def __init__(self, tools: Iterable[str] = ()) -> None:
        self._tools = {tools} if isinstance(tools, str) else set(tools)

    def has(self, tool: str) -> bool:
        return tool in self._tools

    def grant(self, tool: str) -> None:
        self._tools.add(tool)

    def revoke(self, tool: str) -> None:
        self._tools.discard(tool)


def scopes_granted(grants: Grants, tool: str) -> list[str]:
    """A subclass that keeps its grants elsewhere has none."""
    narrowed = (name for name in getattr(grants, "_tools", ()) if name.startswith(f"{tool}:"))
    return sorted(name.partition(":")[2] for name in narrowed if grants.has(name) is True)


class BudgetOptions(TypedDict, total=False):
    budget_usd: float | None
    budget_tokens: int | None
    budget_turns: int | None


class RunOptions(BudgetOptions, total=False):
    """Give them again on resume."""

    provider: str | None
    model: str | Callable[..., Any] | None  # a name, or a `ScriptedModel`
    tools: Sequence[Any]  # callables and agents
    grants: Sequence[str] | Grants | None  # None denies every protected tool, without asking
    on_denied: Literal["ask", "deny", "pause"]
    on_unknown: Literal["ask", "retry", "skip"]
    deps: Any  # what tools find in their context; it is never stored
    settings: Mapping[str, Any] | None
    output: Any  # a type or a JSON Schema, in place of the agent's


NO_CEILING = 10**15


def check_options(options: Mapping[str, Any], kind: type = RunOptions) -> None:
    """For callers without a type checker."""
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    for name in ("on_denied", "on_unknown"):
        try:
            msgspec.convert(options.get(name, "ask"), RunOptions.__annotations__[name])
        except msgspec.ValidationError as error:
            raise UsageError(f"{name}: {error}.") from None


def ceilings_of(defaults: Ceilings, options: BudgetOptions) -> Ceilings:
    given = {name: options.get(f"budget_{name}") for name in Ceilings.__struct_fields__}
    chosen = msgspec.structs.asdict(defaults) | {n: v for n, v in given.items() if v is not None}
    try:
        return msgspec.convert(chosen, Ceilings)
    except msgspec.ValidationError as error:
        raise UsageError(f"The budget is not valid: {str(error).replace('`$.', '`')}.") from None
