"""Read settings as people save them, and name the line or the key that is wrong."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as shapes

from agentdb.config import Config
from agentdb.errors import ConfigError
from agentdb.files import decode_text
from agentdb.records import MAX_NESTING, nested_too_deeply


def read_config(path: Path, notice: Callable[[str], None]) -> Config:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from error
    if text is None:
        raise ConfigError(f"The config {path} is not a text file.")
    settings = _parse(text, path) if text.strip() else {}
    if path.parent.name != ".agenthood":
        return build_config(settings, notice, str(path))
    unknown: list[tuple[str, list[str]]] = []
    config = _convert(settings, unknown, str(path))
    if unused := [key for key, _ in unknown]:
        unenforced = " or ".join(key for key in ("permissions", "toolScoping") if key in unused)
        notice(
            f"Reading {path}, without these keys: {', '.join(unused)}."
            + (f" agentdb does not enforce {unenforced}; use --grant." if unenforced else "")
        )
    return config


def build_config(
    settings: Mapping[str, Any], notice: Callable[[str], None], origin: str = "config"
) -> Config:
    unknown: list[tuple[str, list[str]]] = []
    try:
        return _convert(settings, unknown, origin)
    finally:  # a misspelt key often explains a missing one
        for key, known in unknown:
            notice(f'{origin}: unknown key "{key}" is ignored. {suggest(key, known)}')


def suggest(name: str, known: list[str]) -> str:
    import difflib

    by_folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.rpartition(".")[2].casefold(), by_folded, 1, 0)
    return f'The nearest known one is "{by_folded[nearest[0]]}".' if nearest else ""


def _parse(text: str, path: Path) -> Any:
    def refuse_repeats(pairs: Any) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result and result[key] != value and not key.startswith("_comment"):
                raise ConfigError(f'{path}: the key "{key}" is set twice. Keep one.')
            result[key] = value
        return result

    try:
        try:
            return json.loads(text, object_pairs_hook=refuse_repeats)
        except json.JSONDecodeError:
            import json5  # slower, but takes comments and trailing commas

            return json5.loads(text, object_pairs_hook=refuse_repeats)
    except RecursionError:
        raise ConfigError(f"{path} is nested deeper than {MAX_NESTING} levels.") from None
    except ValueError as error:
        where = re.sub(r"^<string>:(\d+) ", r"line \1: ", str(error))
        raise ConfigError(f"{path} is not valid JSON: {where}.") from None


def _convert(settings: Any, unknown: list[tuple[str, list[str]]], origin: str) -> Config:
    if nested_too_deeply(settings):
        raise ConfigError(f"{origin} is nested deeper than {MAX_NESTING} levels.")
    known = _known_part(settings, shapes.type_info(Config), "", unknown)
    try:
        return msgspec.convert(known, Config, strict=False)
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
        if isinstance(option, shapes.StructType) and isinstance(value, Mapping):
            fields = {f.encode_name: f.type for f in option.fields}
            result = {}
            for key, item in value.items():
                if key not in fields and not str(key).startswith(("_comment", "$schema")):
                    unknown.append((f"{path}{key}", list(fields)))
                elif key in fields and item is not None:
                    result[key] = _known_part(item, fields[key], f"{path}{key}.", unknown)
            return result
    return value
