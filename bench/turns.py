"""200 turns of a model call and a tool call that gives 1 KB, against an instant loopback server.

Median of three. Each agent has that one tool. agentdb streams each reply and syncs each step;
pydantic-ai stores nothing.
"""

import json
import multiprocessing
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import agentdb
from bench.measure import NO_MODELS, in_fresh_process, table, target, timed

_TURNS = 200


def run(_: Path | None) -> None:
    with serving(_TURNS) as url:
        ours, peer = (in_fresh_process(_ms_a_turn, w, url)[0] for w in (_agentdb, _pydantic_ai))
    table(("", "ms a turn"), [("agentdb", ours), ("pydantic-ai", peer)])
    target("A turn, to the peer's", ours / peer, most=0.2)


@contextmanager
def serving(turns: int) -> Iterator[str]:
    """A model that calls `page` so many times, and then answers."""
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), _Instant) as server:
        server.turns = turns
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            process.kill()


def page(number: int) -> str:
    """Read a page."""
    return os.urandom(512).hex()


def _ms_a_turn(work, url: str) -> float:
    work(url)
    return 1000 * statistics.median(work(url) for _ in range(3)) / _TURNS


def _agentdb(url: str) -> float:
    config = NO_MODELS | {
        "providers": [{"name": "custom-local", "baseUrl": url, "price": {"input": 0, "output": 0}}]
    }
    with agentdb.open(f"{os.urandom(4).hex()}.db", config=config) as db:
        agent = agentdb.Agent("reader", tools=[page])
        seconds, result = timed(lambda: db.run("Read", agent=agent, budget_turns=_TURNS + 1))
    assert result.answer == "Done", result
    return seconds


def _pydantic_ai(url: str) -> float:
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(url, "none")), tools=[page])
    limits = UsageLimits(request_limit=None)
    seconds, result = timed(lambda: agent.run_sync("Read", usage_limits=limits))
    assert result.output == "Done"
    return seconds


class _Instant(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"]))
        turn, streams = request.count(b'"tool_call_id"'), b'"stream":true' in request
        message = {"role": "assistant", "content": "Done"}
        if turn < self.server.turns:
            function = {"name": "page", "arguments": json.dumps({"number": turn})}
            call = {"index": 0, "id": f"call_{turn}", "type": "function", "function": function}
            message = {"role": "assistant", "tool_calls": [call]}
        choice = {"index": 0, "finish_reason": "tool_calls" if turn < self.server.turns else "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
        reply = {"id": "r", "object": "chat.completion", "created": 1, "model": "m", "usage": usage}
        body = json.dumps(
            reply | {"choices": [choice | {"delta" if streams else "message": message}]}
        )
        body = f"data: {body}\n\ndata: [DONE]\n\n" if streams else body
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        pass
