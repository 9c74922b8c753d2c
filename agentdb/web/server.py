"""Serve the page on loopback, to whoever holds its token."""

import hmac
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import apsw
import msgspec

from agentdb.base.records import Json
from agentdb.custody.attached_texts import AttachedTexts
from agentdb.database import AgentDB, core_of
from agentdb.errors import AgentDBError, NotFoundError, UsageError
from agentdb.host.listener import Listener
from agentdb.journal.verify import Verification
from agentdb.observe.status import Tallies
from agentdb.web import audit_routes, list_routes, live_routes, run_routes, search_routes
from agentdb.web.next_steps import next_steps
from agentdb.web.page import render_page
from agentdb.web.request import ApiCall

_ROUTES: dict[str, Callable[[ApiCall], Any]] = {
    route.__name__: route
    for route in (
        *(run_routes.run, run_routes.progress, run_routes.checks, run_routes.prompt),
        *(search_routes.search, search_routes.holdings, search_routes.choices),
        *(run_routes.compare, run_routes.attachment, next_steps),
        *(list_routes.runs, list_routes.decisions, list_routes.memory, list_routes.messages),
        *(list_routes.documents, list_routes.knowledge, list_routes.days),
        *(audit_routes.sql, audit_routes.sql_as_csv),
        *(live_routes.stamp, live_routes.waiting, live_routes.runs_now),
        *(audit_routes.entries, audit_routes.entry),
    )
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

_REST = 4  # times as long as a check took, before a file that keeps changing is checked again
_WAIT_SECONDS = 1.0


class _TellsOnce(Listener):
    def __init__(self) -> None:
        self._told: set[str] = set()

    def notice(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            super().notice(message)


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
        self._listener = _TellsOnce()
        self.tallies = Tallies()
        self.attached = AttachedTexts()
        self.verifier = BackgroundVerifier(path, self.open_file)

    def open_file(self) -> AgentDB:
        """Open the file for one request. An idle reader would keep `forget` from finishing."""
        return AgentDB(self.path, config=self.config, readonly=True, listener=self._listener)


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
        elif url.path == "/api/verdict":
            self._send(200, "application/json", msgspec.json.encode(self.server.verifier.latest()))
        elif (name := url.path.removeprefix("/api/")) in _ROUTES:
            self._answer(name, query)
        else:
            self._fail(404, "There is no such page.")

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a request's line holds the token."""

    def _answer(self, name: str, query: dict[str, str]) -> None:
        try:
            with self.server.open_file() as db, core_of(db).journal.vaults.left_sealed():
                request = ApiCall(
                    db, query, self.server.tallies, self.server.attached, self._is_abandoned
                )
                body = msgspec.json.encode(_ROUTES[name](request))
        except AgentDBError as error:
            self._fail(404 if isinstance(error, NotFoundError) else 400, str(error))
        except (LookupError, TypeError, ValueError, AttributeError, apsw.Error) as error:
            self._fail(400, f"This cannot be read ({error}). See Chain for damage to the file.")
        else:
            self._send(200, "application/json", body)

    def _is_abandoned(self) -> bool:
        try:
            is_readable = select.select([self.connection], [], [], 0)[0]
            return bool(is_readable) and not self.connection.recv(1, socket.MSG_PEEK)
        except OSError:
            return True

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


class BackgroundVerifier:
    """Verifies the file on a thread of its own, and again whenever the file has changed."""

    def __init__(self, path: Path, open_file: Callable[[], AgentDB]) -> None:
        self._files = (path, Path(f"{path}-wal"))
        self._open_file = open_file
        self._lock = threading.Lock()
        self._checking: threading.Thread | None = None
        self._latest: tuple[object, Verification | None, float] = (None, None, 0)
        self._not_before = 0.0

    def latest(self) -> Json:
        """It waits a moment for a check that is due, but never for a long one."""
        with self._lock:
            is_due = self._latest[0] != self._stamp() and time.monotonic() >= self._not_before
            if is_due and not (self._checking and self._checking.is_alive()):
                self._checking = threading.Thread(target=self._check, daemon=True)
                self._checking.start()
        if self._checking:
            self._checking.join(_WAIT_SECONDS)
        stamp, verification, at = self._latest
        return {"verification": verification, "is_current": stamp == self._stamp(), "at": at}

    def _stamp(self) -> object:
        stamp = []
        for file in self._files:
            with suppress(FileNotFoundError):  # the log comes and goes
                stat = file.stat()
                # As root, SQLite sets the log's owner at each opening, which moves its ctime.
                touched = stat.st_ctime_ns if file == self._files[0] else None
                if stat.st_size:
                    stamp.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, touched))
        return stamp

    def _check(self) -> None:
        stamp, at, began = self._stamp(), time.time(), time.monotonic()
        try:
            with self._open_file() as db:
                verification = db.verify()
        except Exception as error:  # whatever keeps a file from being read is the verdict on it
            verification = Verification(False, 0, None, None, str(error).rstrip("."))
        self._latest = (stamp, verification, at)
        self._not_before = time.monotonic() + _REST * (time.monotonic() - began)
