"""Send a run that has ended to a file of JSON lines, OpenTelemetry or Sentry, as configured."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from agentdb.base.compat import fcntl
from agentdb.base.files import sync
from agentdb.base.records import Json
from agentdb.errors import StoreError
from agentdb.host import Host
from agentdb.host.extras import require_extra
from agentdb.journal import Journal
from agentdb.observe.envelope import ExportedEvent, envelope_of, events_of
from agentdb.runs.record import RunRecord, family_of
from agentdb.runs.trace import facts_as_json

_SENTRY_SECONDS = 3
_SENTRY_TAGS = ("run_id", "agent", "provider", "model", "correlation_id")
_SENTRY_FIGURES = ("duration_ms", "input_tokens", "output_tokens", "cost_usd", "mode")


def export_ended(journal: Journal, host: Host, record: RunRecord) -> None:
    """No exporter can fail a run. A child run goes out with its outermost run."""
    if record.facts.parent_run:
        return
    settings = host.config.observability
    for name, is_configured, export in (
        ("ndjson", settings.trace_path, _append_to_trace_file),
        ("otel", settings.otel, _send_spans),
        ("sentry", host.config.sentry.dsn, _send_failures),
    ):
        try:
            if is_configured:
                export(journal, host, family_of(journal, record.id))
        except Exception as error:  # the SDKs raise what they like
            host.notice_once(host.redactor.text(f"The {name} export failed: {error}"))


def _append_to_trace_file(journal: Journal, host: Host, run_ids: list[str]) -> None:
    append_runs(journal, host, run_ids, host.path(str(host.config.observability.trace_path)))


def _send_spans(journal: Journal, host: Host, run_ids: list[str]) -> None:
    require_extra("otel")
    from agentdb.observe.otel import send_spans

    send_spans(journal, host, run_ids)


def append_runs(journal: Journal, host: Host, run_ids: Iterable[str], path: Path) -> None:
    """Append each run's envelope and then its events as JSON lines, and sync them to the disk."""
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


def _line_of(event: ExportedEvent) -> Json:
    columns = ("run_id", "step", "kind", "name", "status", "recorded_at")
    return {
        "type": "event",
        "id": event.id,
        "parent_id": event.parent_id,
        **{name: getattr(event.entry, name) for name in columns},
        "facts": facts_as_json(event.entry),
        "body": event.entry.body,
    }


def _send_failures(journal: Journal, host: Host, run_ids: list[str]) -> None:
    """Report failed runs to Sentry. The error goes out; the task and the steps do not."""
    require_extra("sentry")
    import sentry_sdk

    runs = (envelope_of(journal, host, run_id) for run_id in run_ids)
    if not (failed := [run for run in runs if run["status"] == "failed"]):
        return
    client = sentry_sdk.Client(
        dsn=host.config.sentry.dsn,
        default_integrations=False,
        attach_stacktrace=False,  # it would carry the local variables, and so the task
        auto_session_tracking=False,
        send_client_reports=False,
    )
    try:
        for run in failed:
            client.capture_event(
                {
                    "level": "error",
                    "message": f"{run['agent']} failed: {run['error']}",
                    "tags": {name: run[name] for name in _SENTRY_TAGS if run[name]},
                    "contexts": {"run": {name: run[name] for name in _SENTRY_FIGURES}},
                }
            )
    finally:
        client.close(timeout=_SENTRY_SECONDS)
