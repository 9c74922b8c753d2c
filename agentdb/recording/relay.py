"""The server that a program's SDKs call in place of their vendor: on loopback, at a secret path."""

import hmac
import secrets
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import cast

import msgspec

from agentdb.base.http import ConnectionPool
from agentdb.base.records import Json
from agentdb.base.text import brief
from agentdb.errors import StoreError
from agentdb.journal.kinds.steps import Delivery
from agentdb.recording.bodies import ProgramRequest, split_request
from agentdb.recording.client import BadRequest, Client, HungUp
from agentdb.recording.decorator import BEGIN_PATH, END_PATH, Begin, End
from agentdb.recording.forwarding import Forwarding
from agentdb.recording.program import Program, Refused
from agentdb.recording.upstreams import Upstream, Upstreams
from agentdb.wire.formats import FORMATS, api_of, error_body

_POLL_SECONDS = 0.02
_DO_NOT_RETRY = [("x-should-retry", "false")]


class Relay(ThreadingTCPServer):
    request_queue_size = 512
    daemon_threads = True

    def __init__(self, program: Program, upstreams: Upstreams) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._program = program
        self._mounts = upstreams.mounts
        self._secret = secrets.token_hex(16)
        self._pool = ConnectionPool()
        self._changed = threading.Condition()
        self._open: set[socket.socket] = set()
        self._forwarding: dict[Client, Forwarding] = {}
        self.url = f"http://127.0.0.1:{self.server_address[1]}/{self._secret}"
        threading.Thread(target=self.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()

    def close(self) -> None:
        """Calls that are still under way are broken off, and committed as such."""
        self.shutdown()
        self.server_close()
        with self._changed:
            while self._open:
                for connection in self._open:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
                self.service_actions()
                self._changed.wait(_POLL_SECONDS)
        self._pool.close()

    def service_actions(self) -> None:
        """Nobody should pay for the rest of a reply that nobody waits for."""
        for client, forwarding in self._forwarding.copy().items():
            if client.has_hung_up():
                forwarding.cancel.set()

    def converse(self, connection: socket.socket) -> None:
        with self._changed:
            self._open.add(connection)
        try:
            with suppress(HungUp, OSError):
                client = Client(connection)
                self._answer(client)
                while client.prepare_for_another():
                    self._answer(client)
        finally:
            with self._changed:
                self._open.remove(connection)
                self._changed.notify_all()

    def _answer(self, client: Client) -> None:
        api = None
        try:
            client.read_head()
            secret, _, path = client.path.removeprefix("/").partition("/")
            if not hmac.compare_digest(secret.encode(), self._secret.encode()):
                raise BadRequest(404, "There is nothing at this address.")
            upstream, path = self._upstream_of(path)
            api = api_of(client.method, path)
            body = client.read_body(self._program.host.config.limits.request_bytes)
            if upstream:
                self._relay(client, upstream, api, path, body)
            else:
                self._step(client, path, body)
        except BadRequest as error:
            self._refuse(client, error.status, api, error)
        except Refused as error:
            self._refuse(client, 400, api, error)
        except (HungUp, OSError):
            raise
        except Exception as error:  # a call that is not recorded must not seem to have worked
            problem = StoreError(f"A call could not be handled: {type(error).__name__}: {error}")
            self._refuse(client, 400, api, self._program.stop(problem))

    def _upstream_of(self, path: str) -> tuple[Upstream | None, str]:
        for mount, upstream in self._mounts.items():
            if (rest := path.removeprefix(mount)) != path and rest[:1] in ("", "/"):
                return upstream, rest
        return None, f"/{path}"

    def _relay(
        self, client: Client, upstream: Upstream, api: str | None, path: str, body: bytes
    ) -> None:
        if "websocket" in client.headers.get("upgrade", "").lower():
            raise BadRequest(426, "The relay takes no WebSocket. Use HTTP.")
        try:
            request = split_request(api, body) if api else None
        except ValueError as error:
            raise BadRequest(400, f"The request is no uncompressed JSON object: {error}.") from None
        if request and (recorded := self._program.recorded_reply(request)):
            _serve(client, request, *recorded)
            return
        if not request:
            self._note_other_path(f"{client.method} {brief(path.partition('?')[0] or '/', 100)}")
        forwarding = Forwarding(self._program, self._pool, client, upstream)
        self._forwarding[client] = forwarding
        try:
            if request:
                request, body = self._program.as_to_send(request, body)
                forwarding.record(request, path, body)
            else:
                forwarding.pass_through(path, body)
        finally:
            del self._forwarding[client]

    def _note_other_path(self, request: str) -> None:
        program = self._program
        if program.live is None:
            problem = f"{request} is no call of a model, so it was not recorded and cannot replay."
            program.host.notice_once(problem)
            raise Refused(problem)
        program.host.notice_once(f"{request} is no call of a model, so it is not recorded.")

    def _step(self, client: Client, path: str, body: bytes) -> None:
        """Begin or end the call of a recorded function that runs in another process."""
        answer = None
        try:
            if path == BEGIN_PATH:
                answer = self._program.begin_call(msgspec.json.decode(body, type=Begin))
            elif path == END_PATH:
                self._program.end_call(*msgspec.json.decode(body, type=End))
            else:
                raise BadRequest(404, "There is nothing at this address.")
        except msgspec.DecodeError as error:
            raise BadRequest(400, f"The request is not valid: {error}.") from None
        client.respond_with_json(200, {"answer": answer})

    def _refuse(self, client: Client, status: int, api: str | None, why: object) -> None:
        if client.response_has_begun:
            client.drop()
        else:
            message = self._program.vault.text(str(why))
            client.respond_with_json(status, error_body(api, message), _DO_NOT_RETRY)


class _Handler(BaseRequestHandler):
    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        cast(Relay, self.server).converse(self.request)


def _serve(client: Client, request: ProgramRequest, reply: Json, delivery: Delivery) -> None:
    """Give a recorded reply in the form that the program asks for, and end as the recording did."""
    # A client retries as it did then, but need not wait.
    waits = {"retry-after-ms": "1"} if delivery.status >= 400 else {}
    headers = [*(delivery.headers | waits).items()]
    is_streamed = request.wants_a_stream and delivery.status < 300
    if delivery.text is not None:
        client.respond(delivery.status, headers, delivery.text.encode())
    elif is_streamed and (reply or delivery.error) and not reply.get("error"):
        _serve_stream(client, request, reply, delivery)
    elif delivery.cut:
        client.drop()
    elif delivery.error:
        client.respond_with_json(500, delivery.error, headers)
    else:
        client.respond_with_json(delivery.status, reply, headers)


def _serve_stream(client: Client, request: ProgramRequest, reply: Json, delivery: Delivery) -> None:
    form = FORMATS[request.api].stream
    options = {"stream_options": request.value("stream_options")}
    frames = list(map(form.frame, form.events(reply, delivery.pieces)))
    if delivery.error:
        frames.append(form.frame(delivery.error))
    elif not delivery.cut:
        frames += [*map(form.frame, form.last_events(reply, options)), form.last_frame]
    client.begin(delivery.status, [("content-type", form.media_type)])
    is_broken = delivery.cut in ("client", "upstream")
    client.send(b"".join(frames), is_last=not is_broken)
    if is_broken:
        client.drop()
