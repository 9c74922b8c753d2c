"""The host's settings: their shape and their defaults."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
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


class Limits(_Section, frozen=True):
    file_bytes: Count = 50 * _MB
    text_bytes: Count = 2 * _MB
    tool_result_bytes: Count = _MB
    request_bytes: Count = 64 * _MB
    reply_bytes: Count = 32 * _MB
    attachment_bytes: Count = 20 * _MB
    parallel_tools: Count = 16
    output_retries: Annotated[int, Meta(ge=0)] = 2
    delegation_depth: Annotated[int, Meta(ge=0)] = 3
    sub_questions: Count = 4
    revisions: Count = 3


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
    burst_threshold: Count = 10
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
    budget: Ceilings = field(default_factory=Ceilings)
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
