"""Serve the page on loopback, to whoever holds its token."""

import hmac
import secrets
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from agentdb.database import AgentDB
from agentdb.errors import AgentDBError, UsageError
from agentdb.web.page import render_page
from agentdb.web.views import VIEWS

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Viewer(ThreadingHTTPServer):
    def __init__(self, path: Path, config: Path | None, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(f"Cannot listen on port {port}: {error.strerror}.") from error
        self.path = path
        self.config = config
        self.token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self.token}"


class _Handler(BaseHTTPRequestHandler):
    server: Viewer

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        # Any port, so that an SSH tunnel works. A rebound name of another site does not.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            self._fail(403, "The viewer answers only to 127.0.0.1 and localhost.")
        elif not hmac.compare_digest(query.get("token", "").encode(), self.server.token.encode()):
            self._fail(403, "Open the whole URL that `agentdb ui` printed, with its token.")
        elif url.path == "/":
            self._send(200, "text/html", render_page({"file": self.server.path.name}).encode())
        elif (name := url.path.removeprefix("/api/")) in VIEWS:
            self._answer(name, query)
        else:
            self._fail(404, "There is no such page.")

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line holds the token."""

    def _answer(self, name: str, query: dict[str, str]) -> None:
        try:
            # Opened for each request: an idle reader would keep `forget` from finishing.
            with AgentDB(self.server.path, config=self.server.config, readonly=True) as db:
                body = msgspec.json.encode(VIEWS[name](db, query))
        except AgentDBError as error:
            self._fail(400, str(error))
        except (LookupError, TypeError, ValueError) as error:
            self._fail(400, f"The request lacks {error}, or the file is damaged. See Chain.")
        else:
            self._send(200, "application/json", body)

    def _fail(self, status: int, message: str) -> None:
        self._send(status, "text/plain", message.encode(errors="replace"))

    def _send(self, status: int, kind: str, body: bytes) -> None:
        self.send_response(status)
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # the browser went on to another view
            self.end_headers()
            self.wfile.write(body)
