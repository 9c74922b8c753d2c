"""A reply costs what its vendor or genai-prices says, in our runs and in recorded programs."""

import json
import subprocess
import sys
from dataclasses import replace

import genai_prices
import httpx
import pytest
from support import NO_MODELS
from support.recording import aim_at, chat
from support.server import Raw, events

import agentdb
from agentdb.providers.vendors import VENDORS
from agentdb.recording import upstreams

PATHS = {"chat": "/chat/completions", "responses": "/responses", "anthropic": "/messages"}
SONNET = "claude-sonnet-5"


@pytest.fixture(params=["run", "record"])
def booked(request, open_db, server, monkeypatch):
    """Returns the cost of a reply, its tokens, and whether it is an estimate."""

    def booked(vendor, model, format, reply, **fields):
        server.respond = lambda _: reply
        entry = server.entry(vendor, model=model, apiKey="k", **fields)
        name = f"{len(server.seen)}.db"
        if request.param == "run" and format in PATHS:
            db = open_db(entry | {"format": format}, path=name, failover={"retries": 0})
            db.run("Go", budget_turns=1, budget_usd=100)
        else:
            aim_at(monkeypatch, server.origin)
            # The relay knows a vendor by its address.
            known = {**VENDORS, vendor: replace(VENDORS[vendor], base_url=server.url)}
            monkeypatch.setattr(upstreams, "VENDORS", known)
            db = open_db(entry, path=name)
            with db.record() as recording:
                base = recording.env["ANTHROPIC_BASE_URL"] if format == "anthropic" else None
                path = PATHS.get(format, f"/models/{model}:streamGenerateContent?alt=sse")
                url = (base or recording.openai_base_url) + path
                httpx.post(url, json=chat("Go", model=model), trust_env=False)
        row = db.sql("SELECT * FROM model_attempts")[0]
        return row["cost_usd"], row["input_tokens"] + row["output_tokens"], bool(row["estimated"])

    return booked


def listed(vendor, model, terms=None, **counts):
    usage = genai_prices.Usage(**counts)
    price = genai_prices.calc_price(usage, model, provider_id=vendor, price_context=terms)
    return pytest.approx(float(price.total_price))


def by_chat(tier=None, **usage):
    choice = {"delta": {"content": "Done."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | usage
    return events({"choices": [choice], "usage": usage, "service_tier": tier})


def by_messages(**usage):
    usage = {"input_tokens": 1000, "output_tokens": 100} | usage
    content = [{"type": "text", "text": "Done."}]
    return Raw({"type": "message", "content": content, "stop_reason": "end_turn", "usage": usage})


def by_responses(*items):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Done."}]}
    usage = {"input_tokens": 1000, "output_tokens": 100}
    return Raw({"status": "completed", "output": [*items, said], "usage": usage})


PLAIN = {"input_tokens": 1000, "output_tokens": 100}
AUDIO = {"prompt_tokens_details": {"audio_tokens": 600}}
SEARCHES = {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 1}}
SEARCH, OPEN = ({"type": "web_search_call", "action": {"type": t}} for t in ("search", "open_page"))


@pytest.mark.parametrize(
    ("vendor", "model", "format", "reply", "more"),
    [
        ("openai", "gpt-5.2", "chat", by_chat("priority"), {"terms": {"service_tier": "priority"}}),
        ("openai", "gpt-5.2", "chat", by_chat("flex"), {"terms": {"service_tier": "flex"}}),
        ("openai", "gpt-audio", "chat", by_chat(**AUDIO), {"input_audio_tokens": 600}),
        ("openai", "gpt-5.2", "responses", by_responses(SEARCH, OPEN), {"web_searches": 1}),
        ("anthropic", SONNET, "anthropic", by_messages(**SEARCHES), {"web_searches": 3}),
    ],
)
def test_all_that_the_list_knows_is_priced(vendor, model, format, reply, more, booked):
    cost = listed(vendor, model, **PLAIN, **more)
    assert cost.expected != listed(vendor, model, **PLAIN)
    assert booked(vendor, model, format, reply) == (cost, 1100, False)


@pytest.mark.parametrize(
    ("vendor", "model", "format", "reply"),
    [
        ("openai", "gpt-5.2", "chat", by_chat("scale")),
        ("openai", "gpt-5.2", "chat", by_chat(holograms={"seconds": 2})),
        ("openai", "gpt-audio", "chat", by_chat(prompt_tokens_details={"audio_tokens": 5000})),
        ("openai", "gpt-5.2", "responses", by_responses({"type": "image_generation_call"})),
        ("groq", "openai/gpt-oss-120b", "responses", by_responses(SEARCH)),
        ("anthropic", SONNET, "anthropic", by_messages(inference_geo="us")),
        ("anthropic", SONNET, "anthropic", by_messages(iterations=[{"type": "new"}])),
    ],
)
def test_what_has_no_price_makes_an_estimate(vendor, model, format, reply, booked):
    assert booked(vendor, model, format, reply) == (listed(vendor, model, **PLAIN), 1100, True)


def test_a_compaction_and_an_advisor_are_counted(booked):
    compaction = {"type": "compaction", "input_tokens": 150_000, "output_tokens": 900}
    advice = {"type": "advisor_message", "model": "claude-opus-5", **PLAIN}
    reply = by_messages(iterations=[compaction, advice, {"type": "message", **PLAIN}])
    own = listed("anthropic", SONNET, input_tokens=151_000, output_tokens=1000).expected
    cost = own + listed("anthropic", "claude-opus-5", **PLAIN).expected
    assert booked("anthropic", SONNET, "anthropic", reply) == (pytest.approx(cost), 153_100, False)


def test_xais_own_figure_is_used(booked):
    reply = by_chat(cost_in_usd_ticks=1_234_000_000, num_sources_used=4)
    assert booked("xai", "grok-4.7", "chat", reply) == (0.1234, 1100, False)


def test_a_configs_price_covers_only_tokens(booked):
    price = {"input": 1, "output": 10}
    for reply, is_estimate in ((by_chat("default"), False), (by_chat("priority"), True)):
        assert booked("openai", "gpt-5.2", "chat", reply, price=price) == (0.002, 1100, is_estimate)


def test_a_configs_price_spares_the_list(server):
    server.script(by_chat("priority", **AUDIO))
    entry = server.entry(price={"input": 1, "output": 10})
    code = (
        "import agentdb, json, sys\n"
        "with agentdb.open(config=json.loads(sys.argv[1])) as db:\n"
        "    print(db.run('Go').estimated_cost_usd, 'genai_prices' in sys.modules)"
    )
    config = json.dumps(NO_MODELS | {"providers": [entry]})
    assert subprocess.check_output([sys.executable, "-c", code, config]).split() == [
        b"0.002",
        b"False",
    ]


def test_a_dearer_tier_is_reserved_at_its_price(open_db, server):
    server.script(by_chat(), by_chat())
    db = open_db(server.entry("openai", model="gpt-5.2", format="chat", apiKey="k"))
    for extra in ({}, {"service_tier": "priority"}):
        agent = agentdb.Agent("a", settings={"extra_body": extra})
        db.run("Go", agent=agent, budget_usd=0.1, memory=False)
    usual, dearer = (request.body["max_completion_tokens"] for request in server.seen)
    assert dearer < usual * 0.55


def as_one_body(exchange):
    """The fields of a reply's events, with the last of each count."""
    text, body, usage = exchange["body"], {}, {}
    lines = [line[5:] for line in text.splitlines() if line.startswith("data: {")]
    for event in map(json.loads, lines or [text]):
        body |= (event := event.get("message") or event.get("response") or event)
        usage |= event.get("usage") or {}
    return body | {"usage": usage}


def test_every_real_reply_costs_what_the_vendor_or_the_list_says(booked, data):
    files = sorted([*(data / "streams").glob("*.json"), *(data / "recordings").glob("*.json")])
    vendors = set()
    for exchange in (e for file in files for e in json.loads(file.read_text())["exchanges"]):
        url = exchange["url"].replace("googleapis", "gemini")
        vendor = next((name for name in VENDORS if f"{name}." in url), None)
        body = as_one_body(exchange)
        if vendor in (None, "ollama") or not (body["usage"] or "usageMetadata" in body):
            continue  # it is free, or an error
        format = next((name for name, path in PATHS.items() if path in url), "gemini")
        model = body.get("model") or body["modelVersion"]
        if (cost := body["usage"].get("cost")) is None:
            flavor = format if format in ("chat", "responses") and vendor != "groq" else "default"
            price_list = VENDORS[vendor].price_list
            found = genai_prices.extract_usage(body, provider_id=price_list, api_flavor=flavor)
            # Two things that are billed, and that its extractors miss.
            if searches := [i for i in body.get("output", ()) if i["type"] == "web_search_call"]:
                found.usage.web_searches = len(searches)
            if total := body["usage"].get("total_tokens"):
                found.usage.output_tokens = total - found.usage.input_tokens
            cost = float(found.calc_price().total_price)
        reply = Raw(exchange["body"], 200, {"content-type": exchange["content_type"]})
        paid, _, is_estimate = booked(vendor, model, format, reply)
        ran_code = '"container":{' in exchange["body"]  # its hours are in no usage
        assert (paid, is_estimate) == (pytest.approx(cost), ran_code), url
        vendors.add(vendor)
    assert vendors == {"openai", "anthropic", "groq", "openrouter", "gemini"}
