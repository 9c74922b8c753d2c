"""Vendors, as rows of data, and the routes that a config makes of them."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from agentdb.host.settings import Price, Settings, WireFormat
from agentdb.wire.requests import Need, PdfPart, Recipient

LOCAL = "local"
FAMILIES = {"haiku": "claude-haiku-4-5", "sonnet": "claude-sonnet-5", "opus": "claude-opus-5"}


class Family(str):
    """In a skill, a word such as "sonnet", which is no model's id."""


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
    pdf_part: PdfPart = "file"  # and the part of a message that holds a PDF
    max_output_tokens: int = 8192
    context_window: int | None = None
    formats_by_model: dict[str, WireFormat] = field(default_factory=dict)  # by prefix
    session_header: str | None = None
    key_header: str | None = None  # in place of a bearer token
    key_check_path: str | None = None  # what tests a key, where the list of models is public
    # Others refuse an output schema beside tools, or hold the model to it so that it calls none.
    takes_schema_with_tools: bool = False
    needs_by_model: dict[str, Need] = field(default_factory=dict)  # by prefix
    endpoint_variable: str | None = None  # the address of the user's own resource
    # Else it must be named: a key that some other tool uses must not start to cost money here.
    is_chosen_by_its_key: bool = True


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
        key_check_path="/key",
        needs_by_model={"anthropic/": "cache_marks"},
    ),
    "opencode-go": Vendor(
        "https://opencode.ai/zen/go/v1",
        "deepseek-v4-flash",
        key_variable="OPENCODE_API_KEY",
        key_page="https://opencode.ai/auth",
        formats_by_model={
            "minimax": "anthropic",
            "qwen": "anthropic",
            "muse": "responses",
            "gpt": "responses",
            "grok": "responses",
        },
        session_header="x-opencode-session",
        needs_by_model={"deepseek": "reasoning_content", "kimi": "reasoning_content"},
    ),
    "opencode": Vendor(
        "https://opencode.ai/zen/v1",
        "deepseek-v4-flash",
        key_variable="OPENCODE_API_KEY",
        key_page="https://opencode.ai/auth",
        formats_by_model={
            "claude": "anthropic",
            "qwen": "anthropic",
            "muse": "responses",
            "gpt": "responses",
            "grok": "responses",
        },
        session_header="x-opencode-session",
        needs_by_model={"deepseek": "reasoning_content", "kimi": "reasoning_content"},
    ),
    "gemini": Vendor(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "gemini-3.8-flash",
        key_variable="GEMINI_API_KEY",
        key_page="https://aistudio.google.com/apikey",
        price_list="google",
        pdf_part="image_url",
        max_output_tokens=16384,
        needs_by_model={"": "thought_signature"},
        is_chosen_by_its_key=False,
    ),
    "mistral": Vendor(
        "https://api.mistral.ai/v1",
        "mistral-medium-latest",
        key_variable="MISTRAL_API_KEY",
        key_page="https://console.mistral.ai/api-keys",
        price_list="mistral",
        pdf_part="document_url",
        needs_by_model={"": "mistral"},
        is_chosen_by_its_key=False,
    ),
    "deepseek": Vendor(
        "https://api.deepseek.com/v1",
        "deepseek-flash",
        key_variable="DEEPSEEK_API_KEY",
        key_page="https://platform.deepseek.com/api_keys",
        price_list="deepseek",
        needs_by_model={"": "reasoning_content"},
        is_chosen_by_its_key=False,
    ),
    "xai": Vendor(
        "https://api.x.ai/v1",
        "grok-4.7",
        key_variable="XAI_API_KEY",
        key_page="https://console.x.ai",
        price_list="x-ai",
        is_chosen_by_its_key=False,
    ),
    "azure": Vendor(
        None,
        None,  # a model is one of the user's own deployments
        "responses",
        key_variable="AZURE_OPENAI_API_KEY",
        key_page="https://ai.azure.com",
        price_list="azure",
        cap_field="max_completion_tokens",
        max_output_tokens=16384,
        takes_schema_with_tools=True,
        key_header="api-key",
        endpoint_variable="AZURE_OPENAI_ENDPOINT",
        is_chosen_by_its_key=False,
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
    learnt: frozenset[Need] = frozenset()  # from its errors

    @property
    def vendor(self) -> Vendor:
        return VENDORS[self.provider]

    @property
    def needs(self) -> set[Need]:
        listed = self.vendor.needs_by_model.items()
        return {need for prefix, need in listed if self.model.startswith(prefix)} | self.learnt

    @property
    def author(self) -> str:
        return f"{self.provider} {self.format} {self.model}"

    @property
    def recipient(self) -> Recipient:
        cap_field, pdf_part = self.vendor.cap_field, self.vendor.pdf_part
        return Recipient(
            self.model, self.author, self.needs, cap_field, self.context_window, pdf_part
        )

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
