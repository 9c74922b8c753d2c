"""Write a run's finding, work log and sources to a folder."""

import json
import os
import shutil
from pathlib import Path

from agentdb.base.files import write_atomically
from agentdb.base.records import Json
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.runs.record import load_record


def staged(journal: Journal, host: Host, run_id: str) -> dict[str, Json]:
    """The run's finding, worklog and provenance."""
    record = load_record(journal, run_id)
    if record.status != "completed":
        raise UsageError(f"Run {run_id} is {record.status}, so it has no finding.")
    parts = {}
    for kind in ("finding", "worklog", "provenance"):
        if (entry := record.last(kind)) is None or entry.body is None:
            raise UsageError(f"The {kind} of run {run_id} has been removed from this file.")
        parts[kind] = {"run_id": run_id, "agent": record.agent, **entry.body}
    return dict(host.redactor.value(parts))  # today's rules may be stricter than the run's were


def export_run(journal: Journal, host: Host, run_id: str, folder: Path) -> list[Path]:
    """A new folder appears whole. In one that exists, each file is replaced whole."""
    import yaml

    parts = staged(journal, host, run_id)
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
    return [folder / name for name in texts]
