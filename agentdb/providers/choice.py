"""Decide which providers a run may use, in which order, with which keys."""

import re
from urllib.parse import urlsplit

from msgspec.structs import replace

from agentdb.errors import ConfigError, UsageError
from agentdb.host import Host
from agentdb.host.settings import ProviderEntry, Settings, WireFormat, settings_from, suggest
from agentdb.providers.vendors import FAMILIES, LOCAL, VENDORS, Route, Vendor, server_url

_AT_AZURE = re.compile(r"https://[\w.-]+\.azure\.(?:com|us|cn)(?:/|$)")


class MissingKeyError(ConfigError):
    pass


def choose_routes(host: Host, provider: str | None = None, model: str | None = None) -> list[Route]:
    """Every model to try, in order. Raises unless the primary is ready to be called."""
    entries = choose_entries(host, provider)
    if model:
        entries[0] = replace(entries[0], model=model, models=())
    routes = routes_of(host, entries[0])
    if entries[0].name == LOCAL:
        if model and model != VENDORS[LOCAL].default_model:
            raise ConfigError(
                f'"local" is no language model, so it cannot run "{model}". Add --provider.'
            )
        return routes
    for position, entry in enumerate(entries[1:], 1):
        if entry.name == LOCAL:
            host.notice_once('Skipping the fallback "local": it never stands in for a real model.')
            continue
        try:
            routes += routes_of(host, entry, position)
        except MissingKeyError as error:
            host.notice_once(f"Skipping a fallback: {error}")
    return routes


def choose_entries(host: Host, provider: str | None = None) -> list[ProviderEntry]:
    chain = host.config.chain
    if name := provider or host.variable("AGENTDB_PROVIDER"):
        single = host.config.provider
        known = [*chain, *([single] if isinstance(single, ProviderEntry) else [])]
        return [next((entry for entry in known if entry.name == name), ProviderEntry(name))]
    if chain:
        return chain
    hosted = {name: vendor for name, vendor in VENDORS.items() if vendor.key_page}
    variables = [(n, v.key_variable) for n, v in hosted.items() if v.is_chosen_by_its_key]
    variables += [(n, v.host_variable) for n, v in VENDORS.items()]
    chosen = next((n for n, v in variables if v and host.variable(v)), LOCAL)
    for name, vendor in hosted.items() if chosen == LOCAL else ():
        if host.variable(str(vendor.key_variable)):
            host.notice_once(f"{vendor.key_variable} is set. To use it, add --provider {name}.")
    return [ProviderEntry(chosen)]


def model_of_family(host: Host, family: str, routes: list[Route]) -> str | None:
    """What a skill means by a word such as "sonnet". None leaves it to the primary's own model."""
    primary = routes[0]
    own = (route.model for route in routes if route.position == primary.position)
    if model := next((model for model in own if family in model.lower()), None):
        return model
    if primary.provider == "anthropic":
        return FAMILIES[family]
    host.notice_once(f'"{family}" is no model of {primary.provider}, so {primary.model} is used.')
    return None


def routes_of(host: Host, entry: ProviderEntry, position: int = 0) -> list[Route]:
    if (vendor := VENDORS.get(entry.name)) is None:
        raise ConfigError(
            f'Unknown provider "{entry.name}". {suggest(entry.name, list(VENDORS))} '
            f"All of them: {', '.join(VENDORS)}."
        )
    models = list(dict.fromkeys(filter(None, (entry.model, *entry.models))))
    if not (models or vendor.default_model):
        raise ConfigError(f'Provider "{entry.name}" needs your deployment\'s name. Add --model.')
    key = _key(host, entry, vendor)
    routes = []
    for model in models or [str(vendor.default_model)]:
        format = entry.format or _format(vendor, model)
        routes.append(
            Route(
                entry.name,
                model,
                "" if entry.name == LOCAL else _base_url(host, entry, vendor, format),
                format,
                position,
                key,
                entry.price,
                entry.context_window or (vendor.context_window if format == "ollama" else None),
                settings_of(entry),
                entry.timeout_seconds,
            )
        )
    return routes


def settings_of(entry: ProviderEntry) -> Settings:
    try:
        return settings_from({name: getattr(entry, name) for name in Settings.__struct_fields__})
    except UsageError as error:
        raise ConfigError(f'Provider "{entry.name}": {error}') from None


def _format(vendor: Vendor, model: str) -> WireFormat:
    matches = (f for prefix, f in vendor.formats_by_model.items() if model.startswith(prefix))
    return next(matches, vendor.format)


def _base_url(host: Host, entry: ProviderEntry, vendor: Vendor, format: WireFormat) -> str:
    from_variable = host.variable(vendor.host_variable) if vendor.host_variable else None
    url = (entry.base_url and host.expand(entry.base_url)) or from_variable or vendor.base_url
    if vendor.endpoint_variable:
        if not (url := url or host.variable(vendor.endpoint_variable)):
            raise MissingKeyError(
                f'{vendor.endpoint_variable} not set for provider "{entry.name}".'
            )
        url = url.rstrip("/").removesuffix("/openai")
        if url.count("/") == 2:  # it has no path
            url += "/openai/v1"
    if not url:
        raise ConfigError(
            f'Provider "{entry.name}" needs a baseUrl. Put this in .agentdb/config.json: '
            f'{{"providers": [{{"name": "{entry.name}", "model": "...", '
            '"baseUrl": "http://127.0.0.1:8080/v1"}]}'
        )
    try:
        if vendor.host_variable or format == "ollama":
            port = urlsplit(vendor.base_url or "").port or 11434
            url = server_url(url, port) + ("" if format == "ollama" else "/v1")
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            f'The address of provider "{entry.name}" is not an http:// or https:// URL: '
            f"{host.redactor.text(url)}"
        )
    if format == "anthropic" and not parts.path.strip("/"):
        return f"{url.rstrip('/')}/v1"  # Anthropic's SDKs take the address without it
    return url.rstrip("/")


def _key(host: Host, entry: ProviderEntry, vendor: Vendor) -> str | None:
    primary = (host.config.chain or choose_entries(host))[0]
    shares_primary = (entry.name, entry.base_url) == (primary.name, primary.base_url)
    redirected = bool(entry.base_url) and (entry.base_url or "").rstrip("/") != vendor.base_url
    redirected &= not (vendor.endpoint_variable and _AT_AZURE.match(entry.base_url or ""))
    variable = entry.api_key_env or (None if redirected else vendor.key_variable)
    key = (
        entry.api_key
        or (host.config.api_key if shares_primary else None)
        or (host.variable(variable) if variable else None)
        or ""
    ).strip()
    try:
        key = host.expand(key)
    except ConfigError as error:
        raise MissingKeyError(f'No key for provider "{entry.name}": {error}') from None
    if key and not (key.isascii() and key.isprintable()):
        raise ConfigError(
            f'The key for provider "{entry.name}" holds a line break or a character that is not '
            "ASCII. Copy it again."
        )
    if key or not (vendor.key_page or entry.api_key_env):
        return key or None
    if variable is None:
        raise MissingKeyError(
            f'No key for provider "{entry.name}" at its own baseUrl. {vendor.key_variable} is sent '
            f'there only if the entry has "apiKeyEnv": "{vendor.key_variable}".'
        )
    where = f" Get a key at {vendor.key_page}" if vendor.key_page else ""
    raise MissingKeyError(f'{variable} not set for provider "{entry.name}".{where}')
