import gzip
import json
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import cli, configure, write
from support.server import Raw, call, dead_url, events, fail

KEY = "sk-" + "Ab1" * 12


@pytest.fixture
def receiver(servers):
    started = servers()
    started.respond = lambda _: Raw("")
    return started


def delegate(server):
    server.script(call("delegate", agent="auditor", task="Check"), f"Saw {KEY}", "Done.")


def test_ndjson_holds_each_envelope_and_each_event_with_its_parent(server):
    configure(server.entry(), observability={"tracePath": "logs/traces.ndjson"})
    delegate(server)
    cli("run", f"Use {KEY}", "--correlation-id", "req-1", cwd=write("sub/a", "").parent)
    text = Path("logs/traces.ndjson").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    parent, child = (line for line in lines if line["type"] == "run")
    (tool,) = (line for line in lines if line.get("kind") == "tool")
    assert KEY not in text and (parent["output"], parent["input_tokens"]) == ("Done.", 200)
    assert parent["correlation_id"] == child["correlation_id"] == "req-1"
    assert child["parent_id"] == tool["id"] and tool["parent_id"] == f"{parent['run_id']}:2"
    ids = {line.get("id", line["run_id"]) for line in lines}
    assert {line["parent_id"] for line in lines} - ids == {None}


@pytest.mark.parametrize("content", [False, True])
def test_otlp_gets_a_tree_of_spans(content, open_db, server, receiver):
    delegate(server)
    otel = {"endpoint": receiver.origin, "captureContent": content}
    open_db(server.entry(), observability={"otel": otel}).run(f"Walruses, with {KEY}")
    (request,) = receiver.seen
    assert request.path == "/v1/traces" and KEY.encode() not in request.body
    assert (b"Walruses" in request.body) == content
    spans = (
        ExportTraceServiceRequest.FromString(request.body).resource_spans[0].scope_spans[0].spans
    )
    by_id = {span.span_id: span for span in spans}

    def path(span):
        return (
            [*path(by_id[span.parent_span_id]), span.name] if span.parent_span_id else [span.name]
        )

    assert len({span.trace_id for span in spans}) == 1 and len(by_id) == len(spans)
    assert max(map(path, spans), key=len)[:4] == [
        *("invoke_agent researcher", "chat m", "execute_tool delegate", "invoke_agent auditor")
    ]
    chat = {a.key: a.value for a in next(s for s in spans if s.name == "chat m").attributes}
    assert chat["gen_ai.usage.input_tokens"].int_value == 100
    assert chat["gen_ai.operation.name"].string_value == "chat"


def test_sentry_hears_of_failed_runs_only(open_db, server, receiver):
    db = open_db(server.entry(), sentry={"dsn": f"{receiver.origin.replace('//', '//public@')}/1"})
    server.script("Fine.", fail(400, f"bad request at https://api.test/?key={KEY}"))
    db.run("One")
    assert receiver.seen == []
    run = db.run("Walruses")
    (request,) = receiver.seen
    event = gzip.decompress(request.body).decode().splitlines()[-1]
    assert json.loads(event)["tags"]["run_id"] == run.id and "bad request" in event
    assert KEY not in event and "Walruses" not in event


def test_no_exporter_can_fail_a_run(open_db, heard):
    write("logs", "a file where the folder should be")
    settings = {"tracePath": "logs/t.ndjson", "otel": {"endpoint": dead_url()}}
    assert open_db(observability=settings).run("Go").status == "completed"
    assert "ndjson export failed" in heard and "otel export failed" in heard


def test_spans_follow_the_conventions_for_messages_caches_and_conversations(
    open_db, server, receiver
):
    usage = {"prompt_tokens": 90, "prompt_tokens_details": {"cached_tokens": 64}}
    ending = {"choices": [{"delta": {"content": "Done."}, "finish_reason": "stop"}], "usage": usage}
    server.script(call("list_files"), events(ending))
    otel = {"endpoint": receiver.origin, "captureContent": True}
    open_db(server.entry(), observability={"otel": otel}).run("Go", conversation="talk")
    sent = ExportTraceServiceRequest.FromString(receiver.seen[0].body)
    spans = sent.resource_spans[0].scope_spans[0].spans
    first, last = ({a.key: a.value for a in s.attributes} for s in spans if s.name == "chat m")
    (calling,), (answer,) = (
        json.loads(span["gen_ai.output.messages"].string_value) for span in (first, last)
    )
    assert (calling["finish_reason"], calling["parts"][0]["name"]) == ("tool_call", "list_files")
    assert (answer["finish_reason"], answer["parts"][0]["content"]) == ("stop", "Done.")
    assert last["gen_ai.usage.cache_read.input_tokens"].int_value == 64
    assert last["gen_ai.conversation.id"].string_value == "talk"


def spans_in(receiver):
    sent = (ExportTraceServiceRequest.FromString(request.body) for request in receiver.seen)
    return [span for each in sent for span in each.resource_spans[0].scope_spans[0].spans]


def test_each_call_has_its_prompt_and_usage_is_counted_once(open_db, server, receiver, monkeypatch):
    monkeypatch.setattr("agentdb.observe.otel._BATCH_CHARS", 100)
    server.script(call("list_files"), "Done.")
    otel = {"endpoint": receiver.origin, "captureContent": True}
    open_db(server.entry("xai", apiKey="k"), observability={"otel": otel}).run(f"Go with {KEY}")
    assert len(receiver.seen) > 1 and all(KEY.encode() not in r.body for r in receiver.seen)
    spans = [{a.key: a.value for a in span.attributes} for span in spans_in(receiver)]
    calls = [span for span in spans if "gen_ai.usage.input_tokens" in span]
    assert [span["gen_ai.usage.input_tokens"].int_value for span in calls] == [100, 100]
    assert calls[1]["gen_ai.provider.name"].string_value == "x_ai"
    assert json.loads(calls[1]["gen_ai.system_instructions"].string_value)[0]["content"]
    messages = json.loads(calls[1]["gen_ai.input.messages"].string_value)
    assert [m["parts"][0]["type"] for m in messages] == ["text", "tool_call", "tool_call_response"]


@pytest.mark.parametrize("way", ["run", "stream", "variable"])
def test_a_run_joins_its_callers_trace(way, open_db, server, receiver, monkeypatch):
    server.script("Done.")
    if way == "variable":
        monkeypatch.setenv("TRACEPARENT", f"00-{7:032x}-{9:016x}-01")
    db = open_db(server.entry(), observability={"otel": {"endpoint": receiver.origin}})
    caller = trace.NonRecordingSpan(trace.SpanContext(7, 9, is_remote=False))
    with trace.use_span(trace.INVALID_SPAN if way == "variable" else caller):
        list(db.stream("Go")) if way == "stream" else db.run("Go")
    spans = spans_in(receiver)
    assert {int.from_bytes(span.trace_id) for span in spans} == {7}
    assert int.from_bytes(spans[0].parent_span_id) == 9
