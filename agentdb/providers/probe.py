"""Ask a provider for its list of models: that tests the address, the key and the name for free."""

from contextlib import suppress
from difflib import SequenceMatcher

import httpx

from agentdb.base.http import client_for
from agentdb.providers.transport import headers_for
from agentdb.providers.vendors import Route
from agentdb.wire.faults import classify

_NAMED = 40


def probe(route: Route) -> str | None:
    """What is wrong, and how to fix it; None if nothing is."""
    native = route.format == "ollama"
    for path in filter(None, (route.vendor.key_check_path, "/api/tags" if native else "/models")):
        url = route.base_url + path
        try:
            with client_for(url, timeout=10) as client:
                response = client.get(url, headers=headers_for(route))
        except httpx.HTTPError as error:
            return f"cannot reach {url} ({error}). Start the server, or correct baseUrl."
        # A gateway in front of the vendor may lack the path that tests a key.
        is_lacking = path == route.vendor.key_check_path and response.status_code == 404
        if not (response.is_success or is_lacking):
            kind = classify(response.text, response.status_code).kind
            culprit = "key" if kind in ("auth", "forbidden") else "baseUrl"
            return f"{url} answers {response.status_code}. Correct the {culprit}."
    try:
        listing = response.json()
        names = [
            str(m["name" if native else "id"]).removeprefix("models/")  # as Gemini lists them
            for m in listing["models" if native else "data"] or ()
        ]
    except (ValueError, LookupError, TypeError):
        return f"{url} gives no list of models. Correct baseUrl."
    # Listings add a tag or a date to the name that a request may use.
    lists_others = route.provider == "azure"  # models, and not the user's deployments
    if (
        lists_others
        or listing.get("has_more")
        or any(
            n == route.model or n.startswith((f"{route.model}:", f"{route.model}-2")) for n in names
        )
    ):
        return None
    names.sort(key=lambda name: -SequenceMatcher(None, name, route.model).ratio())
    more = f", and {len(names) - _NAMED:,} more at {url}" if len(names) > _NAMED else ""
    return (
        f"the server does not list that model. It has: {', '.join(names[:_NAMED]) or 'none'}{more}."
    )


def capabilities_in_ollama(route: Route) -> list[str] | None:
    """What the model can do, such as "tools" and "vision". None if the server does not say."""
    url = f"{route.base_url.removesuffix('/v1')}/api/show"
    with (
        suppress(httpx.HTTPError, ValueError, LookupError, TypeError),
        client_for(url, 10) as client,
    ):
        headers = headers_for(route)
        shown = client.post(url, json={"model": route.model}, headers=headers).json()
        return list(shown["capabilities"])
    return None
