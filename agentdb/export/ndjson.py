"""Append runs to a file as JSON lines: each envelope, and then its events."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from agentdb.base.files import sync
from agentdb.base.records import Json
from agentdb.base.system import fcntl
from agentdb.errors import StoreError
from agentdb.export.envelope import Exported, envelope_of, events_of
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.runs.trace import facts_as_json


def append_runs(journal: Journal, host: Host, run_ids: Iterable[str], path: Path) -> None:
    """When this returns, the lines are on the disk."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            if fcntl:
                fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.write(b"\n")  # a killed writer left half a line
            for run_id in run_ids:
                lines = [{"type": "run", **envelope_of(journal, host, run_id)}]
                lines += map(_line_of, events_of(journal, run_id))
                file.write(msgspec.json.Encoder().encode_lines(lines))
        sync(path)
        sync(path.parent)
    except OSError as error:
        raise StoreError(f"Cannot write to {path}: {error.strerror}.") from error


def _line_of(event: Exported) -> Json:
    columns = ("run_id", "step", "kind", "name", "status", "recorded_at")
    return {
        "type": "event",
        "id": event.id,
        "parent_id": event.parent_id,
        **{name: getattr(event.entry, name) for name in columns},
        "facts": facts_as_json(event.entry),
        "body": event.entry.body,
    }
