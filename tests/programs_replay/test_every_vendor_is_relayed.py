"""Azure, Gemini and Bedrock; requests that call no model; and what a program's calls cost."""

import json
import os
import sys
from pathlib import Path

import httpx
import openai
import pytest
from google import genai
from support import bytes_on_disk, cli, column, write
from support.history import PRICE
from support.recording import KEY, SECRET, chat, completion, post
from support.server import Raw, Say, events, fail

from agentdb.errors import MismatchError, UsageError

JSON = {"content-type": "application/json"}
LIVE_THEN_REPLAYED = ({}, {"replay": "last"})


def under(recording, monkeypatch):
    """As for a process that is given the recording's variables."""
    for name, value in recording.env.items():
        monkeypatch.setenv(name, value)


def twice(db, act):
    """What it returns live, which a replay must repeat."""
    results = []
    for options in LIVE_THEN_REPLAYED:
        with db.record(**options) as recording, pytest.MonkeyPatch.context() as patch:
            under(recording, patch)
            results.append(act())
    assert results[0] == results[1]
    return results[0]


def gemini(*parts, end=None):
    candidate = {"content": {"role": "model", "parts": list(parts)}}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 10, "thoughtsTokenCount": 90}
    ending = {"finishReason": end} if end else {}
    return {"candidates": [candidate | ending], "usageMetadata": usage}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_chat_with_gemini_has_its_text_its_tools_and_its_cost(
    is_streamed, db, server, monkeypatch
):
    def weather(city: str) -> str:
        return f"Dry in {city}"

    def talk():
        with genai.Client() as client:
            config = {"tools": [weather], "system_instruction": "Be brief"}
            session = client.chats.create(model="gemini-2.5-flash", config=config)
            if not is_streamed:
                return [session.send_message(text).text for text in ("Oslo?", "Thanks")]
            streams = map(session.send_message_stream, ("Oslo?", "Thanks"))
            return ["".join(chunk.text or "" for chunk in stream) for stream in streams]

    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    call = {
        "functionCall": {"name": "weather", "args": {"city": "Oslo"}},
        "thoughtSignature": "c2ln",
    }
    for parts in (
        [call],
        [{"text": t} for t in ("Use ", SECRET[:9], SECRET[9:])],
        [{"text": "Bye"}],
    ):
        chunks = [*(gemini(part) for part in parts[:-1]), gemini(parts[-1], end="STOP")]
        whole = parts if len(parts) == 1 else [{"text": f"Use {SECRET}"}]
        server.script(events(*chunks) if is_streamed else Raw(gemini(*whole, end="STOP")))
    assert twice(db, talk) == [f"Use {SECRET}", "Bye"] and len(server.seen) == 3
    assert server.seen[0].headers["x-goog-api-key"] == KEY
    assert db.sql("SELECT tool, arguments, result FROM tool_calls") == [
        {"tool": "weather", "arguments": '{"city":"Oslo"}', "result": '{"result":"Dry in Oslo"}'}
    ]
    assert db.result("last").cost_usd == pytest.approx(3 * (1000 * 0.3 + 100 * 2.5) / 1e6)
    prompt = db.prompt("last", 4)
    assert (prompt.system, prompt.tools[0].name) == ("Be brief", "weather")
    assert [m.role for m in prompt.messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert not any(text.lower().encode() in bytes_on_disk() for text in (SECRET[9:], KEY))


def test_geminis_list_of_chunks_and_a_key_in_the_query(db, server):
    def ask():
        url = f"{os.environ['GOOGLE_GEMINI_BASE_URL']}/v1/models/m:streamGenerateContent"
        chunks = httpx.post(f"{url}?key={next(keys)}", json={"contents": []}).json()
        return "".join(chunk["candidates"][0]["content"]["parts"][0]["text"] for chunk in chunks)

    keys = iter(["the-first-key", "another"])
    server.script(Raw([gemini({"text": "It is "}), gemini({"text": "dry"}, end="STOP")]))
    assert twice(db, ask) == db.result("last").answer == "It is dry"
    assert b"the-first-key" not in bytes_on_disk()


def test_a_fork_changes_the_model_that_a_path_names(db, server):
    def ask(recording):
        base = recording.env["GOOGLE_GEMINI_BASE_URL"]
        post(recording, {"contents": [{"parts": []}]}, "/v1/models/m:generateContent", base)

    server.respond = lambda _: Raw(gemini({"text": "Yes"}, end="STOP"))
    for options in ({}, {"fork": "last", "at": 1, "model": "other"}, {"replay": "last"}):
        with db.record(**options) as recording:
            ask(recording)
    assert [seen.path for seen in server.seen[1:]] == ["/v1/models/other:generateContent"]
    assert server.seen[1].body == server.seen[0].body


def test_a_file_is_uploaded_to_gemini_through_the_relay(db, server, monkeypatch):
    def upload():
        with genai.Client() as client:
            return client.files.upload(file=write("a.txt", "[1, 2]")).name

    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    server.script(
        Raw("", headers={"x-goog-upload-url": f"{server.origin}/upload/v1beta/files?id=7"}),
        Raw({"file": {"name": "files/7"}}, headers={"x-goog-upload-status": "final"}),
    )
    assert twice(db, upload) == "files/7"
    assert [(seen.path, seen.body) for seen in server.seen[1:]] == [
        ("/upload/v1beta/files?id=7", [1, 2])
    ]


AZURE_PROGRAM = """
import dotenv, json, os, urllib.request
dotenv.load_dotenv(".env")
url = os.environ["AZURE_OPENAI_ENDPOINT"] + "/openai/deployments/mine/chat/completions"
headers = {"api-key": os.environ["AZURE_OPENAI_API_KEY"], "content-type": "application/json"}
reply = json.load(urllib.request.urlopen(urllib.request.Request(url, b"{}", headers)))
print(reply["choices"][0]["message"]["content"], headers["api-key"])
"""


def test_azure_in_a_dotenv_file_is_recorded_and_replays_with_or_without_that(server):
    write(".env", f"AZURE_OPENAI_ENDPOINT={server.origin}\nAZURE_OPENAI_API_KEY={KEY}\n")
    program = ["--", sys.executable, write("azure.py", AZURE_PROGRAM)]
    server.script(completion("Yes"))
    assert cli("record", *program).stdout == f"Yes {KEY}\n"
    assert cli("replay", *program).stdout == "Yes agentdb-replay\n"
    Path(".env").unlink()
    assert cli("replay", *program).stdout == "Yes agentdb-replay\n"
    assert len(server.seen) == 1


def test_an_address_in_the_programs_own_folder_counts_too(db, server, monkeypatch):
    write("bot/.env", f"AZURE_OPENAI_ENDPOINT={server.origin}/bot\n")
    monkeypatch.chdir("bot")
    server.script(completion("Yes"))
    with db.record() as recording:
        post(recording, chat("Hi"), base=recording.env["AZURE_OPENAI_ENDPOINT"])
    assert server.seen[0].path == "/bot/chat/completions"


def test_langchain_on_azure_is_charged_for_the_model_behind_a_deployment(db, server, monkeypatch):
    from langchain_openai import AzureChatOpenAI, AzureOpenAIEmbeddings

    def ask():
        embedder = AzureOpenAIEmbeddings(azure_deployment="e", check_embedding_ctx_length=False)
        said = AzureChatOpenAI(azure_deployment="mine").invoke("Hi")
        return said.content, embedder.embed_query("Hi")

    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.origin)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_VERSION", "2025-01-01")
    vectors = {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 1000}}
    server.script(
        Raw(completion("Yes").body | {"model": "gpt-4o"}, headers=JSON),
        Raw(vectors | {"model": "text-embedding-3-small"}, headers=JSON),
    )
    assert twice(db, ask) == ("Yes", [0.5])
    assert server.seen[0].path == "/openai/deployments/mine/chat/completions?api-version=2025-01-01"
    assert db.sql("SELECT provider, model, cost_usd FROM model_attempts") == [
        {"provider": "azure", "model": "gpt-4o", "cost_usd": pytest.approx(450e-6)},
        {"provider": "azure", "model": "text-embedding-3-small", "cost_usd": pytest.approx(20e-6)},
    ]


def test_a_replay_stops_a_call_of_bedrock_and_gives_no_real_key(db, server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEY)
    with db.record() as recording:
        assert not any("BEDROCK" in name for name in recording.env)
        post(recording, chat("Hi"))
    with pytest.raises(MismatchError, match="Bedrock"), db.record(replay="last") as recording:
        assert recording.env["AWS_SECRET_ACCESS_KEY"] == "agentdb-replay"
        url = recording.env["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"]
        assert httpx.post(f"{url}/model/m/converse", json={}).status_code == 400


def response(status, **fields):
    return Raw({"id": "resp_1", "model": "m", "status": status, **fields}, headers=JSON)


def test_a_response_in_the_background_is_charged_once_however_often_it_is_fetched(open_db, server):
    def wait(recording, fetches):
        with openai.OpenAI(base_url=recording.openai_base_url) as client:
            begun = client.responses.create(model="m", input="Hi", background=True)
            return [client.responses.retrieve(begun.id).status for _ in range(fetches)]

    db = open_db(server.entry(price={"input": 500, "output": 500}))
    output = [{"type": "message", "content": [{"type": "output_text", "text": "Done"}]}]
    done = response("completed", output=output, usage={"input_tokens": 1500, "output_tokens": 500})
    server.script(response("queued"), response("in_progress"), done, done, done)
    with pytest.raises(KeyboardInterrupt), db.record() as recording:
        wait(recording, 3)
        raise KeyboardInterrupt
    for options in ({"resume": "last"}, {"replay": "last"}):
        with db.record(**options) as recording:
            assert wait(recording, 4) == ["in_progress", *["completed"] * 3]
    assert column(db, "SELECT cost_usd FROM model_calls") == [0, 0, 1, 0, 0]
    assert db.result("last").answer == "Done" and len(server.seen) == 5


def test_any_other_exchange_is_a_step_that_is_charged_replayed_and_erased(open_db, server):
    def act():
        base = os.environ["OPENAI_BASE_URL"]
        counting = f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages/count_tokens"
        replies = [
            httpx.get(f"{base}/models?after=harbour"),
            httpx.post(counting, json=chat(f"The harbour has {SECRET}")),
            httpx.post(f"{base}/responses/compact", json={"model": "m", "input": ["Hi"]}),
            httpx.post(f"{base}/files", files={"file": ("a.txt", f"harbour {SECRET}")}),
            httpx.get(f"{base}/files/1/content"),
            httpx.post(f"{base}/audio/speech", json={"model": "m", "input": "Hi"}),
        ]
        return [(r.headers.get("content-type"), r.content.replace(b": ", b":")) for r in replies]

    db = open_db(server.entry(price={"input": 1000, "output": 1000}))
    sound = bytes(range(256)) + f" harbour {SECRET} ".encode()
    server.script(
        *(Raw(body, headers=JSON) for body in ({"data": []}, {"input_tokens": 9})),
        Raw({"usage": {"input_tokens": 1000}}, headers=JSON),
        Raw({"id": "1"}, headers=JSON),
        Raw('{"a" :1}\n', headers={"content-type": "application/octet-stream"}),
        Raw(sound, headers={"content-type": "audio/mpeg"}),
    )
    assert twice(db, act)[-1] == ("audio/mpeg", sound) and len(server.seen) == 6
    assert column(db, "SELECT cost_usd FROM model_calls") == [0, 0, 1, 0, 0, None]
    assert db.trace("last").events[1].detail == "GET openai/models?after=harbour"
    assert SECRET[4:].lower().encode() not in bytes_on_disk()
    db.forget(matching="harbour", derived=True)
    assert b"harbour" not in bytes_on_disk() and db.verify().valid


def test_a_stream_of_an_unknown_api_is_joined_and_charged(db, server):
    def generate():
        url = f"{os.environ['OLLAMA_HOST']}/api/generate"
        lines = httpx.post(url, json={"model": "m"}).text.splitlines()
        return "".join(json.loads(line)["response"] for line in lines)

    end = {"response": "", "done": True, "prompt_eval_count": 7, "eval_count": 2}
    sent = [{"response": SECRET[:9]}, {"response": SECRET[9:]}, end]
    body = (json.dumps(line) + "\n" for line in sent)
    server.script(Raw(body, headers={"content-type": "application/x-ndjson"}))
    assert twice(db, generate) == SECRET and SECRET[9:].lower().encode() not in bytes_on_disk()
    assert column(db, "SELECT input_tokens + output_tokens FROM model_calls") == [9]


def test_a_look_up_may_be_left_out_or_new_but_no_other_request(db, server, heard):
    server.script(Raw({"data": []}))
    with db.record() as recording:
        httpx.get(f"{recording.openai_base_url}/models")
    with db.record(replay="last") as recording:
        assert "cannot replay" in httpx.get(f"{recording.openai_base_url}/files").text
    assert "GET openai/files is not in the record" in heard
    with pytest.raises(MismatchError, match="POST"), db.record(replay="last") as recording:
        post(recording, {}, "/batches")
    assert len(server.seen) == 1


def test_there_is_no_ceiling_in_dollars_unless_one_is_set(open_db, server):
    db = open_db(server.entry(price={"input": 1e4, "output": 1e4}))
    server.respond = lambda _: completion("Yes")
    with db.record() as recording:
        assert [post(recording, chat("Hi")).status_code for _ in range(3)] == [200] * 3
    assert db.result("last").cost_usd == pytest.approx(3.6)


def test_a_budget_in_dollars_is_refused_for_a_model_without_a_price(db, server):
    with pytest.raises(UsageError, match="no known price"), db.record(budget_usd=5) as recording:
        assert post(recording, chat("Hi")).status_code == 400
    assert not server.seen and db.result("last").status == "paused"


def test_a_streams_usage_is_asked_for_and_adds_no_chunk(open_db, server):
    from langchain_openai import ChatOpenAI

    def stream():
        with openai.OpenAI() as client:
            chunks = client.chat.completions.create(**chat("Hi"), stream=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        first, *rest = ChatOpenAI(model="m").stream("Hi")
        return text, sum(rest, first).usage_metadata["output_tokens"]

    db = open_db(server.entry(price=PRICE))
    server.respond = lambda seen: Say(
        ["Y", "es"], usage=(9, 5000) if seen.body.get("stream_options") else None
    )
    assert twice(db, stream) == ("Yes", 5000)
    assert column(db, "SELECT output_tokens FROM model_calls") == [5000, 5000]


def test_a_server_that_refuses_to_be_asked_gets_the_programs_own_request(open_db, server):
    db = open_db(server.entry(price=PRICE))
    server.script(fail(400, "Unknown field: stream_options"), Say("Yes", usage=None))
    with db.record() as recording:
        assert "Yes" in post(recording, chat("Hi", stream=True)).text
    assert server.seen[1].body == chat("Hi", stream=True)
    assert column(db, "SELECT status FROM model_attempts") == ["ok"]


@pytest.mark.parametrize("base", ["", "/v1"])
def test_anthropics_path_may_lack_its_version(base, db, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.origin + base)
    server.script("Yes")
    with db.record() as recording:
        post(recording, chat("Hi", stream=True), "/messages", recording.anthropic_base_url)
    assert (server.seen[0].path, db.result("last").answer) == ("/v1/messages", "Yes")


def test_the_relay_is_exempt_from_any_proxy(db, server, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", server.origin)
    monkeypatch.setenv("NO_PROXY", "intranet")
    with db.record() as recording:
        assert recording.env["NO_PROXY"] == recording.env["no_proxy"] == "intranet,127.0.0.1"


@pytest.mark.parametrize("depth", [300, 5000])
def test_a_request_that_is_too_deep_is_refused_first_and_such_a_reply_is_kept(depth, db, server):
    def act():
        url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
        refused = httpx.post(url, content=f'{{"messages": [{deep}]}}')
        assert refused.status_code == 400 and "nested" in refused.text
        return httpx.post(url, json=chat("Hi")).text

    deep = '{"a":' * depth + "1" + "}" * depth
    server.script(Raw(deep))
    assert twice(db, act) == deep and len(server.seen) == 1
