"""A provider on loopback that says what a test tells it to, in all four wire formats."""

import contextlib
import json
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import strict


@dataclass
class Say:
    text: str | list = ""  # a list is streamed piece by piece
    calls: list = field(default_factory=list)  # (name, arguments) or (name, arguments, id)
    usage: tuple | None = (100, 20)
    thinking: str | None = None
    length: bool = False


@dataclass
class Raw:
    body: object  # text, JSON data, or an iterator of text
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Cut:
    """The first part of a reply, and then silence or an error event."""

    reply: Say
    error: dict | None = None


class Stalling:
    """A reply that stops after these pieces, until the client has hung up."""

    def __init__(self, *pieces):
        self.pieces, self.began, self.hung_up = pieces, threading.Event(), threading.Event()

    def __iter__(self):
        try:
            for piece in self.pieces:
                yield f"data: {json.dumps({'choices': [{'delta': {'content': piece}}]})}\n\n"
            self.began.set()
            for _ in range(200):
                time.sleep(0.1)
                yield ": still here\n\n"
        finally:
            self.hung_up.set()


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: dict | bytes

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def results(self):
        return [m["content"] for m in self.body["messages"] if m["role"] == "tool"]

    @property
    def system(self):
        return self.body["messages"][0]["content"]


def call(tool, /, **arguments):
    return Say(calls=[(tool, arguments)])


def fail(status, message="it failed", headers=None, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers or {})


def events(*chunks):
    return Raw("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))


def free_port():
    """It is left in TIME_WAIT, so that the system gives it to no other test's server meanwhile."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(address := listener.getsockname()),
    ):
        listener.accept()[0].close()
    return address[1]


def dead_url():
    return f"http://127.0.0.1:{free_port()}/v1"


def await_port(port):
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


class Server:
    def __init__(self):
        self.seen = []
        self.is_strict = True  # with agentdb's own requests
        self.vendor = None
        self.refused = []
        self._thoughts = set()
        self.respond = lambda request: (
            self._script.popleft() if self._script else fail(400, "unscripted")
        )
        self._script = deque()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.socket.listen(128)  # with the default of 5, a burst of clients is reset
        self._http.owner = self
        self._http.handle_error = lambda *_: None  # a client may hang up, or be killed
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()

    def script(self, *replies):
        self._script.extend(replies)

    def entry(self, name="custom-local", **fields):
        self.vendor = name
        return {"name": name, "model": "m", "baseUrl": self.url, **fields}

    def answer(self, request):
        is_ours = request.headers.get("user-agent") == "agentdb" and request.method == "POST"
        if self.is_strict and is_ours and request.path.endswith(tuple(_FORMATS)):
            try:
                strict.check(request, self.vendor, self._thoughts)
            except (AssertionError, ValueError, LookupError) as error:
                self.refused.append(f"{error!r}"[:1500])
                return fail(400, str(error))
        reply = self.respond(request)
        self._thoughts.add(getattr(reply, "thinking", None))
        return reply

    def stop(self):
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        length = int(self.headers.get("content-length", 0))
        content = self.rfile.read(length)
        if len(content) < length:  # the client was killed or cancelled while it was sending
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        is_json = "json" in headers.get("content-type", "json")
        body = json.loads(content or "{}") if is_json else content
        request = Seen(self.command, self.path, headers, body)
        self.server.owner.seen.append(request)
        reply = self.server.owner.answer(request)
        reply = Say(reply) if isinstance(reply, str) else reply
        if not isinstance(reply, Raw):
            reply = Raw(_stream(reply, request), headers={"content-type": "text/event-stream"})
        body = json.dumps(reply.body) if isinstance(reply.body, dict | list) else reply.body
        self.send_response(reply.status)
        for name, value in {"transfer-encoding": "chunked", **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            for piece in [body] if isinstance(body, str | bytes) else body:
                data = piece.encode() if isinstance(piece, str) else piece
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if data else b"")
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST = do_PUT = do_PATCH = handle_any

    def log_message(self, *_):
        pass


def _stream(reply, request):
    say = reply.reply if isinstance(reply, Cut) else reply
    pieces = [say.text] * bool(say.text) if isinstance(say.text, str) else say.text
    turn = request.text.count('"role"') + request.text.count("call_id")
    calls = [
        (c[0], c[1], c[2] if len(c) > 2 else f"call_{turn}_{i}") for i, c in enumerate(say.calls)
    ]
    encode = next(f for path, f in _FORMATS.items() if request.path.endswith(path))
    frame = "{}\n" if encode is _ollama else "data: {}\n\n"
    for event in encode(say, pieces, calls):
        if event is _END_OF_CONTENT and isinstance(reply, Cut):
            yield frame.format(json.dumps(reply.error)) if reply.error else ""
            return
        if event is not _END_OF_CONTENT:
            yield frame.format(
                event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
            )


_END_OF_CONTENT = object()


def _as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _chat(say, pieces, calls):
    def chunk(finish=None, **delta):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    if say.thinking:
        yield chunk(reasoning_content=say.thinking)
    yield from (chunk(content=piece) for piece in pieces)
    for index, (name, arguments, id) in enumerate(calls):
        yield chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name}}])
        for part in (_as_text(arguments)[:5], _as_text(arguments)[5:]):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": part}}])
    yield _END_OF_CONTENT
    yield chunk("length" if say.length else "tool_calls" if calls else "stop")
    if say.usage:
        yield {
            "choices": [],
            "usage": {"prompt_tokens": say.usage[0], "completion_tokens": say.usage[1]},
        }
    yield "[DONE]"


def _anthropic(say, pieces, calls):
    used = say.usage or (0, 0)
    yield {
        "type": "message_start",
        "message": {"usage": {"input_tokens": used[0], "output_tokens": 1}},
    }
    blocks = [({"type": "thinking"}, [{"thinking": say.thinking}, {"signature": "sig"}])] * bool(
        say.thinking
    )
    blocks += [({"type": "text", "text": ""}, ({"text": piece} for piece in pieces))] * bool(
        say.text
    )
    blocks += [
        (
            {"type": "tool_use", "id": id, "name": name, "input": {}},
            [{"partial_json": _as_text(arguments)}],
        )
        for name, arguments, id in calls
    ]
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
    yield _END_OF_CONTENT
    stop = "max_tokens" if say.length else "tool_use" if calls else "end_turn"
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": stop},
        "usage": {"output_tokens": used[1]},
    }
    yield {"type": "message_stop"}


def _responses(say, pieces, calls):
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": say.thinking}
    ] * bool(say.thinking)
    items += [
        {
            "type": "function_call",
            "id": f"fc_{id}",
            "call_id": id,
            "name": name,
            "arguments": _as_text(arguments),
        }
        for name, arguments, id in calls
    ]
    yield from ({"type": "response.output_text.delta", "delta": piece} for piece in pieces)
    yield from ({"type": "response.output_item.done", "item": item} for item in items)
    yield _END_OF_CONTENT
    response = {
        "usage": say.usage and {"input_tokens": say.usage[0], "output_tokens": say.usage[1]}
    }
    if say.length:
        response["incomplete_details"] = {"reason": "max_output_tokens"}
    yield {
        "type": "response.incomplete" if say.length else "response.completed",
        "response": response,
    }


def _ollama(say, pieces, calls):
    if say.thinking:
        yield {"message": {"thinking": say.thinking}}
    yield from ({"message": {"content": piece}} for piece in pieces)
    yield from (
        {"message": {"tool_calls": [{"function": {"name": n, "arguments": a}}]}}
        for n, a, _ in calls
    )
    yield _END_OF_CONTENT
    counts = dict(zip(("prompt_eval_count", "eval_count"), say.usage or (), strict=False))
    yield {"done": True, "done_reason": "length" if say.length else "stop", **counts}


_FORMATS = {
    "/chat/completions": _chat,
    "/messages": _anthropic,
    "/responses": _responses,
    "/api/chat": _ollama,
}
