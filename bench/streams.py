"""200 streamed runs at once, against a server that takes 0.5 s for each reply.

Each run makes two model calls, with an async tool between them, and streams 20 pieces of text.
Median of five. agentdb syncs each step, and recalls nothing; pydantic-ai stores nothing.
"""

import asyncio
import json
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import agentdb
from bench.measure import NO_MODELS, in_fresh_process, table, target

_RUNS, _PIECES, _REPLY_SECONDS = 200, 20, 0.5
_ANSWER = "word " * _PIECES


def run(_: Path | None) -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=2 * _RUNS) as listening:
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(listening,))
        process.start()
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/v1"
        try:
            ours, peer = (in_fresh_process(_seconds, w, url) for w in (_agentdb, _pydantic_ai))
        finally:
            process.kill()
    table(("", "Seconds", "Peak MB"), [("agentdb", *ours), ("pydantic-ai", *peer)])
    target("200 runs, to the peer's", ours[0] / peer[0], most=1)


async def order_status(order_id: str) -> str:
    """Look an order up."""
    return "shipped"


def _seconds(prepare: Callable[[str], Callable[[], Awaitable[str]]], url: str) -> float:
    async def rounds() -> list[float]:
        one_run, times = prepare(url), []
        await one_run()
        for _ in range(5):
            started = time.perf_counter()
            answers = await asyncio.gather(*(one_run() for _ in range(_RUNS)))
            times.append(time.perf_counter() - started)
            assert set(answers) == {_ANSWER}, set(answers)
        return times

    return statistics.median(asyncio.run(rounds()))


def _agentdb(url: str) -> Callable[[], Awaitable[str]]:
    provider = {"name": "custom-local", "baseUrl": url, "price": {"input": 0, "output": 0}}
    quiet = {"alerts": {"burstThreshold": 10**6}}
    config = NO_MODELS | {"providers": [provider], "observability": quiet}
    db = agentdb.open(f"{os.urandom(4).hex()}.db", config=config)
    agent = agentdb.Agent("support", "Help.", tools=[order_status])

    async def one_run() -> str:
        events = db.astream("Where is A1?", agent=agent, memory=False)
        return "".join([event.text async for event in events if event.type == "text"])

    return one_run


def _pydantic_ai(url: str) -> Callable[[], Awaitable[str]]:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(url, "none"))
    agent = Agent(model, instructions="Help.", tools=[order_status])

    async def one_run() -> str:
        async with agent.run_stream("Where is A1?") as result:
            return "".join(
                [text async for text in result.stream_text(delta=True, debounce_by=None)]
            )

    return one_run


def _serve(listening: socket.socket) -> None:
    async def forever() -> None:
        await (
            await asyncio.start_server(_reply, sock=listening, backlog=2 * _RUNS)
        ).serve_forever()

    asyncio.run(forever())


async def _reply(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            size = int(head.lower().partition(b"content-length:")[2].split()[0])
            has_result = b'"tool_call_id"' in await reader.readexactly(size)
            await asyncio.sleep(_REPLY_SECONDS)
            body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in _chunks(has_result))
            body += "data: [DONE]\n\n"
            header = f"content-type: text/event-stream\r\ncontent-length: {len(body)}"
            writer.write(f"HTTP/1.1 200 OK\r\n{header}\r\n\r\n{body}".encode())
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


def _chunks(has_result: bool) -> list[dict[str, object]]:
    function = {"name": "order_status", "arguments": '{"order_id": "A1"}'}
    call = {"index": 0, "id": "call_1", "type": "function", "function": function}
    deltas = [{"content": "word "}] * _PIECES if has_result else [{"tool_calls": [call]}]
    choices = [{"index": 0, "delta": {"role": "assistant", **delta}} for delta in deltas]
    choices.append(
        {"index": 0, "delta": {}, "finish_reason": "stop" if has_result else "tool_calls"}
    )
    chunk = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    usage = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
    return [*(chunk | {"choices": [c]} for c in choices), chunk | {"choices": [], "usage": usage}]
