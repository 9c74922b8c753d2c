"""The server that a program's SDKs call in place of their vendor: on loopback, at a secret path."""

import hmac
import secrets
import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import cast

import msgspec

from agentdb.base.text import brief
from agentdb.errors import StoreError
from agentdb.recording.bodies import api_of, error_body, read_request
from agentdb.recording.client import BadRequest, Client, HungUp
from agentdb.recording.decorator import BEGIN_PATH, END_PATH, Begin, End
from agentdb.recording.forwarding import Forwarding
from agentdb.recording.http_lines import EndedEarly, Malformed
from agentdb.recording.program import Program, Refused
from agentdb.recording.serving import serve
from agentdb.recording.upstream_http import Connections
from agentdb.recording.upstreams import Upstream, Upstreams

_POLL_SECONDS = 0.02
_DO_NOT_RETRY = [("x-should-retry", "false")]


class Relay(ThreadingTCPServer):
    request_queue_size = 512
    daemon_threads = True

    def __init__(self, program: Program, upstreams: Upstreams) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self._program = program
        self._mounts = upstreams.mounts
        self._secret = secrets.token_hex(16)
        self._connections = Connections()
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
        self._connections.close()

    def service_actions(self) -> None:
        """Nobody should pay for the rest of a reply that nobody waits for."""
        for client, forwarding in self._forwarding.copy().items():
            if client.has_hung_up():
                forwarding.cancel.set()

    def converse(self, connection: "_Connection") -> None:
        with self._changed:
            self._open.add(connection.request)
        try:
            with suppress(HungUp, EndedEarly, OSError):
                while not self._answer(Client(connection.request, connection.rfile)).is_done:
                    pass
        finally:
            with self._changed:
                self._open.remove(connection.request)
                self._changed.notify_all()

    def _answer(self, client: Client) -> Client:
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
            client.is_done = True
            self._refuse(client, error.status, api, error)
        except Malformed as error:
            client.is_done = True
            self._refuse(client, 400, api, f"The request cannot be read: {error}.")
        except Refused as error:
            self._refuse(client, 400, api, error)
        except (HungUp, EndedEarly, OSError):
            raise
        except Exception as error:  # a call that is not recorded must not seem to have worked
            problem = StoreError(f"A call could not be handled: {type(error).__name__}: {error}")
            self._refuse(client, 400, api, self._program.stop(problem))
        return client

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
            asked = read_request(api, body) if api else None
        except ValueError as error:
            raise BadRequest(400, f"The request is no uncompressed JSON object: {error}.") from None
        if asked and (recorded := self._program.recorded_reply(asked)):
            serve(client, asked, *recorded)
            return
        if not asked:
            self._note_other_path(f"{client.method} {brief(path.partition('?')[0] or '/', 100)}")
        forwarding = Forwarding(self._program, self._connections, client, upstream)
        self._forwarding[client] = forwarding
        try:
            if asked:
                forwarding.record(asked, path, body)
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
        """For a recorded function in another process."""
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
        if client.has_begun:
            client.drop()
        else:
            message = self._program.vault.text(str(why))
            client.respond_with_json(status, error_body(api, message), _DO_NOT_RETRY)


class _Connection(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        cast(Relay, self.server).converse(self)
