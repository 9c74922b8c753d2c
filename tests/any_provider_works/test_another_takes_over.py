import time

import pytest
from support import HANDBOOK, assert_sound, cli, cli_json, column, configure
from support.server import Raw, Say, call, dead_url, fail

from agentdb.host.settings import Failover
from agentdb.providers.breaker import Breaker
from agentdb.providers.vendors import Route
from agentdb.wire.faults import Fault

STATUSES = "SELECT model || ' ' || status FROM model_attempts"


@pytest.fixture
def fallback(servers):
    server = servers()
    server.respond = lambda _: "From the fallback."
    return server


@pytest.mark.parametrize(
    ("failure", "tried"),
    [
        (fail(503), ["big outage"] * 3 + ["small outage"] * 3),
        (fail(503, headers={"x-should-retry": "false"}), ["big outage", "small outage"]),
        (
            fail(429, headers={"retry-after": "0.01"}),
            ["big rate_limit"] * 3 + ["small rate_limit"] * 3,
        ),
        (fail(429, headers={"retry-after": "86400"}), ["big rate_limit", "small rate_limit"]),
        (fail(429, type="insufficient_quota"), ["big no_credit"]),
        (fail(429, type="GoUsageLimitError"), ["big quota"]),
        (fail(401), ["big auth"]),
        (fail(404), ["big no_such_model", "small no_such_model"]),
        (fail(413, code="rate_limit_exceeded"), ["big too_large"]),
        (
            fail(400, code="tool_use_failed"),
            ["big bad_tool_call"] * 3 + ["small bad_tool_call"] * 3,
        ),
        (fail(400, code="context_length_exceeded"), ["big context", "small context"]),
        (Raw("<html>hello</html>"), ["big outage"] * 3 + ["small outage"] * 3),
        (Say(""), ["big outage"] * 3 + ["small outage"] * 3),
    ],
)
def test_each_class_of_error_gets_its_action(failure, tried, open_db, server, fallback):
    server.respond = lambda _: failure
    db = open_db(server.entry(model="big", models=["big", "small"]), fallback.entry())
    assert db.run("Go").answer == "From the fallback."
    assert column(db, STATUSES) == [*tried, "m ok"]
    server.stop(), fallback.stop()
    assert_sound(db)


def test_it_waits_as_long_as_it_is_told(db, server, monkeypatch):
    waits = []
    monkeypatch.setattr("agentdb.base.cancel.Cancel.sleep", lambda _, s: waits.append(s))
    server.script(fail(429, headers={"retry-after": "7"}), "ok")
    assert (db.run("Go").answer, waits) == ("ok", [7])


def test_stderr_tells_the_story_and_the_top_level_key_stays_with_its_vendor(server, servers):
    groq = servers()
    server.respond = lambda _: fail(529, "Overloaded", type="overloaded_error")
    groq.script("ok", fail(401, "bad key"))
    configure(
        server.entry("anthropic"), groq.entry("groq", apiKey="groq-own-key"), apiKey="top-level-key"
    )
    said = cli("run", "Go").stderr
    assert "Using anthropic (primary)" in said
    assert "anthropic failed, falling back to groq: outage: HTTP 529: Overloaded" in said
    assert server.seen[0].headers["x-api-key"] == "top-level-key"
    said = cli("run", "Go", code=1).stderr
    assert "All providers exhausted:\n  anthropic (m): circuit open after outage" in said
    assert "groq (m): auth: HTTP 401: bad key" in said
    assert "top-level-key" not in repr(groq.seen)


def test_later_processes_skip_a_dead_primary(server, fallback):
    server.respond = lambda _: fail(500)
    configure(server.entry(), fallback.entry())
    assert {cli_json("run", "Go", process=True)["answer"] for _ in range(5)} == {
        "From the fallback."
    }
    assert len(server.seen) == 3


def test_a_corrected_key_clears_the_circuit(open_db, server, fallback):
    server.respond = lambda r: (
        "ok" if r.headers["authorization"] == "Bearer right-key" else fail(401)
    )
    for key in ("wrong-key", "wrong-key", "right-key"):
        answer = open_db(server.entry(apiKey=key), fallback.entry()).run("Go").answer
    assert (answer, len(server.seen)) == ("ok", 2)


def test_a_lone_provider_is_tried_again_as_soon_as_it_is_back(db, server):
    server.script(*[fail(500)] * 3, "back")
    assert [db.run("Go").status, db.run("Go").answer] == ["failed", "back"]


@pytest.mark.parametrize("probes", [True, False])
def test_the_breaker_opens_probes_once_and_closes(probes):
    state, now = {}, [0]
    settings = Failover(failure_threshold=2, cooldown_ms=10_000, probe_enabled=probes)
    breaker = Breaker(settings, state.get, state.__setitem__, lambda: now[0])
    route = Route("groq", "m", "http://127.0.0.1:9", "chat")

    def admits(at):
        now[0] = at
        return breaker.admit(route, last_resort=False)

    breaker.failed(route, Fault("outage", ""))
    breaker.succeeded(route)
    breaker.failed(route, Fault("outage", ""))
    assert admits(0)
    breaker.failed(route, Fault("outage", ""))
    assert [admits(4), admits(6), admits(7), admits(11)] == [False, probes, False, True]
    breaker.failed(route, Fault("quota", "", retry_after=5000))
    assert [admits(4000), breaker.admit(route, last_resort=True), admits(5012)] == [
        False,
        False,
        True,
    ]


def test_an_unreachable_primary_a_redirect_a_silence_and_a_flood_all_fail_over(
    open_db, servers, fallback
):
    elsewhere, redirecting, silent, flooding = servers(), servers(), servers(), servers()
    redirecting.script(Raw("", 307, {"location": f"{elsewhere.url}/chat/completions"}))
    silent.respond = lambda _: time.sleep(0.3)
    flooding.script(Raw(["data: ", *["x" * 1000] * 100]))
    entries = [
        fallback.entry(baseUrl=dead_url()),
        redirecting.entry(),
        silent.entry(timeoutSeconds=0.05),
        flooding.entry(),
    ]
    db = open_db(*entries, fallback.entry(), failover={"retries": 0}, limits={"replyBytes": 5000})
    assert db.run("Go").status == "completed"
    errors = column(db, "SELECT error FROM model_attempts")
    for error, part in zip(
        errors, ["cannot connect", "redirects", "no answer for", "limits.replyBytes"], strict=False
    ):
        assert part in error
    assert (len(errors), elsewhere.seen) == (5, [])


def test_an_invalid_request_goes_to_another_unless_a_named_parameter_can_go(
    open_db, server, fallback
):
    server.script(
        fail(400, "Unknown parameter: 'stream_options'."),
        fail(400, "Use 'max_completion_tokens' instead.", param="max_tokens"),
        Say(calls=[("list_files", {})], thinking="a thought"),
        fail(400, "Invalid `signature` in `thinking` block"),
        fail(400, "messages is wrong"),
    )
    run = open_db(server.entry(), fallback.entry(model="other")).run("Go")
    assert run.answer == "From the fallback."
    assert "a thought" in server.seen[-2].text and "a thought" not in server.seen[-1].text
    assert server.seen[-1].body.keys() == {
        "model",
        "messages",
        "stream",
        "tools",
        "max_completion_tokens",
    }


@pytest.mark.parametrize("cause", ["refusal", "window"])
def test_without_tools_it_retrieves_first_and_says_so(cause, open_db, server, heard):
    server.respond = lambda r: (
        fail(400, "m does not support tools") if "tools" in r.body else "Thirty days."
    )
    db = open_db(server.entry(contextWindow=1600 if cause == "window" else None))
    run = db.run("How long are backups kept?", sources=[HANDBOOK])
    assert run.answer == "Thirty days."
    assert "searching first, then answering without them" in heard
    assert [m["role"] for m in server.seen[-1].body["messages"]] == ["system", "user"]
    assert "kept for thirty days" in server.seen[-1].text
    assert run.sources[0].source.endswith("backups.md") and not run.sources[0].cited
    assert db.prompt("last", 4).messages[0].text == server.seen[-1].body["messages"][1]["content"]
    assert_sound(db)


def test_a_task_that_cannot_fit_fails_and_is_never_cut(open_db, server):
    run = open_db(server.entry(contextWindow=1000)).run("word " * 2000)
    assert (run.status, server.seen) == ("failed", [])
    assert "the window of 1,000" in run.error


def test_a_server_that_reports_overflow_gets_a_shorter_prompt(db, server):
    def page(n: int) -> str:
        return f"page {n} " * 400

    def respond(request):
        if len(request.text) > 16_000:
            return fail(400, "maximum context length exceeded")
        return call("page", n=len(request.results)) if len(request.results) < 6 else "done"

    server.respond = respond
    assert db.run("Read", tools=[page]).answer == "done"
    assert "m context" in column(db, STATUSES)
    assert_sound(db)
