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
    return f"({' OR '.join(clauses)})", values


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
            joined = " AND ".join(sql for sql, _ in tests) or "1"
        else:
            options = wanted if isinstance(wanted, list | tuple | set) else [wanted]
            tests = [_comparison(key, "$eq", option) for option in options]
            joined = " OR ".join(sql for sql, _ in tests) or "0"
        clauses.append(_FIELD.format(joined))
        values += [key, *(value for _, bound in tests for value in bound)]
    return " AND ".join(clauses), values


def _comparison(key: str, operator: str, value: Any) -> Condition:
    if operator not in _OPERATORS:
        raise UsageError(f'The filter on "{key}" uses "{operator}". Use {", ".join(_OPERATORS)}.')
    if value is None:
        return "element.atom IS NULL", []
    if not isinstance(value, str | int | float):
        raise UsageError(f'The filter on "{key}" must compare with text, a number or a boolean.')
    # SQLite would rank any text above any number.
    same_type = f"(element.type = 'text') = {int(isinstance(value, str))}"
    return f"({same_type} AND element.atom {_OPERATORS[operator]} ?)", [value]
