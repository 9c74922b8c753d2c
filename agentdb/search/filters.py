"""Turn a search's scope and metadata filter into SQL. Names and values are always bound."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentdb.errors import UsageError

_OPERATORS = {"$eq": "=", "$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
# A field that holds a list matches if one of its elements does.
_FIELD = (
    "EXISTS (SELECT 1 FROM json_each(metadata) AS field, "
    "json_each(iif(field.type = 'array', field.value, json_array(field.atom))) AS element "
    "WHERE field.key = ? AND ({}))"
)

Condition = tuple[str, list[Any]]


def under_paths(names: Sequence[str]) -> Condition:
    """Documents read from these files or folders; "." is the project."""
    clauses, values = ["0"], []
    for name in names:
        if name == ".":
            clauses.append("origin NOT GLOB '/*'")
        else:
            folder = name.rstrip("/")
            clauses.append("origin = ? OR (origin >= ? AND origin < ?)")
            values += [name, f"{folder}/", f"{folder}0"]  # "0" follows "/"
    return _joined("OR", clauses), values


def is_under(origin: str, names: Sequence[str]) -> bool:
    """`under_paths`, for one file."""
    return any(
        not origin.startswith("/")
        if name == "."
        else f"{origin}/".startswith(f"{name.rstrip('/')}/")
        for name in names
    )


def matching(where: Mapping[str, Any]) -> Condition:
    """All fields must match: a value, one of a list, or comparisons such as {"$gte": 2020}."""
    if not isinstance(where, Mapping):
        raise UsageError('A filter is a mapping, such as {"team": "x"}.')
    clauses, values = ["1"], []
    for key, wanted in where.items():
        if isinstance(wanted, Mapping):
            tests = [_comparison(key, operator, value) for operator, value in wanted.items()]
            joined = _joined("AND", [sql for sql, _ in tests] or ["1"])
        else:
            options = wanted if isinstance(wanted, list | tuple | set) else [wanted]
            tests = [_comparison(key, "$eq", option) for option in options]
            joined = _joined("OR", [sql for sql, _ in tests] or ["0"])
        clauses.append(_FIELD.format(joined))
        values += [key, *(value for _, bound in tests for value in bound)]
    return _joined("AND", clauses), values


def _joined(operator: str, clauses: list[str]) -> str:
    """By halves, since SQLite refuses a chain of a thousand as nested too deeply."""
    if len(clauses) == 1:
        return f"({clauses[0]})"
    half = len(clauses) // 2
    return f"({_joined(operator, clauses[:half])} {operator} {_joined(operator, clauses[half:])})"


def _comparison(key: str, operator: str, value: Any) -> Condition:
    if operator not in _OPERATORS:
        raise UsageError(f'The filter on "{key}" uses "{operator}". Use {", ".join(_OPERATORS)}.')
    if value is None:
        return "element.atom IS NULL", []
    if not isinstance(value, str | int | float):
        raise UsageError(f'The filter on "{key}" must compare with text, a number or a boolean.')
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f'The filter on "{key}" has a number beyond 64 bits. Give it as text.')
    # SQLite would rank any text above any number.
    same_type = f"(element.type = 'text') = {int(isinstance(value, str))}"
    return f"({same_type} AND element.atom {_OPERATORS[operator]} ?)", [value]
