"""What passes through the relay, what the file keeps of it, and what a replay serves."""

import base64
import gzip
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from support import bytes_on_disk, column
from support.history import PRICE
from support.media import png
from support.recording import KEY, SECRET, aim_at, chat, completion, post
from support.server import Cut, Raw, Say, Stalling, events, fail

import agentdb
from agentdb.errors import MismatchError, NotFoundError, UsageError
from agentdb.wire.formats import FORMATS


def ask(recording, text, **fields):
    response = post(recording, chat(text, **fields))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def sdk(recording, **options):
    return openai.OpenAI(base_url=recording.openai_base_url, **options)


def read_by_its_sdk(recording, exchange, stream):
    """All that the vendor's own SDK makes of a reply."""
    request = {k: v for k, v in exchange["request"].items() if not k.startswith("stream")}
    is_anthropic = "/messages" in exchange["url"]
    client = sdk(recording, max_retries=0)
    if is_anthropic:
        url = recording.anthropic_base_url
        client = anthropic.Anthropic(base_url=url, max_retries=0, timeout=60)
    api = client.chat.completions if "/chat/" in exchange["url"] else None
    api = api or (client.messages if is_anthropic else client.responses)
    names = ("model", "messages", "input", "max_tokens")
    named = {name: request.pop(name) for name in names if name in request}
    with client:
        try:
            if not stream:
                return api.create(**named, extra_body=request).to_dict(warnings=False)
            if "/chat/" in exchange["url"]:
                chunks = list(api.create(**named, stream=True, extra_body=request))
                deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
                calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
                texts = (delta.content for delta in deltas), (call.arguments for call in calls)
                return ["".join(filter(None, some)) for some in texts]
            with api.stream(**named, extra_body=request) as events:
                final = events.get_final_message() if is_anthropic else events.get_final_response()
                return final.to_dict(warnings=False)
        except (openai.APIError, anthropic.APIError) as error:
            return type(error), error.body


def test_real_vendors_replies_replay_as_their_sdks_first_read_them(data, db, server):
    files = sorted((data / "recordings").glob("*.json"))
    exchanges = [each for file in files for each in json.loads(file.read_text())["exchanges"]]
    for exchange in exchanges:
        body, is_stream = exchange["body"].encode(), "event-stream" in exchange["content_type"]
        pieces = (body[start : start + 61] for start in range(0, len(body), 61))
        server.script(Raw(pieces, exchange["status"], {"content-type": exchange["content_type"]}))
        with db.record() as recording:
            live = read_by_its_sdk(recording, exchange, is_stream)
        with db.record(replay=recording.run_id) as recording:
            assert read_by_its_sdk(recording, exchange, is_stream) == live, exchange["url"]
        with db.record(replay=recording.run_id) as recording:  # in the other form
            other = read_by_its_sdk(recording, exchange, not is_stream)
        assert isinstance(other, tuple) == isinstance(live, tuple)
        assert db.prompt(recording.run_id, 1).messages
    assert len(exchanges) > 20 and b"[redacted" not in bytes_on_disk()
    assert set(column(db, "SELECT estimated FROM model_calls WHERE status = 'ok'")) == {0}


@pytest.mark.parametrize(
    ("api", "path"),
    [
        ("chat", "/chat/completions"),
        ("responses", "/responses"),
        ("anthropic", "/v1/messages"),
        ("ollama", "/api/chat"),
    ],
)
def test_a_key_that_a_stream_splits_is_redacted_and_bytes_pass_unchanged(api, path, db, server):
    server.respond = lambda _: Say(["Use ", SECRET[:9], SECRET[9:], " now"], [("f", {"a": 1})])
    body = chat("Hi", stream=True)
    direct = httpx.post(server.origin + path, json=body, trust_env=False).content
    with db.record() as recording:
        base = getattr(recording, f"{api}_base_url", None)
        assert post(recording, body, path, base).content == direct
    assert server.seen[-1].headers["authorization"] == f"Bearer {KEY}"
    assert not any(text.lower().encode() in bytes_on_disk() for text in (SECRET[9:], KEY))
    assert db.result("last").answer == f"Use {SECRET} now"
    assert db.trace("last").events[1].detail == "calls f"
    with db.record(replay="last") as recording:
        stream = FORMATS[api].stream()
        stream.feed(
            post(recording, body, path, getattr(recording, f"{api}_base_url", None)).content
        )
    assert stream.has_ended and " now" in str(stream.whole())


def test_pieces_arrive_at_once_and_the_end_only_after_the_commit(db, server):
    got_first = threading.Event()

    def pieces():
        yield 'data: {"choices": [{"delta": {"content": "One"}}]}\n\n'
        assert got_first.wait(10)
        yield 'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'
        threading.Event().wait(0.3)
        yield "data: [DONE]\n\n"

    server.script(Raw(pieces()))
    with db.record() as recording, sdk(recording) as client:
        for chunk in client.chat.completions.create(**chat("Hi"), stream=True):
            got_first.set()
            committed = column(db, "SELECT reply FROM model_calls")
            assert committed == (["One"] if chunk.choices[0].finish_reason else [])
    assert column(db, "SELECT estimated FROM model_calls") == [1]


@pytest.mark.parametrize("seed", range(3))
def test_twenty_calls_at_once_replay_in_any_order(seed, db, server):
    numbers, together = iter(range(20)), threading.Barrier(20)

    def respond(request):
        together.wait(30)
        return completion(f"{request.body['messages'][0]['content']} {next(numbers)}")

    def ask_all(recording):
        random.Random(seed).shuffle(questions)
        with ThreadPoolExecutor(20) as pool:
            return sorted(pool.map(lambda text: ask(recording, text), questions))

    server.respond, questions = respond, [f"Q{n % 7}" for n in range(20)]
    with db.record() as recording:
        answers = ask_all(recording)
    with db.record(replay="last") as recording:
        assert ask_all(recording) == answers
    assert len(server.seen) == len(set(answers)) == 20


@pytest.mark.parametrize("seed", range(6))
def test_any_requests_are_rebuilt_exactly_and_the_file_grows_linearly(seed, db, server):
    chance, histories, sent = random.Random(seed), [[], []], []
    texts = ["ok", "$step", "A sentence that is long enough to be referred to. " * 3]
    server.respond = lambda _: completion(chance.choice(texts))
    with db.record() as recording, httpx.Client(trust_env=False) as client:
        for turn in range(80):
            history = chance.choice(histories)
            history.append({"role": "user", "content": chance.choice(texts), "$step": turn % 2})
            system = {"role": "system", "content": f"Turn {turn}" if seed % 2 else "Help"}
            sent.append({"model": "m", "messages": [system, *history[-(8 if seed > 3 else 999) :]]})
            url = f"{recording.openai_base_url}/chat/completions"
            history.append(client.post(url, json=sent[-1]).json()["choices"][0]["message"])
    for step in (1, 40, 80):
        shown = [message.text for message in db.prompt("last", step).messages]
        assert shown == [message["content"] for message in sent[step - 1]["messages"][1:]]
    with db.record(replay="last") as recording, httpx.Client(trust_env=False) as client:
        for body in reversed(sent):
            url = f"{recording.openai_base_url}/chat/completions"
            assert client.post(url, json=body).status_code == 200
    sizes = column(db, "SELECT length(body) FROM payloads JOIN model_calls ON seq = entry")
    assert sum(sizes[60:]) < 1.5 * sum(sizes[10:30])


def test_a_client_that_hangs_up_stops_the_upstream_and_is_recorded_so(db, server):
    def read_two(recording):
        with (
            sdk(recording) as client,
            client.chat.completions.create(**chat("Hi"), stream=True) as s,
        ):
            texts = (text for chunk in s if (text := chunk.choices[0].delta.content))
            return [next(texts), next(texts)]

    server.script(Raw(stalling := Stalling("One ", "two ", SECRET[:20])))
    with db.record() as recording:
        assert read_two(recording) == ["One ", "two "] and stalling.hung_up.wait(10)
    assert db.sql("SELECT status, estimated FROM model_calls") == [
        {"status": "interrupted", "estimated": 1}
    ]
    assert "hung up" in db.trace("last").events[1].detail
    assert SECRET[4:20].lower().encode() not in bytes_on_disk()
    with db.record(replay="last") as recording:
        assert read_two(recording) == ["One ", "two "]


def breaking():
    yield 'data: {"choices": [{"delta": {"content": "One"}}]}\n\n'
    raise RuntimeError("This closes the connection.")


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (lambda: Raw(breaking()), "broke off"),
        (lambda: Cut(Say("One")), "ended its stream"),
        (lambda: Cut(Say("One"), {"error": {"message": "Overloaded"}}), "Overloaded"),
    ],
)
def test_an_upstream_that_breaks_off_does_so_again_in_a_replay(reply, said, db, server):
    def read(recording):
        texts = []
        try:
            with sdk(recording) as client:
                for chunk in client.chat.completions.create(**chat("Hi"), stream=True):
                    texts.append(chunk.choices[0].delta.content or "")
        except Exception as error:
            texts.append(type(error).__name__)
        return "".join(texts)

    server.script(reply())
    with db.record() as recording:
        live = read(recording)
    assert live.startswith("One") and said in column(db, "SELECT error FROM model_attempts")[0]
    with db.record(replay="last") as recording:
        assert read(recording) == live


def test_errors_and_retry_headers_pass_and_an_echoed_key_is_not_kept(db, server):
    key = "a-key-that-no-rule-knows"
    server.script(fail(429, f"Slow down, {key}", {"retry-after-ms": "7"}), completion("Yes"))
    for options in ({}, {"replay": "last"}):
        with db.record(**options) as recording, sdk(recording, api_key=key) as client:
            assert client.chat.completions.create(**chat("Hi")).choices[0].message.content == "Yes"
    assert column(db, "SELECT status FROM model_attempts") == ["rate_limit", "ok"]
    assert key.encode() not in bytes_on_disk()
    server.script(Raw("<h1>Down</h1>", 503, {"retry-after": "9"}))
    with db.record() as recording:
        response = post(recording, chat("Hi"))
    assert (response.status_code, response.headers["retry-after"]) == (503, "9")
    with db.record(replay="last") as recording:
        assert post(recording, chat("Hi")).text == response.text == "<h1>Down</h1>"


def test_an_upstream_that_is_not_there_is_named(db, monkeypatch, heard):
    aim_at(monkeypatch)
    with db.record() as recording:
        assert (
            post(recording, chat("Hi")).status_code == post(recording, {}, "/x").status_code == 502
        )
    assert "Cannot connect to http://127.0.0.1" in heard


def test_the_relay_takes_only_its_own_path_and_requests_of_a_bounded_size(open_db, server):
    db = open_db(limits={"requestBytes": 2000, "replyBytes": 2000})
    server.script(completion("Yes"), completion("x" * 3000))
    with db.record() as recording:
        url = f"{recording.openai_base_url}/chat/completions"
        origin, secret = url.split("/openai")[0].rsplit("/", 1)
        assert httpx.post(url.replace(secret, "0" * 32), json=chat("Hi")).status_code == 404
        assert httpx.post(f"{origin}/{secret}/openai/v1@x", json={}).status_code == 404
        assert "requestBytes" in post(recording, chat("x" * 3_000_000)).text
        assert httpx.post(url, content=b"\x1f\x8b").status_code == 400
        assert httpx.post(url, content=iter([b'{"model"', b': "m"}'])).status_code == 200
        with pytest.raises(httpx.RemoteProtocolError):
            ask(recording, "Hi")
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    "budget", [{"budget_usd": 1e-3}, {"budget_tokens": 250}, {"budget_turns": 2}]
)
def test_a_budget_refuses_in_the_vendors_shape_and_the_run_goes_on_later(budget, open_db, server):
    def count_to_four(recording):
        with sdk(recording) as client:
            for number in range(4):
                client.chat.completions.create(**chat(f"{number}" + " and so on" * 20))

    db = open_db(server.entry(price={"input": 4, "output": 4}))
    server.respond = lambda _: completion("Yes")
    with pytest.raises(openai.BadRequestError, match="budget"), db.record(**budget) as recording:
        count_to_four(recording)
    assert (db.result("last").pause_reason, len(server.seen)) == ("budget", 2)
    with db.record(resume="last") as recording:
        count_to_four(recording)
    assert (db.result("last").status, len(server.seen)) == ("completed", 4)
    assert db.result("last").cost_usd == pytest.approx(4 * 120 * 4e-6)


def test_a_mismatch_names_the_call_and_shows_what_differs(db, server):
    server.respond = lambda _: completion("Yes")
    long = "Be brief. " * 60
    with db.record() as recording:
        ask(recording, "Unrelated", temperature=1)
        ask(recording, f"First line\n{long}Today is 2026-03-01.{long}", user="a")
    changed = f"First line\n{long}Today is 2026-03-02.{long}"
    with pytest.raises(MismatchError) as raised, db.record(replay="last") as recording:
        assert post(recording, chat(changed)).headers["x-should-retry"] == "false"
        assert post(recording, chat("Unrelated", temperature=1)).status_code == 400
    lines = str(raised.value).splitlines()
    assert "Call 1 (m)" in lines[0] and "step 2" in lines[0] and max(map(len, lines)) < 220
    assert [line[0] for line in lines if "Today is 2026-03" in line] == ["-", "+"]
    with db.record(replay="last", ignore=r"\d{4}-\d\d-\d\d") as recording:
        assert ask(recording, changed, user="b") == ask(recording, "Unrelated", temperature=1)
    with (
        pytest.raises(MismatchError, match="unused: step 2"),
        db.record(replay="last") as recording,
    ):
        ask(recording, "Unrelated", temperature=1)
    with db.record(replay="last", match="order") as recording:
        assert ask(recording, "A") == ask(recording, "B") == "Yes"
    assert len(server.seen) == 2


def test_a_secret_in_a_prompt_matches_under_another_key_and_comes_back(
    open_db, server, monkeypatch
):
    server.script(completion(f"You sent {SECRET}"))
    with open_db().record() as recording:
        ask(recording, f"Here is {SECRET}")
    with open_db(readonly=True).record(replay="last") as recording:
        assert ask(recording, f"Here is {SECRET}") == f"You sent {SECRET}"
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "another host's")
    with open_db(readonly=True).record(replay="last") as recording:
        assert ask(recording, f"Here is {SECRET}") == f"You sent {SECRET}"


def test_it_is_a_run_like_any_other(open_db, server):
    def converse(user, city):
        url = f"data:image/png;base64,{base64.b64encode(png()).decode()}"
        parts = [{"type": "text", "text": city}, {"type": "image_url", "image_url": {"url": url}}]
        body = chat(parts, tools=[{"type": "function", "function": {"name": "weather"}}])
        server.script(completion(None, ("weather", {"city": city})), completion("It is dry."))
        with db.for_user(user).record("forecaster") as recording:
            body["messages"].append(post(recording, body).json()["choices"][0]["message"])
            body["messages"].append(
                {"role": "tool", "tool_call_id": "call_weather", "content": "Dry"}
            )
            post(recording, body)
        return recording.run_id

    db = open_db(server.entry(price=PRICE), observability={"tracePath": "traces.ndjson"})
    oslo, bergen = converse("ann", "Oslo"), converse("bob", "Bergen")
    assert [e.kind for e in db.trace(oslo).events] == ["setup", "model", "tool", "model", "outcome"]
    assert db.sql("SELECT tool, arguments, result FROM tool_calls")[0] == {
        "tool": "weather",
        "arguments": '{"city":"Oslo"}',
        "result": "Dry",
    }
    assert db.result(oslo).answer == "It is dry." and db.result(oslo).cost_usd > 0
    assert db.status()[0].agent == "forecaster" and db.explain(oslo) == []
    assert db.diff(oslo, bergen).left["step"]["told"][-1].startswith("Oslo")
    assert db.prompt(oslo, 3).messages[0].attachments[0].media_type == "image/png"
    assert len(db.sql("SELECT * FROM attachment_bytes")) == 1
    assert {run.result for run in db.replay().runs} == {"record-only"}
    assert b"dry" in bytes_on_disk("traces.ndjson") and db.export(oslo, "out")
    assert db.snapshot("one.db", run=bergen).valid and b"oslo" not in bytes_on_disk("one.db")
    with pytest.raises(NotFoundError):
        db.for_user("bob").record(replay=oslo)
    with pytest.raises(UsageError, match="command"):
        db.resume(oslo)
    assert db.forget(matching="oslo", derived=True).complete and b"oslo" not in bytes_on_disk()
    assert [run.result for run in db.replay().runs] == ["unavailable", "record-only"]
    assert db.verify().valid


def test_a_proxy_a_login_in_the_address_and_a_compressed_reply(db, server, monkeypatch):
    packed = gzip.compress(json.dumps(completion("Yes").body).encode())
    server.script(Raw(packed, headers={"content-encoding": "gzip"}))
    monkeypatch.setenv("OPENAI_BASE_URL", "http://me:p%40ss@upstream.invalid/v1?version=1")
    monkeypatch.setenv("http_proxy", server.origin)
    with db.record() as recording:
        assert ask(recording, "Hi") == "Yes"  # the login replaces its key, as it would in an SDK
    assert server.seen[0].path == "http://upstream.invalid/v1/chat/completions?version=1"
    assert server.seen[0].headers["authorization"] == "Basic bWU6cEBzcw=="
    assert "127.0.0.1" in recording.env["no_proxy"] and db.result("last").answer == "Yes"


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def test_two_streamed_calls_without_ids_are_recorded_and_replayed_as_two(db, server):
    functions = [{"name": "add", "arguments": f'{{"a": {n}}}'} for n in (1, 2)]
    chunks = [delta(tool_calls=[{"index": 0, "function": function}]) for function in functions]
    server.script(events(*chunks, delta("tool_calls")))
    with db.record() as recording:
        post(recording, chat("Hi", stream=True))
    with db.record(replay="last") as recording:
        message = post(recording, chat("Hi")).json()["choices"][0]["message"]
    assert [call["function"] for call in message["tool_calls"]] == functions


USAGE = {"usage": {"prompt_tokens": 700, "completion_tokens": 30}}


@pytest.mark.parametrize(
    ("chunks", "status", "estimated"),
    [
        ([delta(content="Hi"), {"error": {"code": 429}} | USAGE], "rate_limit", 0),
        ([delta("stop", content="Hi") | {"x_groq": {"error": "over capacity"}}], "outage", 1),
        ([{"choices": [{"finish_reason": "error", "error": {"code": 429}}]}], "rate_limit", 1),
        ([delta(reasoning_content="Let me see. " * 50)], "outage", 1),
    ],
)
def test_a_failed_stream_is_accounted_for_as_in_our_own_runs(
    chunks, status, estimated, open_db, server
):
    db = open_db(server.entry(price=PRICE), failover={"retries": 0})
    server.respond = lambda _: events(*chunks)
    db.run("Hi")
    with db.record() as recording:
        post(recording, chat("Hi", stream=True))
    ours, theirs = db.sql("SELECT status, estimated, output_tokens FROM model_attempts")
    assert ours == theirs and (ours["status"], ours["estimated"]) == (status, estimated)


def test_a_recorded_answer_is_its_blocks_as_they_were_streamed(db, server):
    texts = [{"type": "text", "text": text} for text in ("It is ", "dry", ".")]
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    server.script(Raw({"type": "message", "content": [search, *texts], "stop_reason": "end_turn"}))
    with db.record() as recording:
        post(recording, chat("Hi"), "/v1/messages", recording.anthropic_base_url)
    assert db.result("last").answer == "It is dry."


def test_a_trace_shows_the_older_form_of_a_call_as_an_import_does(db, server):
    called = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}}
    server.script(completion("Yes"))
    with db.record() as recording:
        post(recording, {"model": "m", "messages": [called]})
    assert db.prompt("last", 1).messages[0].tool_calls[0].arguments == {"a": 1}


def test_the_upstream_gets_the_programs_headers_and_no_cookie_of_ours(db, server):
    server.respond = lambda _: Raw(completion("Yes").body, headers={"set-cookie": "a=1"})
    with db.record() as recording:
        url = httpx.URL(f"{recording.openai_base_url}/chat/completions")
        head = b"POST %b HTTP/1.1\r\nhost: h\r\nx-name: caf\xe9\r\n" % url.raw_path
        head += b"expect: 100-continue\r\ncontent-length: 2\r\n\r\n"
        with socket.create_connection((url.host, url.port), 10) as connection:
            for _ in range(2):
                connection.sendall(head)
                assert connection.recv(9999).startswith(b"HTTP/1.1 100")
                connection.sendall(b"{}")
                assert connection.recv(9999).startswith(b"HTTP/1.1 200")
            connection.sendall(b"Hello\r\n\r\n")
            assert b"cannot be read" in connection.recv(9999)
    assert set(server.seen[1].headers) == {"host", "x-name", "accept-encoding", "content-length"}
    assert server.seen[1].headers["x-name"] == "caf\u00e9"


@pytest.mark.parametrize(("budget", "is_set"), [({}, False), ({"usd": 1}, True)])
def test_a_dollar_ceiling_holds_only_if_it_is_set(open_db, server, budget, is_set):
    db = open_db(budget=budget)
    with db.record():
        agentdb.recorded(lambda: None)()
    (setup,) = db.sql("SELECT facts ->> '$.budget.usd' AS usd FROM entries WHERE kind = 'setup'")
    assert (setup["usd"] == 1) is is_set
