"""Write a run's finding, work log and sources to a folder."""

import json
import os
import shutil
from pathlib import Path

from agentdb.base.files import write_atomically
from agentdb.base.records import Json, as_json
from agentdb.errors import UsageError
from agentdb.export.copies import note_copies
from agentdb.journal import Journal
from agentdb.journal.kinds.entry import kind_of
from agentdb.journal.kinds.runs import FindingEntry, ProvenanceEntry, WorkLogEntry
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
