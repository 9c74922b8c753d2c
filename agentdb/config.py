"""The host's settings: their shape, their defaults, and reading them as people save them."""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field
from msgspec import inspect as shapes

from agentdb.errors import ConfigError
from agentdb.files import decode_text
from agentdb.records import MAX_NESTING, nested_too_deeply

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]
WireFormat = Literal["chat", "responses", "anthropic", "ollama"]
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_MB = 1_000_000


class _Section(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Price(_Section, frozen=True):
    """USD per million tokens."""

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None


class ProviderEntry(_Section, frozen=True):
    name: str
    model: str | None = None
    models: tuple[str, ...] = ()
    priority: float | None = None
    api_key: str | None = None
    api_key_env: str | None = None
    base_url: str | None = None
    format: WireFormat | None = None
    price: Price | None = None
    context_window: Count | None = None
    max_output_tokens: Count | None = None
    timeout_seconds: Seconds = 300


class Failover(_Section, frozen=True):
    failure_threshold: Count = 3
    cooldown_ms: Amount | None = None
    probe_enabled: bool = True
    retries: Annotated[int, Meta(ge=0)] = 2
    backoff_ms: Amount = 250
    max_wait_ms: Amount = 20_000


class Ceilings(_Section, frozen=True):
    usd: Amount = 1.0
    tokens: Count = 1_000_000
    turns: Count = 50


class Limits(_Section, frozen=True):
    file_bytes: Count = 50 * _MB
    text_bytes: Count = 2 * _MB
    tool_result_bytes: Count = _MB
    reply_bytes: Count = 32 * _MB
    delegation_depth: Annotated[int, Meta(ge=0)] = 3
    sub_questions: Count = 4
    revisions: Count = 3


class ShellSettings(_Section, frozen=True):
    timeout_seconds: Seconds = 120
    pass_env: tuple[str, ...] = ()


class FetchSettings(_Section, frozen=True):
    timeout_seconds: Seconds = 30
    max_bytes: Count = 5 * _MB
    allow_private: bool = False


class PublishSettings(_Section, frozen=True):
    enabled: bool = False
    url: str | None = None
    api_key_env: str | None = None


class EmbedderSettings(_Section, frozen=True):
    provider: Literal["onnx", "ollama", "lmstudio", "openai", "none"] = "onnx"
    model: str | None = None
    pooling: Literal["mean", "cls"] | None = None
    query_prefix: str | None = None
    document_prefix: str | None = None
    base_url: str | None = None
    api_key: str | None = None
    api_key_env: str | None = None


class SmokeTest(_Section, frozen=True):
    query: str = "How long are backups kept?"
    matching: str = "Backups are kept for thirty days and then deleted."
    other: str = "The canteen serves soup at noon."


class RerankerSettings(_Section, frozen=True):
    model: str = DEFAULT_RERANKER  # or "none"
    instruction: str = "Given a search query, retrieve relevant passages that answer the query"
    floor: float | None = None
    min_gap: Amount = 0.5
    smoke_test: Literal["none"] | SmokeTest = field(default_factory=SmokeTest)

    def __post_init__(self) -> None:
        if not math.isfinite(self.min_gap):
            raise ValueError("minGap must be finite")


class Admission(_Section, frozen=True):
    tokens: Count = 1500
    exploit: bool = False
    off_task_delegation: Literal["warn", "refuse"] = "warn"


class Chunking(_Section, frozen=True):
    strategy: Literal["auto", "fixed", "markdown"] = "auto"
    size: Annotated[int, Meta(ge=16)] = 512
    overlap: Annotated[int, Meta(ge=0)] = 64

    def __post_init__(self) -> None:
        if self.overlap >= self.size:
            raise ValueError(f"overlap ({self.overlap}) must be less than size ({self.size})")


class MemorySettings(_Section, frozen=True):
    prompt_tokens: Annotated[int, Meta(ge=0)] = 800
    history_messages: Annotated[int, Meta(ge=0)] = 50
    short_term_seconds: Seconds = 1800
    short_term_entries: Count = 1000
    residual_rate: Annotated[float, Meta(gt=0, lt=1)] = 0.9


class Config(_Section, frozen=True):
    provider: str | ProviderEntry | None = None
    providers: tuple[ProviderEntry, ...] = ()
    api_key: str | None = None
    failover: Failover = field(default_factory=Failover)
    budget: Ceilings = field(default_factory=Ceilings)
    limits: Limits = field(default_factory=Limits)
    shell: ShellSettings = field(default_factory=ShellSettings)
    fetch: FetchSettings = field(default_factory=FetchSettings)
    publish: PublishSettings = field(default_factory=PublishSettings)
    embedder: EmbedderSettings = field(default_factory=EmbedderSettings)
    reranker: RerankerSettings = field(default_factory=RerankerSettings)
    admission: Admission = field(default_factory=Admission)
    memory: MemorySettings = field(default_factory=MemorySettings)
    chunking: Chunking = field(default_factory=Chunking)

    @property
    def chain(self) -> list[ProviderEntry]:
        """The configured providers, primary first."""
        if self.providers:
            return sorted(self.providers, key=lambda e: (e.priority is None, e.priority))
        if isinstance(self.provider, str):
            return [ProviderEntry(self.provider)]
        return [self.provider] if self.provider else []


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
