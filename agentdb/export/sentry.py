"""Report failed runs to Sentry, through a client of our own that captures nothing by itself."""

import sentry_sdk

from agentdb.export.envelope import envelope_of
from agentdb.host import Host
from agentdb.journal import Journal

_TIMEOUT_SECONDS = 3
_TAGS = ("run_id", "agent", "provider", "model", "correlation_id")
_FIGURES = ("duration_ms", "input_tokens", "output_tokens", "cost_usd", "mode")


def send_failures(journal: Journal, host: Host, run_ids: list[str]) -> None:
    """The error goes out; the task and the steps do not."""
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
                    "tags": {name: run[name] for name in _TAGS if run[name]},
                    "contexts": {"run": {name: run[name] for name in _FIGURES}},
                }
            )
    finally:
        client.close(timeout=_TIMEOUT_SECONDS)
