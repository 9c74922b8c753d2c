"""Send a run that has ended to wherever the host's config says. No exporter can fail a run."""

from collections.abc import Callable

from agentdb.export.ndjson import append_runs
from agentdb.host import Host
from agentdb.host.extras import require_extra
from agentdb.journal import Journal
from agentdb.runs.record import RunRecord, family_of


def export_ended(journal: Journal, host: Host, record: RunRecord) -> None:
    """A child run goes out with its outermost run."""
    settings, dsn = host.config.observability, host.config.sentry.dsn
    if record.facts.parent_run:
        return

    def ndjson() -> None:
        append_runs(
            journal, host, family_of(journal, record.id), host.path(str(settings.trace_path))
        )

    def otel() -> None:
        require_extra("otel")
        from agentdb.export.otel import send_spans

        send_spans(journal, host, family_of(journal, record.id))

    def sentry() -> None:
        require_extra("sentry")
        from agentdb.export.sentry import send_failures

        send_failures(journal, host, family_of(journal, record.id))

    exporters: list[tuple[object, Callable[[], None]]] = [
        (settings.trace_path, ndjson),
        (settings.otel, otel),
        (dsn, sentry),
    ]
    for configured, export in exporters:
        try:
            if configured:
                export()
        except Exception as error:  # the SDKs raise what they like
            host.notice_once(host.redactor.text(f"The {export.__name__} export failed: {error}"))
