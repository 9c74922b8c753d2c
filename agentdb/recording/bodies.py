"""Split the body of a program's request into the pieces that are stored and compared."""

import base64
import binascii
import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from agentdb.base.attachments import Attachment, attach, media_type_of
from agentdb.base.records import Attached, each_string
from agentdb.wire.formats import FORMATS
from agentdb.wire.streams import decoded

# How an image or a PDF begins in base64, alone or in a data URL.
_FILE = re.compile(r"(?:data:[\w/.+-]+;base64,)?(?=iVBOR|/9j/|R0lGOD|UklGR|JVBER)")
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class ProgramRequest(NamedTuple):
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
        if self.api not in FORMATS:
            return False
        return FORMATS[self.api].streams_by_default if stream is None else bool(stream)

    @property
    def field_objects(self) -> list[bytes]:
        """Each field as an object of its own."""
        return [b"{%b:%b}" % (msgspec.json.encode(k), value) for k, value in self.fields.items()]


def split_request(api: str, body: bytes) -> ProgramRequest:
    """Raises ValueError unless it is a JSON object."""
    try:
        raw = _decode_fields(body)
    except (msgspec.DecodeError, RecursionError):
        raw = _decode_fields(msgspec.json.encode(decoded(body)))
    fields = {key: bytes(value) for key, value in raw.items()}
    name = FORMATS[api].messages_field if api in FORMATS else ""
    if not fields.get(name, b"").startswith(b"["):
        return ProgramRequest(api, fields, [])
    return ProgramRequest(api, fields, list(map(bytes, _decode_list(fields.pop(name)))))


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
