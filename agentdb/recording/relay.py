"""The server that a program's SDKs call in place of their vendor: on loopback, at a secret path."""

import hmac
import secrets
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import cast

import msgspec
from msgspec.structs import replace

from agentdb.base.http import ConnectionPool
from agentdb.errors import MismatchError, StoreError
from agentdb.recording.bodies import split_request
from agentdb.recording.client import BadRequest, Client, HungUp
from agentdb.recording.decorator import BEGIN_PATH, END_PATH, Begin, End
from agentdb.recording.forwarding import UPLOAD_URL, Forwarding
from agentdb.recording.program import Program, Refused
from agentdb.recording.serving import serve
from agentdb.recording.upstreams import UNRELAYED, Upstreams
from agentdb.wire.formats import OTHER, api_of, error_body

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
        api = OTHER
        try:
            client.read_head()
            secret, _, path = client.path.removeprefix("/").partition("/")
            if not hmac.compare_digest(secret.encode(), self._secret.encode()):
                raise BadRequest(404, "There is nothing at this address.")
            mount, path = self._mount_of(path)
            api = api_of(client.method, path)
            body = client.read_body(self._program.host.config.limits.request_bytes)
            if mount:
                self._relay(client, mount, path, body)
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

    def _mount_of(self, path: str) -> tuple[str | None, str]:
        for mount in (*self._mounts, *UNRELAYED):
            if (rest := path.removeprefix(mount)) != path and rest[:1] in ("", "/"):
                return mount, rest
        return None, f"/{path}"

    def _relay(self, client: Client, mount: str, path: str, body: bytes) -> None:
        if mount in UNRELAYED:
            problem = f"The program called {UNRELAYED[mount].name}, whose calls are not recorded."
            raise self._program.stop(MismatchError(f"{problem} A replay cannot answer it."))
        if "websocket" in client.headers.get("upgrade", "").lower():
            raise BadRequest(426, "The relay takes no WebSocket. Use HTTP.")
        upstream, mount_url = self._mounts[mount], f"{self.url}/{mount}"
        media_type = client.headers.get("content-type", "")
        try:
            request = split_request(client.method, upstream.vendor, path, body, media_type)
        except ValueError as error:
            raise BadRequest(400, f"The request is refused: {error}.") from None
        request = request._replace(betas=client.headers.get("anthropic-beta", ""))
        if recorded := self._program.recorded_reply(request):
            reply, delivery = recorded
            if upload := delivery.headers.get(UPLOAD_URL):
                headers = delivery.headers | {UPLOAD_URL: mount_url + upload}
                delivery = replace(delivery, headers=headers)
            serve(client, request, reply, delivery)
            return
        request, body = self._program.as_to_send(request, body)
        forwarding = Forwarding(self._program, self._pool, client, upstream, request)
        self._forwarding[client] = forwarding
        try:
            forwarding.record(request.with_its_model(path), body, mount_url)
        finally:
            del self._forwarding[client]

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

    def _refuse(self, client: Client, status: int, api: str, why: object) -> None:
        if client.response_has_begun:
            client.drop()
        else:
            message = self._program.vault.text(str(why))
            client.respond_with_json(status, error_body(api, message), _DO_NOT_RETRY)


class _Handler(BaseRequestHandler):
    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        cast(Relay, self.server).converse(self.request)
