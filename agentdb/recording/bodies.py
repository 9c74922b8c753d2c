"""Read the body of a program's request, and word an error in its vendor's shape."""

import base64
import binascii
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from agentdb.base.attachments import Attachment, attach, media_type_of
from agentdb.base.records import Attached, Json, each_string
from agentdb.errors import UsageError
from agentdb.redact.redactor import without_surrogates
from agentdb.runs.exchanges import MESSAGES_FIELD

_APIS = {
    "chat": re.compile(r".*/chat/completions"),
    "responses": re.compile(r".*/responses"),
    "anthropic": re.compile(r"(?:/v1)?/messages"),
    "ollama": re.compile(r"/api/chat"),
    "embeddings": re.compile(r".*/embeddings|/api/embed"),
}
# How an image or a PDF begins in base64, alone or in a data URL.
_FILE = re.compile(r"(?:data:[\w/.+-]+;base64,)?(?=iVBOR|/9j/|R0lGOD|UklGR|JVBER)")
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Asked(NamedTuple):
    """A request, in pieces that are still JSON text: most were seen before, and need no parsing."""

    api: str
    fields: dict[str, bytes]
    messages: list[bytes]

    def value(self, name: str) -> Any:
        return decoded(self.fields.get(name, b"null"))

    @property
    def model(self) -> str:
        return str(self.value("model") or "unknown")

    @property
    def wants_a_stream(self) -> bool:
        stream = self.value("stream")
        return self.api == "ollama" if stream is None else bool(stream)

    @property
    def field_objects(self) -> list[bytes]:
        """Each field as an object of its own."""
        return [b"{%b:%b}" % (msgspec.json.encode(k), value) for k, value in self.fields.items()]


def api_of(method: str, path: str) -> str | None:
    """None for a path that is no call of a model."""
    path = path.partition("?")[0].rstrip("/")
    found = (api for api, pattern in _APIS.items() if pattern.fullmatch(path))
    return next(found, None) if method == "POST" else None


def read_request(api: str, body: bytes) -> Asked:
    """Raises ValueError unless it is a JSON object."""
    try:
        raw = _decode_fields(body)
    except (msgspec.DecodeError, RecursionError):
        raw = _decode_fields(msgspec.json.encode(decoded(body)))
    fields, name = {key: bytes(value) for key, value in raw.items()}, MESSAGES_FIELD.get(api, "")
    if not fields.get(name, b"").startswith(b"["):
        return Asked(api, fields, [])
    return Asked(api, fields, list(map(bytes, _decode_list(fields.pop(name)))))


def decoded(data: bytes) -> Any:
    """Raises ValueError. Python's own parser also takes NaN, and half of a surrogate pair."""
    try:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return each_string(json.loads(data.decode(errors="replace")), without_surrogates)
    except (RecursionError, UsageError):
        raise ValueError("it is nested too deeply") from None


def without_files(piece: bytes, files: dict[Attached, bytes]) -> Any:
    """The piece, parsed, with a digest in place of each image or PDF. Those go into `files`."""

    def take_out(text: str) -> str:
        if start := _FILE.match(text):
            with suppress(binascii.Error, ValueError):
                if media_type := media_type_of(data := base64.b64decode(text[start.end() :])):
                    item, _ = attach(Attachment(data, media_type), len(data))
                    files[item] = data
                    return f"attachment:{item.digest}"
        return text

    return each_string(decoded(piece), take_out)


def error_body(api: str | None, message: str) -> Json:
    message = f"agentdb: {message}"
    if api == "anthropic":
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    if api == "ollama":
        return {"error": message}
    return {
        "error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    }
