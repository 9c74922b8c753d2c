import json

import pytest
from support import assert_sound, column
from support.server import Cut, Raw, Say, call, events, fail

from agentdb.wire.chat import ChatStream
from agentdb.wire.faults import classify
from agentdb.wire.streams import EventReader

FORMATS = ["chat", "responses", "anthropic", "ollama"]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def chat_calls(*deltas):
    chunks = ({"choices": [{"delta": {"tool_calls": [delta]}}]} for delta in deltas)
    return events(*chunks, {"choices": [{"finish_reason": "stop"}]})


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_streams_calls_tools_and_counts(format, open_db, server, heard):
    server.script(
        Say(
            calls=[("add", {"a": 1, "b": 2}), ("add", {"a": 30, "b": 40})],
            thinking="private thought",
        ),
        Say(["Three \u2028and ", "seventy."], usage=(150, 7)),
    )
    db = open_db(server.entry(format=format, price={"input": 1, "output": 10}))
    run = db.run("Add them", tools=[add])
    assert (run.answer, run.input_tokens, run.output_tokens) == (
        "Three \u2028and seventy.",
        250,
        27,
    )
    assert run.cost_usd == pytest.approx(520e-6)
    assert len(heard.pieces) > 1
    assert column(db, "SELECT result FROM tool_calls") == ["3", "70"]
    assert "private thought" in server.seen[1].text and '"70"' in server.seen[1].text
    assert_sound(db)


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_failover_amid_tools_maps_ids_and_drops_reasoning(first, second, open_db, servers):
    primary, fallback = servers(), servers()
    odd_id = "functions.add:0" + "x" * 130
    primary.script(
        Say(calls=[("add", {"a": 1, "b": 2}, odd_id)], thinking="private thought"), fail(401)
    )
    fallback.script("Three.")
    db = open_db(primary.entry(format=first), fallback.entry(format=second, model="other"))
    assert db.run("Add", tools=[add]).answer == "Three."
    (request,) = fallback.seen
    assert "private thought" not in request.text and odd_id not in request.text
    assert request.text.count("call_unnamed_0" if first == "ollama" else "call_mapped_0") == 2


@pytest.mark.parametrize("error", [None, {"type": "error", "error": {"type": "overloaded_error"}}])
@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_that_breaks_is_a_failure_and_its_text_is_dropped(
    format, error, open_db, servers, heard
):
    primary, fallback = servers(), servers()
    primary.respond = lambda _: Cut(Say("half of an "), error)
    fallback.script("A whole answer.")
    db = open_db(primary.entry(format=format), fallback.entry())
    assert db.run("Go").answer == "A whole answer."
    assert "half of an" not in fallback.seen[0].text
    assert "custom-local failed, falling back to custom-local: outage" in heard
    assert column(db, "SELECT estimated FROM model_attempts") == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "ids_and_indexes",
    [
        [{"id": "a", "index": 0}, {"id": "b", "index": 0}],
        [{"index": 0}, {"index": 0}],
        [{"id": "", "index": 0}, {"id": "", "index": 1}],
        [{"id": "same", "index": 0}, {"id": "same", "index": 1}],
        [{}, {}],
    ],
)
def test_two_calls_stay_two_whatever_their_ids(ids_and_indexes, db, server):
    deltas = [
        fields | {"function": {"name": "add", "arguments": json.dumps({"a": n, "b": n})}}
        for n, fields in enumerate(ids_and_indexes, 1)
    ]
    server.script(chat_calls(*deltas), "ok")
    db.run("Add", tools=[add])
    assert server.seen[1].results == ["2", "4"]
    assert len({m["tool_call_id"] for m in server.seen[1].body["messages"][-2:]}) == 2


@pytest.mark.parametrize(
    "arguments", [{}, {"arguments": None}, {"arguments": ""}, {"arguments": "null"}]
)
def test_missing_arguments_are_an_empty_object(arguments, db, server):
    server.script(chat_calls({"id": "a", "function": {"name": "list_files", **arguments}}), "ok")
    db.run("List")
    assert column(db, "SELECT status FROM tool_calls") == ["ok"]


def test_cached_tokens_count_once_and_cost_the_same_streamed_or_not(open_db, server):
    usage = {
        "input_tokens": 10,
        "cache_read_input_tokens": 1000,
        "cache_creation_input_tokens": 200,
        "output_tokens": 50,
    }
    text = {"type": "text", "text": "hi"}
    server.script(
        Raw(json.dumps({"type": "message", "content": [text], "usage": usage}, indent=2)),
        events(
            {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
            {"type": "content_block_start", "index": 0, "content_block": text},
            {"type": "message_delta", "delta": {}, "usage": usage},
            {"type": "message_stop"},
        ),
    )
    db = open_db(server.entry("anthropic", model="claude-sonnet-5", apiKey="k"))
    for run in (db.run("Go"), db.run("Go")):
        assert (run.input_tokens, run.output_tokens) == (1210, 50)
        assert run.cost_usd == pytest.approx((10 * 2 + 1000 * 0.2 + 200 * 2.5 + 50 * 10) / 1e6)


def test_anthropic_gets_a_stable_prefix_with_cache_marks(open_db, server):
    server.script(call("add", a=1, b=2), call("add", a=3, b=4), "done")
    open_db(server.entry("anthropic", apiKey="the-key", baseUrl=server.origin)).run(
        "Add", tools=[add]
    )
    first, _, last = server.seen
    assert (last.path, last.headers["x-api-key"]) == ("/v1/messages", "the-key")
    assert (first.body["system"], first.body["tools"]) == (last.body["system"], last.body["tools"])
    assert last.text.count("cache_control") == 2
    assert "cache_control" in last.body["messages"][-1]["content"][-1]
    assert "temperature" not in last.body


def test_the_providers_own_cost_wins_and_opencode_gets_a_session(open_db, server):
    reply = {
        "choices": [{"delta": {"content": "hi"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 9},
    }
    server.respond = lambda _: Raw(
        f'data: {json.dumps(reply)}\n\ndata: [DONE]\n\ndata: {{"choices":[],"cost":"0.25"}}'
    )
    db = open_db(server.entry("opencode-go", apiKey="k", price={"input": 1, "output": 1}))
    assert [db.run("Go", conversation="caf\u00e9\n1").cost_usd for _ in range(2)] == [0.25, 0.25]
    assert len({request.headers["x-opencode-session"] for request in server.seen}) == 1


def test_signed_reasoning_goes_back_to_its_model_in_one_piece(db, server):
    details = [
        {"type": "reasoning.text", "index": 0, **part}
        for part in ({"text": "a"}, {"text": "b"}, {"signature": "s"})
    ]
    used = {"id": "1", "function": {"name": "list_files"}, "extra_content": {"google": "signed"}}
    chunks = [{"choices": [{"delta": {"reasoning_details": [detail]}}]} for detail in details]
    server.script(
        events(*chunks, {"choices": [{"delta": {"tool_calls": [used]}, "finish_reason": "stop"}]}),
        "ok",
    )
    db.run("Go")
    echoed = server.seen[1].body["messages"][2]
    assert echoed["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}
    ]
    assert echoed["tool_calls"][0]["extra_content"] == {"google": "signed"}


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("chat", {"choices": [{"message": {"refusal": "No."}}], "usage": {"prompt_tokens": 1000}}),
        (
            "chat",
            {"choices": [{"finish_reason": "content_filter"}], "usage": {"prompt_tokens": 1000}},
        ),
        (
            "anthropic",
            {
                "type": "message",
                "content": [],
                "stop_reason": "refusal",
                "usage": {"input_tokens": 1000},
            },
        ),
        (
            "responses",
            {
                "output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}],
                "usage": {"input_tokens": 1000},
            },
        ),
    ],
)
def test_a_refusal_stops_the_run_and_its_cost_is_kept(format, body, open_db, servers):
    primary, fallback = servers(), servers()
    primary.script(Raw(body))
    run = open_db(
        primary.entry(format=format, price={"input": 1, "output": 1}), fallback.entry()
    ).run("Go")
    assert (run.status, run.cost_usd, fallback.seen) == ("failed", 0.001, [])
    assert "refusal" in run.error


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"code": "rate_limit_exceeded"}, "rate_limit"),
        (429, {"type": "insufficient_quota"}, "no_credit"),
        (429, {"code": "project_spend_limit_exceeded"}, "no_credit"),
        (
            429,
            {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
            "no_credit",
        ),
        (400, {"message": "Your credit balance is too low"}, "no_credit"),
        (401, {"type": "CreditsError"}, "no_credit"),
        (402, {"code": 402}, "no_credit"),
        (429, {"type": "GoUsageLimitError"}, "quota"),
        (529, {"type": "overloaded_error"}, "outage"),
        (498, "flex tier is full", "outage"),
        (401, {"type": "authentication_error"}, "auth"),
        (403, {"type": "RegionError"}, "forbidden"),
        (401, {"type": "ModelError"}, "no_such_model"),
        (400, {"code": "model_decommissioned"}, "no_such_model"),
        (404, "model 'x' not found", "no_such_model"),
        (200, "Unexpected endpoint or method. (POST /chat/completions)", "no_such_model"),
        (400, {"message": "prompt is too long: 9 tokens > 8"}, "context"),
        (400, {"code": 400, "type": "exceed_context_size_error"}, "context"),
        (413, {"code": "rate_limit_exceeded"}, "too_large"),
        (
            403,
            {"message": "Your chosen model requires moderation and your input was flagged"},
            "refusal",
        ),
        (400, "registry/x does not support tools", "no_tools"),
        (200, {"code": 429, "message": "slow down"}, "rate_limit"),
        (422, {"code": None, "message": "bad field"}, "invalid"),
    ],
)
def test_errors_are_classed_by_body_then_status(status, error, kind):
    assert classify({"error": error}, status).kind == kind


def test_retry_after_is_read_in_every_form():
    def wait(**headers):
        return classify("", 429, {k.replace("_", "-"): v for k, v in headers.items()}).retry_after

    assert [wait(retry_after_ms="1500", retry_after="9"), wait(retry_after="0.5")] == [1.5, 0.5]
    assert [wait(), wait(retry_after="soon"), wait(retry_after="nan")] == [None] * 3
    assert wait(retry_after="Wed, 21 Oct 2015 07:28:00 GMT") == 0
    assert classify("", 402, {"retry-after": "1"}).kind == "rate_limit"
    assert str(classify("<html><b>Bad</b> gateway</html>", 502)) == "HTTP 502: Bad gateway"


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
@pytest.mark.parametrize(
    ("body", "found"),
    [
        (b": wait\r\n\r\nevent: e\r\ndata: a\r\ndata:b\r\n\r\ndata: c", [b"a\nb", b"c"]),
        (b"\xef\xbb\xbfdata: a\r\rdata: b\r", [b"a", b"b"]),
        ("data: a\u2028b\n\n".encode(), ["a\u2028b".encode()]),
        (b': wait\n\n{"error": 1}', [b'{"error": 1}']),
        (b'{"a": 1}\n\n{"a": \n{"a": 3}', [b'{"a": 1}', b'{"a":', b'{"a": 3}']),
        (b'\n {\n"a": [\n\n{"b": 1}\n]}', [b'{\n"a": [\n\n{"b": 1}\n]}']),
    ],
)
def test_events_are_found_however_their_bytes_are_cut(body, found, size):
    reader = EventReader()
    chunks = (body[start : start + size] for start in range(0, len(body), size))
    frames = [*(frame for chunk in chunks for frame in reader.feed(chunk)), *reader.close()]
    assert [frame.data for frame in frames] == found


def assembled(*choices):
    stream = ChatStream()
    stream.feed(events(*({"choices": [choice]} for choice in choices)).body.encode())
    return stream


def test_text_that_comes_both_as_strings_and_as_blocks_is_all_kept():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    contents = ["", [thought], [{"type": "text", "text": "One"}], " two"]
    stream = assembled(*({"delta": {"content": c}} for c in contents), {"finish_reason": "stop"})
    content = stream.whole()["choices"][0]["message"]["content"]
    assert content == [thought, {"type": "text", "text": "One two"}]


def test_encrypted_blocks_and_repeated_signatures_are_not_joined():
    blocks = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "ab"]
    used = {"id": "1", "function": {"name": "f"}, "extra_content": {"google": "signed"}}
    stream = assembled(
        *({"delta": {"reasoning_details": [b], "tool_calls": [used]}} for b in blocks)
    )
    message = stream.whole()["choices"][0]["message"]
    assert message["reasoning_details"] == blocks
    assert message["tool_calls"] == [used | {"type": "function"}]


def test_a_bad_ending_stands_and_a_repeat_of_the_whole_message_adds_nothing():
    stream = assembled(
        {"delta": {"content": "One"}, "finish_reason": "length"},
        {"delta": {}, "message": {"content": "One"}, "finish_reason": "stop"},
    )
    assert (stream.read().text, stream.read().stop) == ("One", "length")


def test_anthropics_reply_is_complete_once_it_has_its_stop_reason(open_db, server):
    server.script(
        events(
            {
                "type": "content_block_start",
                "index": 0,
                "content_block": {"type": "text", "text": "hi"},
            },
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        )
    )
    assert open_db(server.entry(format="anthropic")).run("Go").answer == "hi"
