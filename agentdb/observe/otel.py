"""A family of runs as one OTLP trace, named by OpenTelemetry's conventions for generative AI."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from datetime import datetime

import msgspec
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    get_current_span,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.re import parse_env_headers

from agentdb.base.records import Completion, Json, Message
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.kinds.steps import ModelEntry, StepFacts, ToolEntry
from agentdb.observe.envelope import ExportedEvent, envelope_of, events_of
from agentdb.runs.messages import prompt_of

_TIMEOUT_SECONDS = 3
_BATCH_CHARS = 2_000_000  # each call's span has its whole prompt, and collectors limit a request
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_SCOPE = InstrumentationScope("agentdb")


def send_spans(journal: Journal, host: Host, run_ids: list[str]) -> None:
    """Ids follow from the runs' own, so sending again makes no second trace."""
    settings = host.config.observability.otel
    assert settings
    resource = Resource.create({"service.name": host.variable("OTEL_SERVICE_NAME") or "agentdb"})

    caller = _callers_span(host)
    trace_id = caller.trace_id if caller else _number(run_ids[0], 16)

    def context(name: str) -> SpanContext:
        return SpanContext(trace_id, _number(name, 8), False, TraceFlags(TraceFlags.SAMPLED))

    spans = (
        ReadableSpan(
            part["name"],
            context(part["id"]),
            context(part["parent_id"]) if part["parent_id"] else caller,
            resource,
            {
                key: value
                for key, value in (
                    part["attributes"] | (part["content"] if settings.capture_content else {})
                ).items()
                if value is not None
            },
            kind=SpanKind.CLIENT if part["name"].startswith("chat ") else SpanKind.INTERNAL,
            status=Status(
                StatusCode.ERROR if part["attributes"]["error.type"] else StatusCode.UNSET
            ),
            start_time=part["start"],
            end_time=part["end"],
            instrumentation_scope=_SCOPE,
        )
        for run_id in run_ids
        for part in _parts(journal, host, run_id, with_prompts=settings.capture_content)
    )
    logging.getLogger("opentelemetry").addHandler(logging.NullHandler())  # we report failure once
    exporter = OTLPSpanExporter(
        settings.endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces",
        headers=dict(
            parse_env_headers(host.variable(settings.headers_env or "") or "", liberal=True)
        ),
        timeout=_TIMEOUT_SECONDS,
    )
    try:
        for batch in _batches(spans):
            if exporter.export(batch) is not SpanExportResult.SUCCESS:
                raise ConnectionError(f"{settings.endpoint} did not take the spans")
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]


def _callers_span(host: Host) -> SpanContext | None:
    """The one that is open in this process, or else the one that started the process."""
    carrier = {"traceparent": host.variable("TRACEPARENT") or ""}
    spans = (get_current_span(), get_current_span(TraceContextTextMapPropagator().extract(carrier)))
    contexts = (span.get_span_context() for span in spans)
    return next((context for context in contexts if context.is_valid), None)


def _batches(spans: Iterable[ReadableSpan]) -> Iterator[list[ReadableSpan]]:
    batch: list[ReadableSpan] = []
    total = 0
    for span in spans:
        size = sum(len(str(value)) for value in (span.attributes or {}).values())
        if batch and total + size > _BATCH_CHARS:
            yield batch
            batch, total = [], 0
        batch.append(span)
        total += size
    yield batch


def _parts(journal: Journal, host: Host, run_id: str, *, with_prompts: bool) -> Iterator[Json]:
    run, opening = envelope_of(journal, host, run_id), journal.with_id(run_id, RunEntry)
    conversation = host.redactor.export(opening and opening.body and opening.body.conversation)
    yield {
        "name": f"invoke_agent {run['agent']}",
        "id": run_id,
        "parent_id": run["parent_id"],
        "start": _nanoseconds(run["started_at"]),
        "end": _nanoseconds(run["ended_at"] or run["started_at"]),
        "attributes": {
            # Usage is on the calls alone, since backends add it up over a trace.
            **_operation("invoke_agent", run["provider"], run["model"]),
            "gen_ai.agent.name": run["agent"],
            "gen_ai.conversation.id": conversation,
            "agentdb.run_id": run_id,
            "agentdb.correlation_id": run["correlation_id"],
            "error.type": "run_failed" if run["status"] == "failed" else None,
        },
        "content": {
            "gen_ai.input.messages": _messages(Message("user", run["input"] or "")),
            "gen_ai.output.messages": _messages(Message("assistant", run["output"] or ""), "stop"),
        },
    }
    for event in events_of(journal, run_id):
        facts = event.entry.facts
        if event.entry.step and isinstance(facts, StepFacts):  # step 0 takes no time
            part = _step(event, facts.duration_ms or 0)
            part["attributes"]["gen_ai.conversation.id"] = conversation
            if with_prompts and isinstance(event.entry, ModelEntry):
                part["content"] |= _prompt(journal, host, run_id, event.entry.step)
            yield part


def _prompt(journal: Journal, host: Host, run_id: str, step: int) -> Json:
    try:
        request = prompt_of(journal, run_id, step)
    except UsageError:  # some of its text has been removed
        return {}
    system = [{"type": "text", "content": host.redactor.export(request.system)}]
    messages = [_message(host.redactor.record(message)) for message in request.messages]
    return {
        "gen_ai.system_instructions": _json(system) if request.system else None,
        "gen_ai.input.messages": _json(messages),
    }


def _step(event: ExportedEvent, duration_ms: int) -> Json:
    entry, end = event.entry, _nanoseconds(event.entry.recorded_at)
    name, attributes, content = entry.kind, {}, {}
    if isinstance(entry, ModelEntry):
        name = f"chat {entry.name}"
        attributes = _operation("chat", entry.facts.provider, entry.name)
        attributes["agentdb.attempts"] = [f"{a.provider} {a.status}" for a in entry.facts.attempts]
        attributes |= {
            "agentdb.cost_usd": entry.facts.cost_usd,
            "gen_ai.usage.input_tokens": entry.facts.input_tokens,
            "gen_ai.usage.output_tokens": entry.facts.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": entry.facts.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": entry.facts.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": entry.facts.reasoning_tokens,
        }
        if reply := entry.body and entry.body.output.reply:
            reason = _finish_reason(entry, reply)
            attributes["gen_ai.response.finish_reasons"] = [reason]
            content = {"gen_ai.output.messages": _messages(reply.message, reason)}
    elif isinstance(entry, ToolEntry):
        name = f"execute_tool {entry.name or 'unknown'}"
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": entry.name}
        if step := entry.body:
            attributes["gen_ai.tool.call.id"] = step.input.id
            content = {
                "gen_ai.tool.call.arguments": _json(step.input.arguments),
                "gen_ai.tool.call.result": step.output.text,
            }
    attributes["error.type"] = entry.status if entry.status in ("error", "denied") else None
    return {
        "name": name,
        "id": event.id,
        "parent_id": event.parent_id,
        "attributes": attributes,
        "content": content,
        "start": end - duration_ms * 10**6,
        "end": end,
    }


def _operation(name: str, provider: str, model: str | None) -> Json:
    return {
        "gen_ai.operation.name": name,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": model,
    }


def _finish_reason(entry: ModelEntry, reply: Completion) -> str:
    if entry.status != "ok":
        return "error"
    return (
        "length" if reply.stop == "length" else "tool_call" if reply.message.tool_calls else "stop"
    )


def _messages(message: Message, finish_reason: str | None = None) -> str | None:
    written = _message(message) | ({"finish_reason": finish_reason} if finish_reason else {})
    return _json([written]) if written["parts"] else None


def _message(message: Message) -> Json:
    parts: list[Json] = [{"type": "text", "content": message.text}] if message.text else []
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": message.text}]
    parts += (
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    )
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _number(name: str, size: int) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:size])


def _nanoseconds(time: str) -> int:
    return round(datetime.fromisoformat(time).timestamp() * 1000) * 10**6
