"""Write a run's finding, work log and sources to a folder, or publish them to an endpoint."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import quote

from agentdb.base.files import write_atomically
from agentdb.base.records import Json, as_json
from agentdb.errors import ConfigError, PublishError, UsageError
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.journal.kinds.entry import kind_of
from agentdb.journal.kinds.runs import (
    FindingEntry,
    ProvenanceEntry,
    Publication,
    PublicationEntry,
    PublicationFacts,
    WorkLogEntry,
)
from agentdb.observe.copies import note_copies
from agentdb.runs.record import load_record


def conclusions_of(journal: Journal, run_id: str) -> dict[str, Json]:
    """The run's finding, worklog and provenance, redacted by today's rules."""
    record = load_record(journal, run_id)
    if record.status != "completed":
        raise UsageError(f"Run {run_id} is {record.status}, so it has no finding.")
    parts = {}
    for kind in (FindingEntry, WorkLogEntry, ProvenanceEntry):
        if (entry := record.last(kind)) is None or entry.body is None:
            raise UsageError(
                f"The {kind_of(kind)} of run {run_id} has been removed from this file."
            )
        body = as_json(journal.redacted(entry).body)
        parts[entry.kind] = {"run_id": run_id, "agent": record.agent, **body}
    return parts


def export_run(journal: Journal, run_id: str, folder: Path) -> list[Path]:
    """A new folder appears whole. In one that exists, each file is replaced whole."""
    import yaml

    parts = conclusions_of(journal, run_id)
    texts = {
        f"{kind}.yaml": yaml.safe_dump(parts[kind], sort_keys=False, allow_unicode=True, width=100)
        for kind in ("finding", "worklog")
    }
    texts["sources.json"] = (
        json.dumps(parts["provenance"]["sources"], indent=2, ensure_ascii=False) + "\n"
    )
    draft = (
        folder if folder.exists() else folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.tmp")
    )
    try:
        draft.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            write_atomically(draft / name, text.encode())
        if draft != folder:
            draft.rename(folder)
    except OSError as error:
        if draft != folder:
            shutil.rmtree(draft, ignore_errors=True)
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from error
    note_copies(journal, files := [folder / name for name in texts])
    return files


def publish_run(journal: Journal, host: Host, run_id: str) -> Json:
    """Send the finding to the configured endpoint, by the contract in docs/run-an-agent.md.

    Each stage is recorded, and the server gets an idempotency key, so a retry is safe.
    """
    import httpx

    from agentdb.base.http import client_for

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
