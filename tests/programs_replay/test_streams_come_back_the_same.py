"""A replayed stream has the events that were sent. Only the cuts in its text may differ."""

import asyncio
import json

import anthropic
import openai
import pytest
from google import genai
from support import bytes_on_disk, column
from support.recording import SECRET, chat, post
from support.server import Raw, Say, events

# The fields whose text comes in pieces, and those that only count or pad the pieces.
TEXTS = ("delta", "text", "thinking", "partial_json", "content", "reasoning", "arguments")
OF_A_PIECE = ("sequence_number", "obfuscation", "usage_metadata", "sdk_http_response")


def exchanges_in(data):
    files = sorted([*(data / "streams").glob("*.json"), *(data / "recordings").glob("*.json")])
    return [each for file in files for each in json.loads(file.read_text())["exchanges"]]


def format_of(exchange):
    marks = {"/messages": "anthropic", "/responses": "responses", "/chat/": "chat", "": "gemini"}
    return next(name for mark, name in marks.items() if mark in exchange["url"])


def as_sent(exchange):
    body = exchange["body"].encode()
    pieces = (body[start : start + 997] for start in range(0, len(body), 997))
    return Raw(pieces, exchange["status"], {"content-type": exchange["content_type"]})


def gemini_client(recording):
    options = {"base_url": recording.env["GOOGLE_GEMINI_BASE_URL"]}
    return genai.Client(api_key="k", http_options=options)


def seen_by_its_sdk(recording, exchange):
    name, is_stream = format_of(exchange), "event-stream" in exchange["content_type"]
    if name == "gemini":
        with gemini_client(recording) as client:
            chunks = client.models.generate_content_stream(model="m", contents="Hi")
            return [chunk.model_dump(mode="json", exclude_none=True) for chunk in chunks]
    if name == "anthropic":
        client = anthropic.Anthropic(base_url=recording.anthropic_base_url, max_retries=0)
        api, request = client.messages, chat("Hi", max_tokens=9)
    else:
        client = openai.OpenAI(base_url=recording.openai_base_url, max_retries=0)
        api, request = client.chat.completions, chat("Hi")
        if name == "responses":
            api, request = client.responses, {"model": "m", "input": "Hi"}
    seen = []
    with client:
        try:
            reply = api.create(**request, stream=is_stream)
            for event in reply if is_stream else [reply]:
                seen.append(event.to_dict(warnings=False))
        except (openai.APIError, anthropic.APIError) as error:
            seen.append({"raised": type(error).__name__, "body": error.body})
    return seen


def uncut(stream):
    """Each event without its texts, and those. Pieces that differ in nothing else are joined."""

    def take_texts(value, texts):
        if isinstance(value, list):
            return [take_texts(item, texts) for item in value]
        if not isinstance(value, dict):
            return value
        named = [name for name in TEXTS if isinstance(value.get(name), str)]
        texts += [value[name] for name in named]
        return {k: "" if k in named else take_texts(v, texts) for k, v in value.items()}

    found, places = [], {}
    for event in stream:
        texts = []
        rest = take_texts({k: v for k, v in event.items() if k not in OF_A_PIECE}, texts)
        if not texts or places.setdefault(repr(rest), len(found)) == len(found):
            found.append([rest, texts])
        else:
            earlier = found[places[repr(rest)]]
            earlier[1] = [a + b for a, b in zip(earlier[1], texts, strict=True)]
    return [rest for rest, _ in found], "".join(text for _, texts in found for text in texts)


@pytest.mark.untraced
def test_each_real_exchange_gives_its_sdk_the_same_events(data, db, server):
    exchanges = exchanges_in(data)
    for exchange in exchanges:
        server.script(as_sent(exchange))
        with db.record() as recording:
            live = seen_by_its_sdk(recording, exchange)
        with db.record(replay=recording.run_id) as recording:
            replayed = seen_by_its_sdk(recording, exchange)
        assert uncut(replayed) == uncut(live), exchange["url"]
        assert replayed[-1].get("usage_metadata") == live[-1].get("usage_metadata")
    assert len(server.seen) == len(exchanges) > 35


def langchain_turns(recording, name, turns):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    if name == "anthropic":
        model = ChatAnthropic(model="m", base_url=recording.anthropic_base_url, max_tokens=9)
    else:
        url = recording.openai_base_url
        model = ChatOpenAI(model="m", base_url=url, use_responses_api=name == "responses")
    history = []
    for _ in range(turns):
        first, *rest = model.stream([*history, "Go on"])
        said = sum(rest, first)
        history += ["Go on", said]
        history += [ToolMessage("Done", tool_call_id=call["id"]) for call in said.tool_calls]
        yield said.content, said.tool_calls, said.usage_metadata


def pydantic_turns(recording, name, turns):
    from pydantic_ai import direct, messages, models, providers

    async def ask():
        urls = {"anthropic": "ANTHROPIC_BASE_URL", "gemini": "GOOGLE_GEMINI_BASE_URL"}
        url = recording.env[urls.get(name, "OPENAI_BASE_URL")]
        kind = {"chat": "openai-chat", "responses": "openai-responses", "gemini": "google"}
        kind = kind.get(name, name)
        provider = providers.infer_provider_class(kind)(api_key="k", base_url=url)
        model = models.infer_model(
            f"{kind}:{'gpt-5' if name == 'responses' else 'm'}", lambda _: provider
        )
        async with model, direct.model_request_stream(model, history) as stream:
            async for _ in stream:
                pass
        return stream.get()

    history, results = [], []
    for _ in range(turns):
        history.append(messages.ModelRequest([*results, messages.UserPromptPart("Go on")]))
        history.append(said := asyncio.run(ask()))
        results = [
            messages.ToolReturnPart(call.tool_name, "Done", call.tool_call_id)
            for call in said.tool_calls
        ]
        yield said.text, said.thinking, [call.args for call in said.tool_calls], said.usage


def agents_turns(recording, name, turns):
    import agents

    async def done(*_):
        return "Done"

    async def ask(history):
        async with openai.AsyncOpenAI(base_url=recording.openai_base_url) as client:
            kind = (
                agents.OpenAIChatCompletionsModel if name == "chat" else agents.OpenAIResponsesModel
            )
            agent = agents.Agent(
                "a", model=kind("m", client), tools=tools, tool_use_behavior="stop_on_first_tool"
            )
            config = agents.RunConfig(tracing_disabled=True)
            result = agents.Runner.run_streamed(agent, history, run_config=config)
            async for _ in result.stream_events():
                pass
        return result

    names = ("get_capital", "llm_version", "get_something_by_name")
    tools = [agents.FunctionTool(n, "", {"type": "object", "properties": {}}, done) for n in names]
    history = []
    for _ in range(turns):
        result = asyncio.run(ask([*history, {"role": "user", "content": "Go on"}]))
        history = result.to_input_list()
        yield history


FORMATS_OF = {
    langchain_turns: ("chat", "responses", "anthropic"),
    pydantic_turns: ("chat", "responses", "anthropic", "gemini"),
    agents_turns: ("chat", "responses"),
}


@pytest.mark.untraced
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("talk", "name"), [(talk, name) for talk, names in FORMATS_OF.items() for name in names]
)
def test_a_framework_replays_and_resumes_on_each_real_stream(talk, name, data, db, server):
    streams = [
        each
        for each in exchanges_in(data)
        if format_of(each) == name
        and "event-stream" in each["content_type"]
        and "event: error" not in each["body"]
    ]
    for exchange in streams:
        server.respond = lambda _, exchange=exchange: as_sent(exchange)
        with pytest.raises(KeyboardInterrupt), db.record() as recording:
            live = list(talk(recording, name, 2))
            raise KeyboardInterrupt
        with db.record(replay=recording.run_id) as again:
            assert list(talk(again, name, 2)) == live
        with db.record(resume=recording.run_id, repeat="all") as again:
            assert list(talk(again, name, 3))[:2] == live
    assert len(server.seen) == 3 * len(streams) > 0


def named(*sent):
    return Raw("".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in sent))


def live_and_replayed(db, path, **fields):
    for options in ({}, {"replay": "last"}):
        with db.record(**options) as recording:
            base = recording.anthropic_base_url if "messages" in path else None
            yield post(recording, chat("Hi", stream=True, **fields), path, base).text


def data_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def test_an_item_that_is_encrypted_anew_and_a_refusal_come_back_and_are_stored_once(db, server):
    no = "I cannot help with picking that lock, since it is not yours."
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "first" * 20}
    message = {"type": "message", "content": [{"type": "refusal", "refusal": no}]}
    output = [thought | {"encrypted_content": "again" * 20}, message]
    server.script(
        named(
            {"type": "response.output_item.done", "item": thought, "$=": 1, "$$~": 2},
            *({"type": "response.refusal.delta", "delta": piece} for piece in (no[:9], no[9:])),
            {"type": "response.refusal.done", "refusal": no},
            {"type": "response.output_item.done", "item": message},
            {"type": "response.completed", "response": {"output": output}},
        )
    )
    live, replayed = live_and_replayed(db, "/responses")
    assert uncut(data_in(replayed)) == uncut(data_in(live))
    assert replayed.count("event: response.") == 5
    assert (
        "".join(column(db, "SELECT body FROM payloads JOIN model_calls ON seq = entry")).count(no)
        == 1
    )


def test_a_refusals_details_come_back_and_arguments_are_joined_across_a_ping(db, server):
    text = json.dumps({"note": f"Use {SECRET} for the harbour"})
    block = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
    first, second = (
        {"type": "content_block_delta", "index": 0, "delta": {"partial_json": piece}}
        for piece in (text[:25], text[25:])
    )
    details = {"stop_reason": "refusal", "stop_details": {"category": "cyber"}}
    server.script(
        named(
            {"type": "message_start", "message": {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *(first, {"type": "ping"}, second),
            {"type": "message_delta", "delta": details},
        )
    )
    live, replayed = live_and_replayed(db, "/v1/messages")
    assert uncut(data_in(replayed)) == uncut(data_in(live))
    assert data_in(replayed)[2]["delta"]["partial_json"] == text
    assert SECRET[12:].lower().encode() not in bytes_on_disk()
    assert (
        db.forget(matching="harbour", derived=True).complete and b"harbour" not in bytes_on_disk()
    )


def call_piece(index, arguments, **function):
    calls = [{"index": index, "function": {"arguments": arguments, **function}}]
    return {"choices": [{"delta": {"tool_calls": calls}}]}


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, '{"a": ', "f"), (1, '{"a": ', "f"), (0, "1}", None), (1, "2}", None)],
        [(0, '{"a": ', "f"), (0, "1}", None), (0, '{"a": ', "f"), (0, "2}", None)],
    ],
    ids=["in turns", "with one index"],
)
def test_each_calls_arguments_are_joined_by_themselves(pieces, db, server):
    chunks = [call_piece(i, text, **({"name": name} if name else {})) for i, text, name in pieces]
    server.script(events(*chunks, {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}))
    _, replayed = live_and_replayed(db, "/chat/completions")
    deltas = [event["choices"][0]["delta"] for event in data_in(replayed)[:-1]]
    texts = [delta["tool_calls"][0]["function"]["arguments"] for delta in deltas]
    assert list(filter(None, texts)) == ['{"a": 1}', '{"a": 2}']
    assert db.trace("last").events[1].detail == "calls f, f"


def test_log_probabilities_come_back_unless_they_spell_a_secret(db, server):
    def spelled(*tokens):
        odds = ({"content": [{"token": token, "logprob": -1}]} for token in tokens)
        choices = [{"delta": {"content": o["content"][0]["token"]}, "logprobs": o} for o in odds]
        return events(*({"choices": [c]} for c in [*choices, {"finish_reason": "stop"}]))

    server.script(spelled("Yes", " sir"), spelled(SECRET[:9], SECRET[9:]))
    live, replayed = map(data_in, live_and_replayed(db, "/chat/completions"))
    assert uncut(replayed) == uncut(live)
    _, replayed = live_and_replayed(db, "/chat/completions")
    assert SECRET in replayed and SECRET[9:].lower().encode() not in bytes_on_disk()


def test_a_long_stream_takes_little_more_room_than_its_text(db, server):
    server.script(Say([f"word{n} " for n in range(3000)]))
    live, replayed = live_and_replayed(db, "/chat/completions")
    assert uncut(data_in(replayed)) == uncut(data_in(live))
    size = column(db, "SELECT length(body) FROM payloads JOIN model_calls ON seq = entry")[0]
    assert size < len(db.result("last").answer) + 1500


def test_events_that_are_in_no_format_come_back_as_they_were(db, server):
    deep = '{"a":' * 300 + "1" + "}" * 300
    odd = ["not json", '{"choices":7}', deep, '{"choices":[{"finish_reason":"stop"}]}', "[DONE]"]
    server.script(Raw("".join(f"data: {data}\n\n" for data in odd)))
    live, replayed = live_and_replayed(db, "/chat/completions")
    assert replayed == live and live.count("data: ") == 5
