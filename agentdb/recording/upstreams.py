"""Where a program's calls really go, and the variables that send them through the relay."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agentdb.errors import ConfigError
from agentdb.host import Host
from agentdb.host.machine import dotenv_in
from agentdb.providers.vendors import VENDORS, Route, server_url

_STAND_IN_KEY = "agentdb-replay"


class _Lookup(NamedTuple):
    """How SDKs find one vendor."""

    default: str  # without one, its variables are set only if they were before
    variables: tuple[str, ...]  # each of these is set for the program
    aliases: tuple[str, ...] = ()  # these only if they were set before


_LOOKUPS = {
    "openai": _Lookup("https://api.openai.com/v1", ("OPENAI_BASE_URL",), ("OPENAI_API_BASE",)),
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
    "gemini": _Lookup("https://generativelanguage.googleapis.com", ("GOOGLE_GEMINI_BASE_URL",)),
    "azure": _Lookup("", ("AZURE_OPENAI_ENDPOINT",), ("AZURE_API_BASE",)),
}
_KEYS = (
    *(str(VENDORS[vendor].key_variable) for vendor in _LOOKUPS),
    *("ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "AZURE_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    *(
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_BEARER_TOKEN_BEDROCK",
    ),
)
_AS_GOOD = ("OPENAI_API_BASE", "AZURE_API_BASE")  # aliases that also say where the others lead
_WITHOUT_ITS_VERSION = re.compile(r"/(messages|models|files|skills)\b")


class Unrelayed(NamedTuple):
    """A vendor whose calls cannot be passed on. A replay sends them to the relay, to stop them."""

    name: str
    variables: tuple[str, ...]


UNRELAYED = {
    "bedrock": Unrelayed(  # its signature covers the host
        "Amazon Bedrock",
        (
            *("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL_BEDROCK_AGENT_RUNTIME"),
            *("AWS_BEDROCK_RUNTIME_ENDPOINT", "ANTHROPIC_BEDROCK_BASE_URL"),
        ),
    ),
    "vertex": Unrelayed(  # its host depends on a region that only the program knows
        "Vertex AI", ("GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL")
    ),
}


class Upstream(NamedTuple):
    vendor: str
    url: str

    def address_of(self, path: str) -> str:
        """`path` starts with a slash, and may have a query. So may the base."""
        base, _, query = self.url.partition("?")
        is_a_bare_host = not urlsplit(base).path.strip("/")
        if self.vendor == "anthropic" and is_a_bare_host and _WITHOUT_ITS_VERSION.match(path):
            path = f"/v1{path}"  # Vercel's SDK takes the variable to end in it
        return base.rstrip("/") + path + (f"{'&' if '?' in path else '?'}{query}" if query else "")

    def path_in(self, url: str) -> str:
        """The way back from `address_of`, for an address that the vendor has given."""
        parts = urlsplit(url)
        path = parts.path.removeprefix(urlsplit(self.url).path.rstrip("/"))
        return path + (f"?{parts.query}" if parts.query else "")


class Upstreams:
    """The vendors' real addresses. Each has a mount: the part of the relay's path for it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        env = {**host.env, **dotenv_in(Path.cwd()), **os.environ}
        self._env = {name: value.strip() for name, value in env.items() if value.strip()}
        self.mounts: dict[str, Upstream] = {}
        self._mount_of: dict[str, str] = {}  # by variable
        for vendor, client in _LOOKUPS.items():
            named = (*client.variables, *(n for n in client.aliases if n in _AS_GOOD))
            first = next(filter(None, map(self._url_in, named)), client.default)
            for name in (*client.variables, *client.aliases):
                url = self._url_in(name) or first
                mount = vendor if url == first else name.lower()
                if client.default.endswith("/v1"):  # some clients insist on it
                    mount += "/v1"
                self.mounts[mount], self._mount_of[name] = Upstream(vendor, url), mount

    @property
    def keys_set(self) -> tuple[str, ...]:
        """The names of the keys, and of the addresses that are redirected only if they are set."""
        return tuple(name for name in (*_KEYS, *_optional_variables()) if name in self._env)

    def base_urls(self, relay: str) -> dict[str, str]:
        """The relay's URLs, by the names that a command may use, such as openai_base_url."""
        return {
            f"{vendor}_base_url": f"{relay}/{self._mount_of[client.variables[0]]}"
            for vendor, client in _LOOKUPS.items()
        }

    def variables(self, relay: str, set_then: Iterable[str] | None = None) -> dict[str, str]:
        """For a replay, give the recording's `keys_set`: a program may choose a vendor by them."""
        were_set = {*(set_then or ()), *self.keys_set}
        unset = set(_optional_variables()) - were_set
        if not any(name.startswith("AZURE_") for name in were_set):
            unset.discard("OPENAI_API_BASE")  # LlamaIndex needs it, but Azure's clients refuse it
        env = {
            name: f"{relay}/{mount}" for name, mount in self._mount_of.items() if name not in unset
        }
        if set_then is not None:
            env |= {name: _STAND_IN_KEY for name in _KEYS if name in were_set}
            for mount, vendor in UNRELAYED.items():
                env |= dict.fromkeys(vendor.variables, f"{relay}/{mount}")
        return env | self._without_a_proxy()

    def _without_a_proxy(self) -> dict[str, str]:
        """Some clients take any proxy that is set for any address."""
        if not any(name.lower().endswith("_proxy") for name in self._env):
            return {}
        lists = (self._env.get(name, "") for name in ("no_proxy", "NO_PROXY"))
        hosts = [host.strip() for hosts in lists for host in hosts.split(",") if host.strip()]
        spared = "*" if set(hosts) == {"*"} else ",".join(dict.fromkeys([*hosts, "127.0.0.1"]))
        return {"no_proxy": spared, "NO_PROXY": spared}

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


def _optional_variables() -> list[str]:
    return [
        name
        for client in _LOOKUPS.values()
        for name in (*client.aliases, *(() if client.default else client.variables))
    ]
