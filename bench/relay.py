"""OpenAI's SDK against a server that answers at once: directly, and under `agentdb record`."""

import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.datasets import scifact_sentences
from bench.measure import table, target, timed

_CALLS, _ROUNDS, _TURNS = 200, 5, 200
_SENTENCES = {"Short": (1, 3), "Long": (2, 10)}  # in a question, and in a reply
_PROGRAM = "import sys; from bench import relay; getattr(relay, sys.argv[1])(*sys.argv[2:])"


def run(data: Path) -> None:
    with serving(data) as url:
        _times(url)
        _sizes(url)


@contextmanager
def serving(data: Path) -> Iterator[str]:
    Path("sentences.json").write_text(json.dumps(scifact_sentences(data)[:20_000]))
    with subprocess.Popen(_command("serve"), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def _command(*arguments: object) -> list[str]:
    start = f"import sys; sys.path.append({str(Path(__file__).parent.parent)!r}); {_PROGRAM}"
    return [sys.executable, "-c", start, *map(str, arguments)]


def _recorded(url: str, file: str, *arguments: object) -> str:
    agentdb = Path(sys.executable).with_name("agentdb")
    command = ["env", f"OPENAI_BASE_URL={url}", agentdb, "record", "--db", file, "--"]
    done = subprocess.run([*command, *_command(*arguments)], check=True, capture_output=True)
    return done.stdout.decode()


def _times(url: str) -> None:
    rows = json.loads(_recorded(url, "times.db", "time_calls", url, "{openai_base_url}"))
    table(("A call", "Direct, ms", "Recorded, ms"), rows)
    for what, direct, recorded in rows:
        target(what, recorded / direct, most=2)


def _sizes(url: str) -> None:
    rows = []
    for name in _SENTENCES:
        text = int(_recorded(url, f"{name}.db", "converse", "{openai_base_url}", name))
        subprocess.run(
            _command("converse", url, name, f"{name}.yaml"), check=True, capture_output=True
        )
        sizes = (text, *(Path(f"{name}.{end}").stat().st_size for end in ("db", "yaml")))
        rows.append((name, *(size / 1000 for size in sizes)))
    table((f"{_TURNS} turns", "Text, KB", "Our file, KB", "vcrpy's cassette, KB"), rows)
    for name, text, ours, _ in rows:
        target(f"{name} turns, to their text", ours / text, most=3)


def time_calls(*urls: str) -> None:
    """The two take turns."""
    from openai import OpenAI

    def call(client: OpenAI, number: int, stream: bool) -> None:
        messages = [{"role": "user", "content": f"What does trial {number} show?"}]
        reply = client.chat.completions.create(model="Short", messages=messages, stream=stream)
        assert list(reply)

    clients, rows = [OpenAI(base_url=url, api_key="unused") for url in urls], []
    for what, stream in (("Whole", False), ("Streamed, a word a chunk", True)):
        times: list[list[float]] = [[], []]
        for _ in range(_ROUNDS):
            for client, own in zip(clients, times, strict=True):
                own += [timed(call, client, number, stream)[0] for number in range(_CALLS)]
        rows.append((what, *(1000 * statistics.median(own) for own in times)))
    print(json.dumps(rows))


def converse(url: str, kind: str, cassette: str | None = None) -> None:
    """Prints the bytes of its text."""
    from contextlib import nullcontext

    import vcr
    from openai import OpenAI

    sentences, messages = json.loads(Path("sentences.json").read_text()), []
    with vcr.use_cassette(cassette, record_mode="all") if cassette else nullcontext():
        client, chance = OpenAI(base_url=url, api_key="unused"), random.Random(2)
        for _ in range(_TURNS):
            question = " ".join(chance.sample(sentences, _SENTENCES[kind][0]))
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(model=kind, messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    print(sum(len(message["content"].encode()) for message in messages))


def serve() -> None:
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    sentences, chance = json.loads(Path("sentences.json").read_text()), random.Random(1)

    class Instant(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, 1 << 20

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            text = " ".join(chance.sample(sentences, _SENTENCES[request["model"]][1]))
            kind, body = _reply(text, f"chatcmpl-{chance.getrandbits(96):x}", request.get("stream"))
            self.send_response(200)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Instant)
    print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()


def _reply(text: str, id: str, stream: bool) -> tuple[str, bytes]:
    head = {"id": id, "object": "chat.completion", "created": 1780000000, "model": "m"}
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}}
    if not stream:
        message = {"role": "assistant", "content": text}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return "application/json", json.dumps(head | usage | {"choices": choices}).encode()
    choices = [{"index": 0, "delta": {"content": f"{word} "}} for word in text.split()]
    events = [head | {"choices": [choice]} for choice in choices]
    events.append(head | usage | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    frames = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return "text/event-stream", frames.encode()
