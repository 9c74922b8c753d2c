"""Read settings as people save them, and name the line or the key that is wrong."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as shapes

from agentdb.base.files import read_text
from agentdb.base.parsing import parse_json, parse_yaml
from agentdb.base.records import MAX_NESTING, nested_too_deeply
from agentdb.errors import ConfigError
from agentdb.host.settings import Config

T = TypeVar("T")


def read_config(path: Path, notice: Callable[[str], None]) -> Config:
    settings = read_json_or_yaml(path)
    if path.parent.name != ".agenthood":
        return convert_known(settings, Config, str(path), notice)
    unknown: list[tuple[str, list[str]]] = []
    config = _convert(settings, Config, unknown, str(path))
    if unused := [key for key, _ in unknown]:
        unenforced = " or ".join(key for key in ("permissions", "toolScoping") if key in unused)
        notice(
            f"Reading {path}, without these keys: {', '.join(unused)}."
            + (f" agentdb does not enforce {unenforced}; use --grant." if unenforced else "")
        )
    return config


def read_json_or_yaml(path: Path) -> Any:
    def refuse_repeats(pairs: Any) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result and result[key] != value and not key.startswith("_comment"):
                raise ConfigError(f'{path}: the key "{key}" is set twice. Keep one.')
            result[key] = value
        return result

    if not (text := read_text(path, ConfigError)).strip():
        return {}
    language = "YAML" if path.suffix.lower() in (".yaml", ".yml") else "JSON"
    try:
        return parse_yaml(text) if language == "YAML" else parse_json(text, refuse_repeats)
    except RecursionError:
        raise ConfigError(f"{path} is nested deeper than {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid {language}: {error}.") from None


def convert_known(settings: Any, type: type[T], origin: str, notice: Callable[[str], None]) -> T:
    """An unknown key gets a notice that names the nearest known one."""
    unknown: list[tuple[str, list[str]]] = []
    try:
        return _convert(settings, type, unknown, origin)
    finally:  # a misspelt key often explains a missing one
        for key, known in unknown:
            notice(f'{origin}: unknown key "{key}" is ignored. {suggest(key, known)}')


def suggest(name: str, known: list[str]) -> str:
    import difflib

    by_folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.rpartition(".")[2].casefold(), by_folded, 1, 0)
    return f'The nearest known one is "{by_folded[nearest[0]]}".' if nearest else ""


def _convert(settings: Any, type: type[T], unknown: list[tuple[str, list[str]]], origin: str) -> T:
    if nested_too_deeply(settings):
        raise ConfigError(f"{origin} is nested deeper than {MAX_NESTING} levels.")
    known = _known_part(settings, shapes.type_info(type), "", unknown)
    try:
        return msgspec.convert(known, type, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{origin}: {str(error).replace('`$.', '`')}.") from None


def _known_part(
    value: Any, shape: shapes.Type, path: str, unknown: list[tuple[str, list[str]]]
) -> Any:
    """`value` without comments, nulls and unknown keys; those last go into `unknown`."""
    for option in shape.types if isinstance(shape, shapes.UnionType) else [shape]:
        if isinstance(option, shapes.VarTupleType) and isinstance(value, list | tuple):
            return [
                _known_part(item, option.item_type, f"{path.rstrip('.')}[{i}].", unknown)
                for i, item in enumerate(value)
            ]
        if isinstance(option, shapes.DictType) and isinstance(value, Mapping):
            return {
                key: _known_part(item, option.value_type, f"{path}{key}.", unknown)
                for key, item in value.items()
                if not str(key).startswith("_comment")
            }
        if isinstance(option, shapes.StrType) and type(value) in (int, float):
            return str(value)  # such as the expected answer 42
        if isinstance(option, shapes.StructType) and isinstance(value, Mapping):
            if option.forbid_unknown_fields:  # where a misspelt key would switch a check off
                return value
            fields = {f.encode_name: f.type for f in option.fields}
            result = {}
            for key, item in value.items():
                if key not in fields and not str(key).startswith(("_comment", "$schema")):
                    unknown.append((f"{path}{key}", list(fields)))
                elif key in fields and item is not None:
                    result[key] = _known_part(item, fields[key], f"{path}{key}.", unknown)
            return result
    return value
