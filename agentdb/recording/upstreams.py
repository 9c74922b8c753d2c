"""Where a program's calls really go, and the variables that send them through the relay."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from agentdb.errors import ConfigError
from agentdb.host import Host
from agentdb.providers.vendors import VENDORS, Route, server_url

_STAND_IN_KEY = "agentdb-replay"


class _Lookup(NamedTuple):
    """How SDKs find one vendor."""

    default: str
    variables: tuple[str, ...]  # each of these is set for the program
    aliases: tuple[str, ...] = ()  # these only if they were set before


_LOOKUPS = {
    "openai": _Lookup("https://api.openai.com/v1", ("OPENAI_BASE_URL", "OPENAI_API_BASE")),
    "anthropic": _Lookup(
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL",),
        ("ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    ),
    "ollama": _Lookup(
        "http://127.0.0.1:11434", ("OLLAMA_HOST",), ("OLLAMA_BASE_URL", "OLLAMA_API_BASE")
    ),
    "groq": _Lookup("https://api.groq.com", ("GROQ_BASE_URL",), ("GROQ_API_BASE",)),
    "openrouter": _Lookup(
        "https://openrouter.ai/api/v1", ("OPENROUTER_BASE_URL",), ("OPENROUTER_API_BASE",)
    ),
}
_KEYS = (*(str(VENDORS[vendor].key_variable) for vendor in _LOOKUPS), "ANTHROPIC_AUTH_TOKEN")


class Upstream(NamedTuple):
    vendor: str
    url: str

    def address_of(self, path: str) -> str:
        """`path` starts with a slash, and may have a query. So may the base."""
        base, _, query = self.url.partition("?")
        return base.rstrip("/") + path + (f"{'&' if '?' in path else '?'}{query}" if query else "")


class Upstreams:
    """The vendors' real addresses. Each has a mount: the part of the relay's path for it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._env = {k: v.strip() for k, v in {**host.env, **os.environ}.items() if v.strip()}
        self.mounts: dict[str, Upstream] = {}
        self._mount_of: dict[str, str] = {}  # by variable
        for vendor, client in _LOOKUPS.items():
            first = next(filter(None, map(self._url_in, client.variables)), client.default)
            for name in (*client.variables, *filter(self._env.get, client.aliases)):
                url = self._url_in(name) or first
                mount = vendor if url == first else name.lower()
                if client.default.endswith("/v1"):  # some clients insist on it
                    mount += "/v1"
                self.mounts[mount], self._mount_of[name] = Upstream(vendor, url), mount

    @property
    def keys_set(self) -> tuple[str, ...]:
        """The names of the variables, not their values."""
        return tuple(name for name in _KEYS if name in self._env)

    def base_urls(self, relay: str) -> dict[str, str]:
        """The relay's URLs, by the names that a command may use, such as openai_base_url."""
        return {
            f"{vendor}_base_url": f"{relay}/{self._mount_of[client.variables[0]]}"
            for vendor, client in _LOOKUPS.items()
        }

    def variables(self, relay: str) -> dict[str, str]:
        env = {name: f"{relay}/{mount}" for name, mount in self._mount_of.items()}
        if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
            spared = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
            spared = ",".join(filter(None, (spared, "127.0.0.1")))
            env |= {"no_proxy": spared, "NO_PROXY": spared}
        return env

    def stand_in_keys(self, set_then: Iterable[str]) -> Mapping[str, str]:
        """The same keys as when it was recorded, since a program may choose a vendor by them."""
        names = {*set_then, *self.keys_set}
        return {name: _STAND_IN_KEY for name in _KEYS if name in names}

    def route(self, upstream: Upstream, model: str) -> Route:
        """For the price of a call: the config's for that model, or else its vendor's list."""
        known = {
            urlsplit(v.base_url or "").netloc: name for name, v in VENDORS.items() if v.key_page
        }
        vendor = known.get(urlsplit(upstream.url).netloc, upstream.vendor)
        entries = (e for e in self._host.config.chain if model in (e.model, *e.models))
        price = next((entry.price for entry in entries if entry.price), None)
        return Route(vendor, model, upstream.url, "chat", price=price)

    def _url_in(self, variable: str) -> str | None:
        if not (url := self._env.get(variable)):
            return None
        try:
            url = server_url(url, 11434) if variable == "OLLAMA_HOST" else url
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return url
        except ValueError:
            pass
        raise ConfigError(f"{variable} is not an http:// or https:// URL.")
