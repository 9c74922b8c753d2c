"""No request is one that a vendor would refuse, whichever vendor had the run before it."""

import os
import random

import pytest
from support import assert_sound, column, strict
from support.server import Cut, Say, Seen, fail

import agentdb

SOAK_RUNS = int(os.environ.get("AGENTDB_SOAK_RUNS", "200"))
VENDORS = ["openai", "anthropic", "ollama", "groq", "openrouter"]
VENDORS += ["gemini", "mistral", "deepseek", "xai", "azure"]
PRICE = {"input": 3, "output": 15}
FAILURES = [
    fail(500),
    fail(529, type="overloaded_error"),
    fail(429, headers={"retry-after-ms": "1"}),
    fail(429, type="insufficient_quota"),
    fail(401),
    fail(404),
    Cut(Say("half ", thinking="a lost thought")),
    Say(""),
]


def page(n: int, words: int = 1) -> str:
    return f"page{n} " * words


READER = agentdb.Agent("reader", "Read.", tools=[page])


def entry(server, vendor, **fields):
    model = "anthropic/m" if vendor == "openrouter" else "m"
    url = server.origin if vendor == "ollama" else server.url
    return server.entry(vendor, apiKey="k", model=model, baseUrl=url, price=PRICE, **fields)


def reading(n, words=1, thinking=None, id=None):
    calls = [("page", {"n": n, "words": words}, id or f"call_{n}"), ("page", {"n": -n}, f"x.{n}")]
    return Say("Reading." * (n % 2), calls, None, thinking)


@pytest.mark.parametrize("first", VENDORS)
@pytest.mark.untraced
def test_failover_between_every_pair_in_mid_run_and_after_compaction(first, open_db, servers):
    primary = servers()
    for second in VENDORS:
        fallback = servers()
        primary.script(*(reading(n, 700, f"thought {n}") for n in range(4)), fail(404))
        fallback.script(reading(4, 700, "another thought"), reading(5, 700), "Done.")
        routes = (entry(primary, first, contextWindow=9000), entry(fallback, second))
        routes[1].update(contextWindow=4000, model=f"{routes[1]['model']}2")
        db = open_db(*routes, path=f"{second}.db")
        assert db.run("Read", agent=READER).answer == "Done.", second
        assert "page0 page0" not in fallback.seen[0].text and "page3 " in fallback.seen[0].text
        assert_sound(db)


@pytest.mark.untraced
def test_seeded_runs_with_faults_send_nothing_that_is_refused_and_keep_the_budget(open_db, servers):
    chance, chain, replies = random.Random(18), {vendor: servers() for vendor in VENDORS}, []

    def respond(request):
        if chance.random() < 0.3:
            return chance.choice(FAILURES)
        reply = replies.pop(0)
        reply.usage = (len(request.text) // 4, chance.randint(5, 200))
        return reply

    for server in chain.values():
        server.respond = respond
    statuses = []
    for group in range(10):
        order = chance.sample(VENDORS, 6)
        routes = [entry(chain[v], v, contextWindow=5000, maxOutputTokens=500) for v in order]
        db = open_db(*routes, path=f"{group}.db", failover={"cooldownMs": 0, "retries": 1})
        for _ in range(SOAK_RUNS // 10):
            replies[:] = [
                reading(
                    n,
                    chance.choice([1, 1, 600]),
                    chance.choice([None, f"thought {chance.random()}"]),
                    chance.choice([None, "call_0", "functions.page:0", "a" * 90]),
                )
                for n in range(chance.randint(1, 4))
            ] + [Say("Done.")]
            ceiling = chance.choice([0.02, 0.2])
            run = db.run("Read", agent=READER, budget_usd=ceiling)
            assert run.cost_usd <= ceiling and (run.status, ceiling) != ("paused", 0.2)
            statuses.append(run.status)
        providers = column(
            db, "SELECT count(DISTINCT provider) FROM model_attempts GROUP BY run_id"
        )
        assert max(providers) > 1
        assert_sound(db)
        for server in chain.values():
            server.seen.clear()
    assert set(statuses) == {"completed", "paused"}


CALL = {"id": "a", "type": "function", "function": {"name": "page", "arguments": "{}"}}
ASKED = {"role": "user", "content": "Go"}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "1"}


@pytest.mark.parametrize(
    ("vendor", "messages", "why"),
    [
        ("groq", [ASKED, CALLED, ASKED], "a call without its result"),
        ("groq", [ASKED, RESULT], "a result without its call"),
        ("groq", [ASKED | {"content": ""}], "an empty message"),
        ("deepseek", [ASKED, CALLED, RESULT], "must be passed back"),
        ("gemini", [ASKED, CALLED, RESULT], "thought_signature"),
        ("mistral", [ASKED, CALLED, RESULT], "length of 9"),
        ("xai", [ASKED, CALLED | {"reasoning_content": "hm"}, RESULT], "another model's"),
    ],
)
def test_the_strict_server_does_refuse(vendor, messages, why):
    request = Seen("POST", "/v1/chat/completions", {}, {"model": "m", "messages": messages})
    with pytest.raises(AssertionError, match=why):
        strict.check(request, vendor, set())
