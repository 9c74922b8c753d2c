"""Send a finding to the endpoint that the host's config names. docs/agents.md has the contract."""

from urllib.parse import quote

import httpx

from agentdb.base.http import client_for
from agentdb.base.records import Json
from agentdb.errors import ConfigError, PublishError
from agentdb.export.finding import conclusions_of
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import Publication, PublicationEntry, PublicationFacts


def publish_run(journal: Journal, host: Host, run_id: str) -> Json:
    """Each stage is recorded, and the server gets an idempotency key, so a retry is safe."""
    settings = host.config.publish
    if not (settings.enabled and settings.url and settings.url.startswith(("http://", "https://"))):
        raise ConfigError(
            'Publishing is off. To turn it on, add to the config: "publish": {"enabled": true, '
            '"url": "https://HOST/findings"}'
        )
    url, headers = settings.url.rstrip("/"), {"idempotency-key": run_id}
    if settings.api_key_env:
        if not (key := host.variable(settings.api_key_env)):
            raise ConfigError(f"{settings.api_key_env} not set for publish.apiKeyEnv.")
        headers["authorization"] = f"Bearer {key}"
    parts, endpoint = (
        conclusions_of(journal, run_id),
        PublicationFacts(host.redactor.fingerprint(url)),
    )
    earlier = (e for e in journal.of_run(run_id, PublicationEntry) if e.facts == endpoint)
    done = {entry.status: entry.body.id for entry in earlier if isinstance(entry.body, Publication)}

    def note(status: str, id: str) -> None:
        journal.append(
            PublicationEntry(run_id=run_id, status=status, facts=endpoint, body=Publication(id))
        )
        done[status] = id

    try:
        with client_for(url, timeout=30) as client:
            if "created" not in done:
                body = parts["finding"] | {
                    "sources": parts["provenance"]["sources"],
                    "status": "draft",
                }
                created = client.post(url, json=body, headers=headers)
                if created.status_code != 409:  # it exists already, and the body names it
                    created.raise_for_status()
                note("created", str(created.json()["id"]))
            id = done["created"]
            if "in_review" not in done:
                headers["idempotency-key"] += "-in_review"
                address = f"{url}/{quote(id, safe='')}"
                client.patch(
                    address, json={"status": "in_review"}, headers=headers
                ).raise_for_status()
                note("in_review", id)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        why = (
            str(error).partition("\n")[0]
            if isinstance(error, httpx.HTTPError)
            else 'no "id" came back'
        )
        raise PublishError(
            host.redactor.text(f"Publishing failed: {why}. It is safe to try again.")
        ) from error
    return {"run_id": run_id, "id": id, "status": "in_review"}
