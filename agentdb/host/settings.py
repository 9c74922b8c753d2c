"""The host's settings and a model's: their shape and defaults, and reading them from a file."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field
from msgspec import inspect as shapes

from agentdb.base.files import read_text
from agentdb.base.parsing import parse_json, parse_yaml
from agentdb.base.records import MAX_NESTING, Record, json_object, nested_too_deeply
from agentdb.base.roles import DataObject, Name, Text
from agentdb.errors import ConfigError, UsageError

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
WireFormat = Literal["chat", "responses", "anthropic", "ollama"]
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_MB = 1_000_000

CHOICES = ("auto", "none", "required")  # any other `tool_choice` names a tool
# Budgets, streaming and the record rest on these.
_OWN_FIELDS = (
    *("model", "messages", "input", "instructions", "system", "tools", "stream"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)

T = TypeVar("T")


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
    timeout_seconds: Positive = 300
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | tuple[str, ...] | None = None
    reasoning_effort: str | None = None
    tool_choice: str | None = None
    extra_body: dict[str, Any] | None = None


class Failover(_Section, frozen=True):
    failure_threshold: Count = 3
    cooldown_ms: Amount | None = None
    probe_enabled: bool = True
    retries: Annotated[int, Meta(ge=0)] = 2
    backoff_ms: Amount = 250
    max_wait_ms: Amount = 20_000
    patience_ms: Amount = 90_000


class Ceilings(_Section, frozen=True):
    usd: Amount = 1.0
    tokens: Count = 1_000_000
    turns: Count = 50


class BudgetSettings(_Section, frozen=True):
    usd: Amount | None = None  # unless it is set, another program's run has no such ceiling
    tokens: Count = Ceilings().tokens
    turns: Count = Ceilings().turns

    @property
    def ceilings(self) -> Ceilings:
        return Ceilings(Ceilings().usd if self.usd is None else self.usd, self.tokens, self.turns)


class Limits(_Section, frozen=True):
    file_bytes: Count = 50 * _MB
    text_bytes: Count = 2 * _MB
    tool_result_bytes: Count = _MB
    request_bytes: Count = 64 * _MB
    reply_bytes: Count = 32 * _MB
    attachment_bytes: Count = 20 * _MB
    changed_file_bytes: Count = 5 * _MB
    workspace_files: Count = 100_000
    workspace_bytes: Count = 2000 * _MB
    parallel_tools: Count = 16
    output_retries: Annotated[int, Meta(ge=0)] = 2
    delegation_depth: Annotated[int, Meta(ge=0)] = 3
    sub_questions: Count = 4
    revisions: Count = 3
    shutdown_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 25


class ShellSettings(_Section, frozen=True):
    timeout_seconds: Positive = 120
    pass_env: tuple[str, ...] = ()


class FetchSettings(_Section, frozen=True):
    timeout_seconds: Positive = 30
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


class AdmissionSettings(_Section, frozen=True):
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
    history_tool_tokens: Annotated[int, Meta(ge=0)] = 32_000
    short_term_seconds: Positive = 1800
    short_term_entries: Count = 1000
    distill: bool = False
    residual_rate: Annotated[float, Meta(gt=0, lt=1)] = 0.9


class Redaction(_Section, frozen=True):
    enabled: bool = False
    rules: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()


class Retention(_Section, frozen=True):
    ttl_days: Amount | None = None
    max_entries: Annotated[int, Meta(ge=0)] | None = None
    export_enabled: bool = False
    export_path: str = ".agentdb/export"


class Alerts(_Section, frozen=True):
    cost_threshold: Positive = 3.0
    quality_drop: Amount = 0.2
    cost_floor_usd: Amount = 0.01
    burst_threshold: Count = 300
    cooldown_minutes: Amount = 60


class OpenTelemetry(_Section, frozen=True):
    endpoint: str
    headers_env: str | None = None
    capture_content: bool = False


class Observability(_Section, frozen=True):
    redaction: Redaction = field(default_factory=Redaction)
    retention: Retention = field(default_factory=Retention)
    alerts: Alerts = field(default_factory=Alerts)
    trace_path: str | None = None
    otel: OpenTelemetry | None = None


class Sentry(_Section, frozen=True):
    dsn: str | None = None


class McpServer(_Section, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = "."
    url: str | None = None
    headers: dict[str, str] = {}
    type: str | None = None
    disabled: bool = False
    protected: bool = True
    open_tools: tuple[str, ...] = ()
    timeout_seconds: Positive = 60

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError('An MCP server needs either "command" or "url"')


class Config(_Section, frozen=True):
    provider: str | ProviderEntry | None = None
    providers: tuple[ProviderEntry, ...] = ()
    api_key: str | None = None
    failover: Failover = field(default_factory=Failover)
    budget: BudgetSettings = field(default_factory=BudgetSettings)
    limits: Limits = field(default_factory=Limits)
    shell: ShellSettings = field(default_factory=ShellSettings)
    fetch: FetchSettings = field(default_factory=FetchSettings)
    publish: PublishSettings = field(default_factory=PublishSettings)
    embedder: EmbedderSettings = field(default_factory=EmbedderSettings)
    reranker: RerankerSettings = field(default_factory=RerankerSettings)
    admission: AdmissionSettings = field(default_factory=AdmissionSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    chunking: Chunking = field(default_factory=Chunking)
    observability: Observability = field(default_factory=Observability)
    sentry: Sentry = field(default_factory=Sentry)
    mcp_servers: dict[str, McpServer] = {}

    @property
    def chain(self) -> list[ProviderEntry]:
        """The configured providers, primary first."""
        if self.providers:
            return sorted(self.providers, key=lambda e: (e.priority is None, e.priority))
        if isinstance(self.provider, str):
            return [ProviderEntry(self.provider)]
        return [self.provider] if self.provider else []


class Settings(Record, frozen=True):
    """How a model is asked to answer. A run's settings go over its agent's and its provider's."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: tuple[Text, ...] | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    reasoning_effort: Name | None = None
    tool_choice: Name | None = None  # auto, none, required or a tool's name
    extra_body: DataObject | None = None

    def __or__(self, other: "Settings") -> "Settings":
        return msgspec.structs.replace(self, **other.given) if other.given else self

    @property
    def given(self) -> dict[str, Any]:
        return {n: v for n, v in msgspec.structs.asdict(self).items() if v is not None}


def settings_from(given: Mapping[str, Any] | None) -> Settings:
    fields, known = json_object(given, "settings"), list(Settings.__struct_fields__)
    for name in sorted(fields.keys() - known):
        raise UsageError(f'"{name}" is no setting. {suggest(name, known)} Others go in extra_body.')
    for name in (name for name in fields if fields[name] is None and given and given[name]):
        raise UsageError(f"The setting {name} must be a finite number.")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        settings = msgspec.convert(fields, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"The settings are not valid: {str(error).replace('`$.', '`')}.") from None
    for name in sorted((settings.extra_body or {}).keys() & _OWN_FIELDS):
        raise UsageError(f'extra_body cannot set "{name}", since agentdb sets that itself.')
    return settings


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
