"""Each recorded reply of a real provider is served over HTTP, in small pieces."""

import json

import pytest
from support.server import Raw

from agentdb.base.cancel import Cancel
from agentdb.providers.transport import Incoming, Transport
from agentdb.providers.vendors import Route
from agentdb.wire.faults import Fault

# For each exchange, an error class or: the text's start and length, the calls, the tokens (input,
# output, cached, reasoning) and the provider's own cost.
EXPECTED = {
    "anthropic-cache-usage": [
        ("# What is Python", 1561, [], (1114, 406, 1111, 0), None),
        ("Python is a begi", 164, [], (1532, 33, 1111, 0), None),
    ],
    "anthropic-no-such-model": ["no_such_model"],
    "anthropic-parallel-tools": [
        (
            "I'll help you fi",
            156,
            [
                ("retrieve_entity_info", "Alice"),
                ("retrieve_entity_info", "Bob"),
                ("retrieve_entity_info", "Charlie"),
                ("retrieve_entity_info", "Daisy"),
            ],
            (423, 202, 0, 0),
            None,
        ),
        ("Based on the ret", 340, [], (771, 77, 0, 0), None),
    ],
    "anthropic-stream-text": [("2", 1, [], (20, 5, 0, 0), None)],
    "anthropic-stream-thinking": [("Here are the bas", 1021, [], (43, 282, 0, 0), None)],
    "chat-stream-repeated-tool-id": [
        ("", 0, [("llm_version",)], (57, 17, 0, 0), 7.159e-05),
        ("The current vers", 52, [], (107, 15, 0, 0), 0.0001017),
    ],
    "chat-tool-call-empty-id": [
        ("", 0, [("get_current_time",)], (35, 74, 0, 0), None),
        ("The current time", 25, [], (66, 34, 0, 0), None),
    ],
    "groq-no-such-model": ["no_such_model"],
    "groq-stream-tool-use-failed": [
        "bad_tool_call",
        ("", 0, [("get_something_by_name", "example")], (304, 49, 0, 23), None),
        ("The tool returne", 57, [], (339, 58, 0, 38), None),
    ],
    "groq-tool-use-failed": [
        "bad_tool_call",
        ("", 0, [("get_something_by_name", "test")], (301, 52, 0, 22), None),
        ("The first call f", 140, [], (336, 96, 256, 59), None),
    ],
    "ollama-v1-tools": [
        ("Paris.", 6, [], (134, 122, 0, 0), None),
        ("", 0, [("final_result", "Paris", "France")], (206, 194, 0, 0), None),
    ],
    "openai-chat-stream-tools": [
        ("", 0, [("get_capital", "UK")], (53, 15, 0, 0), None),
        ("The capital of t", 32, [], (78, 9, 0, 0), None),
    ],
    "openrouter-rate-limit": ["rate_limit", "rate_limit", "rate_limit"],
    "openrouter-stream-reasoning": [("2 + 2 = 4", 9, [], (43, 36, 0, 13), 0.000669)],
    "responses-no-such-model": ["no_such_model"],
    "responses-reasoning-rejected": [
        ("A single, final ", 831, [], (13, 248, 0, 64), None),
        "invalid",
        ("Plenty.\n\nA few q", 969, [], (142, 355, 0, 128), None),
    ],
    "responses-stream-tools": [
        ("", 0, [("get_capital", "France")], (255, 16, 0, 0), None),
        ("The capital of F", 31, [], (278, 9, 0, 0), None),
    ],
}


def outcome(exchange, server):
    body = exchange["body"].encode()
    pieces = (body[start : start + 61] for start in range(0, len(body), 61))
    server.script(Raw(pieces, exchange["status"], {"content-type": exchange["content_type"]}))
    url = exchange["url"]
    format = "anthropic" if "/messages" in url else "responses" if "/responses" in url else "chat"
    route, transport, deltas = Route("custom-local", "m", server.url, format), Transport(10**6), []
    incoming = Incoming(route)
    try:
        transport.post(route, {}, incoming, deltas.extend, Cancel())
        reply = incoming.stream.read()
        message = reply.checked(route.author).message
    except Fault as fault:
        return fault.kind
    finally:
        transport.close()
    assert "".join(text for kind, text in deltas if kind == "text") == message.text
    assert len({call.id for call in message.tool_calls if call.id}) == len(message.tool_calls)
    calls = [(call.name, *call.arguments.values()) for call in message.tool_calls]
    usage = reply.usage
    counts = (usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens)
    return message.text[:16], len(message.text), calls, counts, reply.cost_usd


@pytest.mark.parametrize("name", EXPECTED)
def test_recording(name, data, server):
    server.is_strict = False  # the requests are empty: only the replies matter
    exchanges = json.loads((data / "recordings" / f"{name}.json").read_text())["exchanges"]
    assert [outcome(exchange, server) for exchange in exchanges] == EXPECTED[name]


def test_no_recording_is_left_out(data):
    assert {path.stem for path in (data / "recordings").glob("*.json")} == set(EXPECTED)
