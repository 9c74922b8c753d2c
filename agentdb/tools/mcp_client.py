"""One MCP server, reached through the official SDK from our synchronous core."""

import base64
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from typing import IO, Any, TextIO, cast

import anyio
import httpx2
import msgspec
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from agentdb.base.attachments import Attachment, media_type_of
from agentdb.host import Host
from agentdb.host.settings import McpServer
from agentdb.tools.definition import ToolError

_LOST = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)


class Connection:
    def __init__(self, host: Host, settings: McpServer) -> None:
        """Raises ToolError if the server cannot be reached."""
        self._host = host
        self._settings = settings
        self.has_failed = False
        for name in ("mcp", "client"):  # we report each failure once, in our own words
            logging.getLogger(name).addHandler(logging.NullHandler())
        with ExitStack() as stack:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            self._portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(suppress(Exception))  # a server that died reports it on closing
            connecting = self._portal.wrap_async_context_manager(self._connect(log))
            try:
                self._client = stack.enter_context(connecting)
                self.tools = self._portal.call(self._list)
            except Exception as error:
                log.seek(0)
                problem = " ".join([_cause(error), *log.read().strip().splitlines()[-1:]])
            else:
                self.instructions = self._client.instructions
                self.close = stack.pop_all().close
                return
        raise ToolError(problem)

    def call(self, name: str, /, **arguments: Any) -> str | list[str | Attachment]:
        try:
            result = self._portal.call(self._call, name, arguments)
        except Exception as error:
            if type(error) is MCPError and error.error.code not in _LOST:  # it has answered
                raise ToolError(f"The MCP server refused the call: {_cause(error)}") from error
            self.has_failed = True
            raise ToolError(f"The MCP server failed: {_cause(error)}") from error
        parts = list(map(_content_of, result.content))
        text = "\n".join(part for part in parts if isinstance(part, str))
        attachments = [part for part in parts if isinstance(part, Attachment)]
        if (data := result.structured_content) is not None and not _says_it(parts, data):
            text = f"{text}\n{msgspec.json.encode(data).decode()}".lstrip("\n")
        if result.is_error:
            raise ToolError("\n".join([text, *(f"[{a.media_type} left out]" for a in attachments)]))
        return [*filter(None, [text]), *attachments] if attachments else text

    @asynccontextmanager
    async def _connect(self, log: IO[str]) -> AsyncIterator[Client]:
        settings, expand = self._settings, self._host.expand
        headers = {name: expand(value) for name, value in settings.headers.items()}
        async with AsyncExitStack() as stack:
            transport: Any
            if settings.command:
                # The SDK adds only PATH, HOME and the like, so no key of ours is inherited.
                process = StdioServerParameters(
                    command=expand(settings.command),
                    args=list(map(expand, settings.args)),
                    env={name: expand(value) for name, value in settings.env.items()},
                    cwd=self._host.path(settings.cwd),
                )
                transport = stdio_client(process, cast(TextIO, log))
            elif settings.type == "sse":
                transport = sse_client(expand(str(settings.url)), headers)
            else:
                http = httpx2.AsyncClient(headers=headers, timeout=settings.timeout_seconds)
                await stack.enter_async_context(http)
                transport = streamable_http_client(expand(str(settings.url)), http_client=http)
            async with Client(transport, read_timeout_seconds=settings.timeout_seconds) as client:
                yield client

    async def _list(self) -> list[types.Tool]:
        with anyio.fail_after(self._settings.timeout_seconds):
            pages = [await self._client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await self._client.list_tools(cursor=cursor))
        return [tool for page in pages for tool in page.tools]

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        with anyio.fail_after(self._settings.timeout_seconds):
            return await self._client.call_tool(name, arguments)


def _says_it(parts: list[str | Attachment], data: Any) -> bool:
    """Servers usually repeat their structured result as text, or wrap a plain one in `result`."""
    texts = [part for part in parts if isinstance(part, str)]
    inner = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    values = list(map(_parsed, texts))
    return bool(texts) and any(form in ([data], [inner], inner) for form in (texts, values))


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def _content_of(part: types.ContentBlock) -> str | Attachment:
    inner = part.resource if isinstance(part, types.EmbeddedResource) else part
    with suppress(ValueError):  # it is no base64
        data = base64.b64decode(getattr(inner, "data", None) or getattr(inner, "blob", ""))
        if media_type := media_type_of(data):
            return Attachment(data, media_type, str(getattr(inner, "uri", "")).rpartition("/")[2])
    text: str | None = getattr(inner, "text", None)
    return f"[{part.type} {getattr(inner, 'uri', 'left out')}]" if text is None else text


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "It did not answer within its timeoutSeconds."
    return f"{str(error).rstrip('.') or type(error).__name__}."
