"""Forks of forks, results among others like them, and what a vendor has signed."""

import asyncio
import base64
import json
from pathlib import Path

import anthropic
import pytest
from support.recording import chat, completion, post
from support.server import Raw

import agentdb

JSON = {"content-type": "application/json"}


def turn(id, text):
    call = {"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": id, "content": text}
    return [{"role": "assistant", "tool_calls": [call]}, result]


def look_three_times(recording, id):
    body = chat("Go")
    for _ in range(3):
        post(recording, body)
        body["messages"] += turn(id, "same")
    post(recording, body)


@pytest.mark.parametrize("id", ["call_look", "", "the client's own"])
def test_only_that_result_is_replaced(db, server, id):
    server.respond = lambda _: completion(None, ("look", {}))
    with db.record() as first:
        look_three_times(first, id)
    with db.record(fork=first.run_id, at=4, result="new", repeat=["all"]) as fork:
        look_three_times(fork, id)
    assert [m["content"] for m in server.seen[-1].body["messages"][2::2]] == ["same", "new", "same"]
    with db.record(replay=fork.run_id) as replay:
        look_three_times(replay, id)


def test_a_second_fork_at_a_step_gives_its_own_result(db):
    stock = agentdb.recorded(lambda: "three")
    with db.record() as run:
        stock(), stock()
    for result in ("two", "one"):
        with db.record(fork=run.run_id, at=1, result=result) as run:
            assert (stock(), stock()) == (result, "three")


def test_a_step_of_a_fork_is_sent_again_with_each_instruction_once(db, server):
    server.respond = lambda _: completion("Hello")
    with db.record() as recording:
        post(recording, chat("Go"))
    first = db.fork(recording.run_id, 1, instruction="One.")
    assert asyncio.run(db.afork(first.id, 1, instruction="Two.")).output == "Hello"
    assert server.seen[-1].system == "One.\n\nTwo."


def test_signed_reasoning_keeps_its_paths_in_a_stream(db, open_db, server, tmp_path, monkeypatch):
    def block(index, start, *deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}

    def ask(recording):
        sdk = anthropic.Anthropic(base_url=recording.anthropic_base_url)
        with sdk.messages.stream(**chat("Go"), max_tokens=9) as stream:
            thought, said = stream.get_final_message().content
        return thought.thinking, said.text

    path, usage = f"{Path.cwd()}/a", {"input_tokens": 1, "output_tokens": 1}
    events = [
        {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}},
        *block(
            0,
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": f"Read {path}"},
            {"type": "signature_delta", "signature": "c2ln"},
        ),
        *block(1, {"type": "text", "text": ""}, *({"type": "text_delta", "text": c} for c in path)),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    sent = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    server.script(Raw(sent.encode(), 200, {"content-type": "text/event-stream"}))
    with db.record() as first:
        ask(first)
    (elsewhere := tmp_path / "elsewhere").mkdir(), monkeypatch.chdir(elsewhere)
    db.snapshot(copy := elsewhere / ".agentdb" / "agent.db")
    with open_db(path=copy).record(replay=first.run_id) as again:
        assert ask(again) == (f"Read {path}", f"{elsewhere}/a")


PIXEL = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 8).decode()
URL, LOOK = f"data:image/png;base64,{PIXEL}", {"name": "look"}
CALL = {"id": "c1", "type": "function", "function": LOOK | {"arguments": "{}"}}
SOURCE = {"type": "base64", "media_type": "image/png", "data": PIXEL}
# The vendor, the path, the field of the messages, an image, a call, its result, and a reply.
FORMATS = {
    "chat": (
        *("OPENAI_BASE_URL", "/chat/completions", "messages"),
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "seen"},
        lambda call: {"choices": [{"index": 0, "message": call, "finish_reason": "tool_calls"}]},
    ),
    "responses": (
        *("OPENAI_BASE_URL", "/responses", "input"),
        {"role": "user", "content": [{"type": "input_image", "image_url": URL}]},
        {"type": "function_call", "call_id": "c1", "arguments": "{}"} | LOOK,
        {"type": "function_call_output", "call_id": "c1", "output": "seen"},
        lambda call: {"status": "completed", "output": [call]},
    ),
    "anthropic": (
        *("ANTHROPIC_BASE_URL", "/v1/messages", "messages"),
        {"role": "user", "content": [{"type": "image", "source": SOURCE}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "input": {}} | LOOK]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "seen"}],
        },
        lambda call: call | {"type": "message", "stop_reason": "tool_use"},
    ),
    "ollama": (
        *("OLLAMA_HOST", "/api/chat", "messages"),
        {"role": "user", "content": "Go", "images": [PIXEL]},
        {"role": "assistant", "tool_calls": [{"function": LOOK | {"arguments": {}}}]},
        {"role": "tool", "content": "seen"},
        lambda call: {"message": call, "done": True},
    ),
    "gemini": (
        *("GOOGLE_GEMINI_BASE_URL", "/v1beta/models/m:generateContent", "contents"),
        {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": PIXEL}}]},
        {"role": "model", "parts": [{"functionCall": LOOK | {"args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": LOOK | {"response": {"result": "seen"}}}]},
        lambda call: {"candidates": [{"content": call, "finishReason": "STOP"}]},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_takes_each_change_with_or_without_its_program(db, server, name):
    variable, path, field, image, call, result, reply_with = FORMATS[name]
    server.respond = lambda _: Raw(reply_with(call), 200, JSON)

    def program(recording):
        for messages in ([image], [image, call, result]):
            body = {field: messages} | ({} if name == "gemini" else {"model": "m", "stream": False})
            post(recording, body, path, recording.env[variable]).raise_for_status()

    with db.record() as first:
        program(first)
    changes = {"result": "unseen", "instruction": "Be brief.", "model": "other"}
    with db.record(fork=first.run_id, at=2, repeat=["all"], **changes) as fork:
        program(fork)
    with db.record(replay=fork.run_id) as replay:
        program(replay)
    db.fork(first.run_id, 2, **changes)
    live, alone = server.seen[2:]
    assert (alone.path, alone.body) == (live.path, live.body)
    sent = live.path + json.dumps(live.body)
    assert all(text in sent for text in (*changes.values(), PIXEL)) and '"seen"' not in sent
