"""A run works alike where vendors differ: in schemas, PDFs, errors, thoughts and keys."""

import json

import httpx
import pydantic
import pytest
from support import cli, column, configure, write
from support.media import pdf
from support.server import Raw, Say, call, fail

import agentdb
from agentdb.wire.faults import classify

NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}
WIDE = {"type": "object", "properties": {f"f{n}": NULLABLE for n in range(17)}}
FILE = {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,"}}
TYPED = {"output_config": {"format": {"type": "json_schema", "schema": WIDE}}}


@pytest.mark.parametrize(
    ("vendor", "path", "part", "fields", "reason"),
    [
        ("anthropic", "/messages", None, TYPED, "union types"),
        ("gemini", "/chat/completions", FILE, {}, "part type: file"),
        ("mistral", "/chat/completions", FILE, {}, "part type: file"),
        ("opencode", "/messages", None, {"model": "minimax-m2.5"}, "this format"),
        ("opencode", "/chat/completions", None, {"model": "muse-spark-1.3"}, "this format"),
    ],
)
def test_the_strict_server_refuses_what_the_vendor_does(vendor, path, part, fields, reason, server):
    server.entry(vendor)
    message = {"role": "user", "content": [part or {"type": "text", "text": "Go"}]}
    body = {"model": "m", "messages": [message], "max_tokens": 9, "stream": True} | fields
    headers = {"user-agent": "agentdb"}
    reply = httpx.post(server.url + path, json=body, headers=headers, trust_env=False)
    assert reply.status_code == 400 and reason in server.refused.pop()


@pytest.mark.parametrize(
    ("count", "field", "is_enforced"),
    [(16, (str | None, ...), True), (17, (str | None, ...), False), (25, (str, ""), False)],
)
def test_a_type_too_wide_for_anthropic_is_asked_for_in_the_prompt(
    count, field, is_enforced, open_db, server
):
    names = [f"f{n}" for n in range(count)]
    agent = agentdb.Agent("a", output=pydantic.create_model("Wide", **dict.fromkeys(names, field)))
    server.script(json.dumps(dict.fromkeys(names, "x")))
    assert open_db(server.entry("anthropic", apiKey="k")).run("Go", agent=agent).output.f0 == "x"
    (request,) = server.seen
    assert ("output_config" in request.body) == is_enforced
    assert names[-1] in str(request.body["system"])


@pytest.mark.parametrize("words", ["Schemas contains too many unions", "Schema is too complex"])
def test_a_schema_that_is_refused_anyway_is_dropped(words, open_db, server):
    server.script(fail(400, words), '{"n": 1}')
    agent = agentdb.Agent("a", output=pydantic.create_model("Small", n=(int, ...)))
    assert open_db(server.entry("anthropic", apiKey="k")).run("Go", agent=agent).output.n == 1


@pytest.mark.parametrize(("vendor", "kind"), [("gemini", "image_url"), ("mistral", "document_url")])
def test_a_pdf_goes_in_the_vendors_own_part(vendor, kind, open_db, server):
    server.script("Read.")
    db = open_db(server.entry(vendor, apiKey="k"))
    assert db.run("Go", attachments=[write("a.pdf", pdf("Hello"))]).answer == "Read."
    assert server.seen[0].body["messages"][-1]["content"][-1]["type"] == kind


@pytest.mark.parametrize(
    ("vendor", "model", "path"),
    [
        ("opencode", "minimax-m2.5", "/v1/chat/completions"),
        ("opencode", "muse-spark-1.3", "/v1/responses"),
        ("opencode-go", "minimax-m2.5", "/v1/messages"),
    ],
)
def test_opencode_gets_each_model_in_its_format(vendor, model, path, open_db, server):
    server.script("Done.")
    assert open_db(server.entry(vendor, model=model, apiKey="k")).run("Go").answer == "Done."
    assert server.seen[0].path == path


def test_a_request_above_a_minutes_allowance_is_compacted(open_db, server):
    def read() -> str:
        return "many words " * 1500

    words = "Request too large for m on tokens per min (TPM): Limit 4000, Requested 9000."
    server.script(call("read"), fail(429, words, code="rate_limit_exceeded"), "Done.")
    db = open_db(server.entry("openai", apiKey="k"))
    assert db.run("Go", agent=agentdb.Agent("a", tools=[read])).answer == "Done."
    assert column(db, "SELECT status FROM model_attempts") == ["ok", "too_large", "ok"]
    assert len(server.seen[2].text) < len(server.seen[1].text)


def test_xais_lack_of_credit_is_no_rate_limit():
    words = "Your team has either used all available credits or reached its monthly spending limit."
    body = {"code": "Some resource has been exhausted", "error": words}
    assert classify(body, 429).kind == "no_credit"


def test_geminis_delay_is_honoured(open_db, server, monkeypatch):
    waits = []
    monkeypatch.setattr("agentdb.base.cancel.Cancel.sleep", lambda _, s: waits.append(s))
    error = {"code": 429, "message": "You exceeded your quota", "details": [{"retryDelay": "7.5s"}]}
    server.script(Raw([{"error": error}], 429), "Done.")
    assert open_db(server.entry("gemini", apiKey="k")).run("Go").answer == "Done."
    assert waits == [7.5]


@pytest.mark.parametrize("format", ["chat", "responses", "anthropic", "ollama"])
@pytest.mark.parametrize("cut", [list, str])
def test_a_thought_in_the_text_is_reasoning(format, cut, open_db, server):
    server.script(Say(cut("\n<think>Is 1 < 2?</think>\n\n[5]")))
    agent = agentdb.Agent("a", output=list[int])
    seen = list(open_db(server.entry(format=format)).stream("Go", agent=agent))
    texts = ["".join(e.text for e in seen if e.type == kind) for kind in ("reasoning", "text")]
    assert texts == ["Is 1 < 2?", "[5]"] and seen[-1].run.output == [5]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The template opened it.\n</think>\n\nYes.", "Yes."),
        ("Write <think>so</think>.", None),
        ("```\n</think>\n```", None),
        ("<th", None),
    ],
)
def test_only_a_thought_is_taken_out(text, answer, db, server):
    server.script(Say(list(text)))
    assert db.run("Go").answer == (answer or text)


@pytest.mark.parametrize(("status", "code"), [(401, 2), (200, 0), (404, 0)])
def test_openrouters_key_is_tested_though_its_models_are_public(status, code, server):
    models = Raw({"data": [{"id": "m"}]})
    server.respond = lambda request: Raw({}, status) if request.path == "/v1/key" else models
    configure(server.entry("openrouter", apiKey="k"))
    assert ("Correct the key" in cli("check", "--online", code=code).stdout) == bool(code)
