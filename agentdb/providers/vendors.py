"""Vendors, as rows of data, and the routes that a config makes of them."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from agentdb.host.model_settings import Settings
from agentdb.host.settings import Price, WireFormat

LOCAL = "local"


@dataclass(frozen=True)
class Vendor:
    base_url: str | None
    default_model: str | None
    format: WireFormat = "chat"
    key_variable: str | None = None
    key_page: str | None = None  # where to get a key; None if the vendor needs none
    host_variable: str | None = None
    price_list: str | None = None  # the provider's id in genai-prices
    cap_field: str = "max_tokens"  # what Chat Completions calls the output cap here
    max_output_tokens: int = 8192
    context_window: int | None = None
    formats_by_model: dict[str, WireFormat] = field(default_factory=dict)  # by prefix
    session_header: str | None = None
    # Others refuse an output schema beside tools, or hold the model to it so that it calls none.
    takes_schema_with_tools: bool = False


# With no config, the first vendor whose variable is set is chosen.
VENDORS = {
    "openai": Vendor(
        "https://api.openai.com/v1",
        "gpt-6-sol",
        "responses",
        key_variable="OPENAI_API_KEY",
        key_page="https://platform.openai.com/api-keys",
        price_list="openai",
        cap_field="max_completion_tokens",
        max_output_tokens=16384,
        takes_schema_with_tools=True,
    ),
    "anthropic": Vendor(
        "https://api.anthropic.com/v1",
        "claude-sonnet-5",
        "anthropic",
        key_variable="ANTHROPIC_API_KEY",
        key_page="https://platform.claude.com/settings/keys",
        price_list="anthropic",
        max_output_tokens=16384,
        takes_schema_with_tools=True,
    ),
    "groq": Vendor(
        "https://api.groq.com/openai/v1",
        "openai/gpt-oss-120b",
        key_variable="GROQ_API_KEY",
        key_page="https://console.groq.com/keys",
        price_list="groq",
        cap_field="max_completion_tokens",
        max_output_tokens=4096,
    ),
    "openrouter": Vendor(
        "https://openrouter.ai/api/v1",
        "anthropic/claude-sonnet-5",
        key_variable="OPENROUTER_API_KEY",
        key_page="https://openrouter.ai/settings/keys",
        price_list="openrouter",
    ),
    "opencode-go": Vendor(
        "https://opencode.ai/zen/go/v1",
        "deepseek-v4-flash",
        key_variable="OPENCODE_API_KEY",
        key_page="https://opencode.ai/auth",
        formats_by_model={
            "minimax": "anthropic",
            "qwen": "anthropic",
            "gpt": "responses",
            "grok": "responses",
        },
        session_header="x-opencode-session",
    ),
    "opencode": Vendor(
        "https://opencode.ai/zen/v1",
        "deepseek-v4-flash",
        key_variable="OPENCODE_API_KEY",
        key_page="https://opencode.ai/auth",
        formats_by_model={
            "claude": "anthropic",
            "minimax": "anthropic",
            "qwen": "anthropic",
            "gpt": "responses",
            "grok": "responses",
        },
        session_header="x-opencode-session",
    ),
    "ollama": Vendor(
        "http://127.0.0.1:11434",
        "llama3.2",
        "ollama",
        key_variable="OLLAMA_API_KEY",
        host_variable="OLLAMA_HOST",
        max_output_tokens=2048,
        context_window=16384,  # sent as num_ctx; the server's own default can be 4,096
    ),
    "lmstudio": Vendor(
        "http://localhost:1234/v1",
        "openai/gpt-oss-20b",
        key_variable="LM_API_TOKEN",
        host_variable="LMSTUDIO_HOST",
        max_output_tokens=4096,
    ),
    "custom-local": Vendor(None, "default", max_output_tokens=4096),
    LOCAL: Vendor("", "extractive"),
}


@dataclass(frozen=True)
class Route:
    """One model at one address."""

    provider: str
    model: str
    base_url: str
    format: WireFormat
    position: int = 0  # of its entry in the chain; an entry's models share it
    key: str | None = field(default=None, repr=False)
    price: Price | None = None
    context_window: int | None = None
    settings: Settings = field(default_factory=Settings)
    timeout: float = 300

    @property
    def vendor(self) -> Vendor:
        return VENDORS[self.provider]

    @property
    def author(self) -> str:
        return f"{self.provider} {self.format} {self.model}"

    @property
    def is_hosted(self) -> bool:
        return bool(self.vendor.key_page) and self.base_url == self.vendor.base_url


def server_url(address: str, default_port: int) -> str:
    """Read a host variable as Ollama does: `host`, `:port`, `[::1]` or a whole URL."""
    address = address.strip().strip("\"'")
    if address == "ollama.com":
        return "https://ollama.com"
    bare = "://" not in address
    parts = urlsplit(f"http://{'[::]' if address == '::' else address}" if bare else address)
    # A server binds to 0.0.0.0 or ::, but a client must connect to loopback.
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(
        parts.hostname or "", parts.hostname or ""
    )
    port = parts.port or (default_port if bare else None)
    user = parts.netloc[: parts.netloc.rfind("@") + 1]
    netloc = user + (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    return f"{parts.scheme}://{netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
