"""Stand between a program and its MCP server, so that the server's tool calls are steps."""

import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

import msgspec

from agentdb.base.records import Json
from agentdb.errors import UsageError
from agentdb.journal.kinds.steps import Failure, ToolOutput
from agentdb.recording.decorator import NEVER_ENDED, Begin, CallLog, current_log
from agentdb.tools.gate import SKIPPED
from agentdb.wire.messages import text_in

_NAME = re.compile(r"[\w./-]{1,128}")
_INTERNAL_ERROR = -32603


def tap(command: Sequence[str]) -> int:
    """Serve on standard input and output. Returns the server's exit code."""
    if not (program := shutil.which(command[0])):
        raise UsageError(f'"{command[0]}" is no program that can be executed here.')
    if (log := current_log()) is None:
        return subprocess.call([program, *command[1:]])
    pipe = subprocess.PIPE
    with subprocess.Popen([program, *command[1:]], stdin=pipe, stdout=pipe) as server:
        assert server.stdin and server.stdout
        between = _Tap(log, server.stdin)
        threading.Thread(target=between.read_requests, daemon=True).start()
        for line in server.stdout:
            between.pass_reply(line)
    return server.returncode


class _Tap:
    def __init__(self, log: CallLog, server: IO[bytes]) -> None:
        self._log, self._server = log, server
        self._running: dict[str, str] = {}  # by the request's id, the step's
        self._safe_to_repeat: set[str] = set()
        self._schemas: dict[str, Json | None] = {}  # of results, by tool
        self._locks = {stream: threading.Lock() for stream in (server, sys.stdout.buffer)}

    def read_requests(self) -> None:
        calls: list[threading.Thread] = []
        # Not `sys.stdin`, whose lock this thread would hold when the server's end ends the process.
        with open(0, "rb", closefd=False) as requests:
            for line in requests:
                if (request := _parsed(line)).get("method") == "tools/call":
                    calls = [call for call in calls if call.is_alive()]
                    calls.append(threading.Thread(target=self._call, args=(request, line)))
                    calls[-1].start()  # it may have to wait for other calls
                else:
                    self._send(self._server, line)
        for call in calls:
            call.join()
        with suppress(OSError):
            self._server.close()

    def pass_reply(self, line: bytes) -> None:
        reply = _parsed(line)
        result = _object(reply.get("result"))
        for tool in map(_object, tools if isinstance(tools := result.get("tools"), list) else ()):
            self._schemas[str(tool.get("name"))] = _object(tool.get("outputSchema")) or None
            hints = _object(tool.get("annotations"))
            if hints.get("readOnlyHint") or hints.get("idempotentHint"):
                self._safe_to_repeat.add(str(tool.get("name")))
        if "method" not in reply and (id := self._running.pop(repr(reply.get("id")), None)):
            try:
                self._log.end_call(id, _output_of(reply))
            except UsageError as error:
                self._refuse(reply, error)
                return
        self._send(sys.stdout.buffer, line)

    def _call(self, request: Json, line: bytes) -> None:
        given = _object(request.get("params"))
        name, arguments = str(given.get("name")), _object(given.get("arguments"))
        try:
            if not _NAME.fullmatch(name):
                raise UsageError("That is no name of a tool.")
            begun = self._log.begin_call(Begin(name, arguments, name in self._safe_to_repeat, None))
        except UsageError as error:
            self._refuse(request, error)
            return
        if isinstance(begun, ToolOutput):
            outcome = _object(begun.value and begun.value[0])  # a skip's or a fork's is only text
            if outcome.keys() not in ({"result"}, {"error"}):
                outcome = {"result": self._result_saying(begun.text, name)}
            self._answer(request, outcome)
        elif begun != NEVER_ENDED:
            self._running[repr(request.get("id"))] = begun
            self._send(self._server, line)

    def _result_saying(self, text: str, tool: str) -> Json:
        """A client checks it against the tool's schema, which it may not have asked for yet."""
        result = {"resultType": "complete", "content": [{"type": "text", "text": text}]}
        if text == SKIPPED:
            return result | {"isError": True}
        if (schema := self._schemas.get(tool, {})) is None:
            return result
        wrapped = _object(_object(schema.get("properties")).get("result")).get("type")
        data: Any = text
        with suppress(msgspec.DecodeError, RecursionError):
            data = text if wrapped == "string" else msgspec.json.decode(text)
        return result | {"structuredContent": data if isinstance(data, dict) else {"result": data}}

    def _refuse(self, request: Json, why: UsageError) -> None:
        self._answer(request, {"error": {"code": _INTERNAL_ERROR, "message": f"agentdb: {why}"}})

    def _answer(self, request: Json, outcome: Json) -> None:
        reply = {"jsonrpc": "2.0", "id": request.get("id"), **outcome}
        self._send(sys.stdout.buffer, msgspec.json.encode(reply) + b"\n")

    def _send(self, stream: IO[bytes], line: bytes) -> None:
        with self._locks[stream], suppress(OSError, ValueError):  # its reader has gone
            stream.write(line)
            stream.flush()


def _output_of(reply: Json) -> ToolOutput:
    outcome = {name: reply[name] for name in ("result", "error") if name in reply}
    result = _object(reply.get("result"))
    text = text_in(result.get("content")) or msgspec.json.encode(outcome).decode()
    has_failed = "error" in reply or result.get("isError")
    return ToolOutput(text, value=[outcome], failure=Failure((), text) if has_failed else None)


def _parsed(line: bytes) -> Json:
    with suppress(msgspec.DecodeError, RecursionError):
        return _object(msgspec.json.decode(line))
    return {}


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
