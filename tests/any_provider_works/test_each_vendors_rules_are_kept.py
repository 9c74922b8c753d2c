"""What single vendors send, want and refuse. The server holds each request to their rules."""

import json

import pytest
from support import assert_sound, cli, cli_json, column, configure, write
from support.server import Raw, Say, call, events, fail

import agentdb
from agentdb.base.records import ToolSpec
from agentdb.errors import ConfigError
from agentdb.tools.definition import Tool
from agentdb.wire.faults import classify


def step(n: int) -> int:
    return n


def ending(text="Half a sen", reason="stop", **usage):
    return events({"choices": [{"delta": {"content": text}, "finish_reason": reason}]} | usage)


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr("agentdb.base.cancel.Cancel.sleep", lambda _, s: waited.append(s))
    return waited


@pytest.mark.parametrize(("is_byok", "cost"), [(True, 0.33), (False, 0.01)])
def test_the_upstreams_cost_counts_only_with_the_users_own_key(is_byok, cost, db, server):
    details = {"upstream_inference_cost": 0.32}
    usage = {"prompt_tokens": 9, "cost": 0.01, "is_byok": is_byok, "cost_details": details}
    server.script(ending(usage=usage))
    assert db.run("Go").cost_usd == pytest.approx(cost)


@pytest.mark.parametrize(("model", "marks"), [("anthropic/claude-sonnet-5", 2), ("qwen/q", 0)])
def test_claude_is_cached_through_openrouter(model, marks, open_db, server):
    server.script(call("step", n=1), call("step", n=2), "Done.")
    open_db(server.entry("openrouter", model=model, apiKey="k")).run("Go", tools=[step])
    for request in server.seen:
        assert request.text.count("cache_control") == marks
        assert ("cache_control" in str(request.body["messages"][-1])) == bool(marks)


@pytest.mark.parametrize("format", ["chat", "responses", "anthropic", "ollama"])
def test_schemas_are_fitted_to_the_format(format, open_db, server):
    by_id = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}
    by_tag = {"properties": {"tags": {"type": "array"}, "extra": {"type": "object"}}}
    schema = {"anyOf": [by_id, by_tag | {"required": ["tags"]}]}

    class Remote(Tool):  # as an MCP server describes it
        spec = ToolSpec("find", "Find.", schema)

    def find(id: int = 0, tags: list | None = None):
        return tags

    server.script(call("find", tags=[1]), "Done.")
    db = open_db(server.entry(format=format))
    assert (
        db.run("Go", agent=agentdb.Agent("clerk", tools=[Remote(find, "find")])).answer == "Done."
    )
    assert '"tags"' in server.seen[0].text and column(db, "SELECT result FROM tool_calls") == [
        "[1]"
    ]


def test_a_tool_that_a_vendor_refuses_is_named(db, server):
    server.script(fail(400, "tools.0.custom.input_schema: is invalid"))
    run = db.run("Go", agent=agentdb.Agent("clerk", tools=[step]))
    assert "that tool is step" in run.error


def test_groqs_allowance_lowers_the_cap_and_compacts(open_db, server):
    def respond(request):
        asked = len(request.text) // 4 + request.body["max_completion_tokens"]
        if asked > 8000:
            said = f"Request too large on tokens per minute (TPM): Limit 8000, Requested {asked}"
            return fail(413, said, code="rate_limit_exceeded")
        answered.append(asked)
        reply = Say("Done.") if len(answered) > 6 else call("page", n=len(answered))
        reply.usage = (len(request.text) // 4, 20)
        return reply

    def page(n: int) -> str:
        return f"page {n} " * 900

    answered, server.respond = [], respond
    db = open_db(server.entry("groq", apiKey="k"))
    assert db.run("Go", tools=[page]).answer == "Done."
    assert len(server.seen) - len(answered) <= 2
    assert_sound(db)


@pytest.mark.parametrize(
    ("said", "filler"),
    [
        ("The reasoning_content in the thinking mode must be passed back", "reasoning_content"),
        ("Function call is missing a thought_signature", "skip_thought_signature_validator"),
    ],
)
def test_a_gateway_teaches_what_its_vendor_needs(said, filler, db, server):
    server.script(call("step", n=1), fail(400, said), "Done.")
    assert db.run("Go", tools=[step]).answer == "Done."
    assert [filler in request.text for request in server.seen] == [False, False, True]


@pytest.mark.parametrize(
    ("reason", "status"),
    [("network_error", "outage"), ("sensitive", "refusal"), ("unheard_of", "outage")],
)
def test_only_a_known_good_ending_is_success(reason, status, db, server):
    server.respond = lambda _: ending(reason=reason)
    assert db.run("Go").status == "failed"
    assert set(column(db, "SELECT status FROM model_attempts")) == {status}


@pytest.mark.parametrize("reason", ["model_length", "model_context_window_exceeded"])
def test_a_reply_that_ran_out_of_room_is_not_the_whole_answer(reason, db, server):
    server.script(ending(reason=reason), "A whole sentence.")
    assert db.run("Go").answer.endswith("A whole sentence.")


@pytest.mark.parametrize("code", ["invalid_prompt", "bio_policy", "image_content_policy_violation"])
def test_a_streamed_policy_failure_is_a_refusal(code, open_db, servers):
    primary, fallback = servers(), servers()
    failed = {"error": {"code": code, "message": "No."}}
    primary.script(events({"type": "response.failed", "response": failed}))
    run = open_db(primary.entry(format="responses"), fallback.entry()).run("Go")
    assert "refusal" in run.error and (len(primary.seen), fallback.seen) == (1, [])


def test_the_only_provider_is_waited_for(open_db, server, waits, heard):
    busy = fail(529, type="overloaded_error")
    server.script(fail(429, headers={"retry-after": "25"}), busy, busy, busy, "Done.")
    assert open_db(server.entry(), failover={"backoffMs": 250}).run("Go").answer == "Done."
    assert waits[0] == 25 and 45 < sum(waits) <= 90 and "Trying again in 25.0 s" in heard


def test_patience_has_an_end(open_db, server, waits):
    server.respond = lambda _: fail(429, headers={"retry-after": "40"})
    assert open_db(server.entry()).run("Go").status == "failed" and waits == [40, 40]


@pytest.mark.parametrize("format", ["chat", "responses", "anthropic", "ollama"])
def test_an_empty_reply_after_results_is_told_to_go_on(format, open_db, server):
    server.script(call("step", n=1), Say(""), "Done.")
    db = open_db(server.entry(format=format))
    assert db.run("Go", tools=[step]).answer == "Done." and "Go on" in server.seen[-1].text
    assert_sound(db)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"message": "Please reduce the length of the messages or completion."}, "context"),
        ({"message": "The input exceeds the maximum number of tokens allowed"}, "context"),
        ({"message": "Input is too long for requested model."}, "context"),
        ({"message": "No.", "details": [{"reason": "API_KEY_INVALID"}]}, "auth"),
        ({"message": "No.", "code": "billing_hard_limit_reached"}, "no_credit"),
    ],
)
def test_errors_are_classed_by_their_cause(error, kind):
    assert classify({"error": error}, 400).kind == classify([{"error": error}], 400).kind == kind


@pytest.mark.parametrize("field", ["num_cached_tokens", "prompt_cache_hit_tokens"])
def test_cached_tokens_are_kept_under_any_name(field, db, server):
    server.script(ending(usage={"prompt_tokens": 90, "completion_tokens": 1, field: 64}))
    db.run("Go")
    assert column(db, "SELECT cached_tokens FROM model_calls") == [64]


def test_anthropics_thinking_and_its_reason_for_a_refusal_are_kept(open_db, server):
    usage = {"input_tokens": 5, "output_tokens": 9, "output_tokens_details": {"thinking_tokens": 7}}
    details = {"category": "cyber", "explanation": "It asks for malware."}
    reply = {"type": "message", "content": [], "stop_reason": "refusal", "usage": usage}
    server.script(Raw(reply | {"stop_details": details}))
    db = open_db(server.entry(format="anthropic"))
    assert "cyber: It asks for malware." in db.run("Go").error
    assert column(db, "SELECT reasoning_tokens FROM model_calls") == [7]


def test_the_phase_of_a_message_goes_back(open_db, server):
    said = [{"type": "output_text", "text": "Looking.", "annotations": []}]
    items = [
        {
            "type": "message",
            "id": "m1",
            "role": "assistant",
            "phase": "commentary",
            "content": said,
        },
        {"type": "function_call", "call_id": "c1", "name": "step", "arguments": '{"n": 1}'},
    ]
    server.script(events({"type": "response.completed", "response": {"output": items}}), "Done.")
    open_db(server.entry(format="responses")).run("Go", tools=[step])
    assert [item.get("phase") for item in server.seen[1].body["input"]].count("commentary") == 1


def test_encrypted_reasoning_counts_as_the_vendor_counted_it(open_db, server):
    thought = "gAAAA" + "x7Qp9Zk2" * 20_000
    server.script(Say(calls=[("step", {"n": 1})], thinking=thought, usage=(900, 400)), "Done.")
    db = open_db(server.entry(format="responses"))
    assert db.run("Go", tools=[step], budget_tokens=20_000).answer == "Done."
    assert thought in server.seen[1].text


def test_a_variable_in_the_config_is_filled_in_or_named(server):
    configure(server.entry("openai", apiKey="${DEMO_KEY}", model="${DEMO_MODEL:-small}"))
    assert "DEMO_KEY" in cli("check", code=2).stdout
    write(".env", "DEMO_KEY=demo-4711-0815")
    server.script("Done.")
    cli("run", "Go")
    (request,) = server.seen
    assert request.headers["authorization"] == "Bearer demo-4711-0815"
    assert request.body["model"] == "small"


def test_the_online_check_names_the_nearest_models_on_offer(server):
    names = [*(f"other-{n}" for n in range(100)), "deepseek-v5-flash"]
    server.script(Raw({"data": [{"id": name} for name in names]}))
    configure(server.entry("opencode-go", model="deepseek-v4-flash", apiKey="k"))
    said = cli("check", "--online", code=2).stdout
    assert "It has: deepseek-v5-flash, " in said and "61 more" in said


@pytest.mark.parametrize("name", ["GEMINI", "MISTRAL", "DEEPSEEK", "XAI", "AZURE_OPENAI"])
def test_a_key_that_the_release_ignored_chooses_nothing(name, monkeypatch):
    configure()
    monkeypatch.setenv(f"{name}_API_KEY", "some-other-tools-key")
    done = cli("run", "Go", "--json")
    assert json.loads(done.stdout)["provider"] == "local"
    assert f"--provider {name.partition('_')[0].lower()}" in done.stderr


def test_azure_takes_a_resource_a_deployment_and_its_own_header(server, monkeypatch, open_db):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-4711-0815")
    with pytest.raises(ConfigError, match="AZURE_OPENAI_ENDPOINT"):
        open_db().run("Go", provider="azure", model="mine")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{server.origin}/")
    configure()
    assert "--model" in cli("run", "Go", "--provider", "azure", code=2).stderr
    server.script("Done.")
    run = cli_json("run", "Go", "--provider", "azure", "--model", "mine")
    (request,) = server.seen
    assert (request.path, request.headers["api-key"]) == ("/openai/v1/responses", "azure-4711-0815")
    assert (run["answer"], run["cost_usd"]) == ("Done.", None)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "step", "arguments": {"n": 7}}\n</tool_call>',
        'I will look. <|tool_call|>[{"name": "step", "arguments": {"n": 7}}]',
        '[TOOL_CALLS]step[ARGS]{"n": 7}',
        '<|python_tag|>{"name": "step", "parameters": {"n": 7}}',
        "<tool_call>\n<function=step>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
        '```json\n{"name": "step", "arguments": {"n": 7}}\n```',
        '{"name": "step", "arguments": "{\\"n\\": 7}"}',
    ],
)
def test_a_call_that_leaks_as_text_is_run(text, db, server, heard):
    server.script(text, "Done.")
    assert db.run("Go", tools=[step]).answer == "Done." and server.seen[1].results == ["7"]
    assert "as text" in heard
    assert_sound(db)


def test_a_broken_leak_is_asked_again_and_talk_about_calls_is_an_answer(db, server):
    server.script('<tool_call>{"name": "step", "arguments": {"n"', "Done.")
    assert db.run("Go", tools=[step]).answer == "Done."
    example = 'So:\n```\n<tool_call>{"name": "step", "arguments": {}}</tool_call>\n```'
    for text in (example, "Qwen writes <tool_call> before a step.", '{"name": "Ada", "age": 3}'):
        server.script(text)
        assert db.run("Go", tools=[step]).answer == text
