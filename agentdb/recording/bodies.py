"""Split the body of a program's request into the pieces that are stored and compared."""

import base64
import binascii
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec

from agentdb.base.attachments import Attachment, attach, media_type_of
from agentdb.base.records import MAX_NESTING, Attached, each_string, nested_too_deeply
from agentdb.wire.formats import APIS, OTHER, api_of, calls_a_model
from agentdb.wire.gemini import with_replies_joined
from agentdb.wire.streams import decoded

ATTACHED = "attachment:"  # and a digest: what is stored in place of a file

# How an image or a PDF begins in base64, alone or in a data URL.
_FILE = re.compile(r"(?:data:[\w/.+-]+;base64,)?(?=iVBOR|/9j/|R0lGOD|UklGR|JVBER)")
_MODEL_IN_A_PATH = re.compile(
    r"(?<=/deployments/)[^/?]+(?=/)|(?:(?<=/models/)|(?<=/tunedModels/))[^/?:]+(?=:)"
)
_KEY_IN_A_QUERY = re.compile(r"(?<=[?&])key=[^&]*&?")
_BOUNDARY = re.compile(r'multipart/.*boundary="?([^";]+)')
_HISTORIES = ("messages", "input", "contents")
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class ProgramRequest(NamedTuple):
    """A request, in pieces that are still JSON text: most were seen before, and need no parsing.

    What counts besides a JSON body is a field whose name starts with `$`.
    """

    api: str
    fields: dict[str, bytes]
    messages: list[bytes]
    vendor: str = ""
    path: str = ""  # below the vendor's upstream, without a key
    betas: str = ""

    def value(self, name: str) -> Any:
        return decoded(self.fields.get(name, b"null"))

    @property
    def named_model(self) -> str | None:
        name = self.value("$model") or self.value("model")
        return str(name) if name else None

    @property
    def model(self) -> str:
        return self.named_model or ("unknown" if calls_a_model(self.api) else "none")

    def with_pieces(self, fields: dict[str, Any], messages: list[Any]) -> "ProgramRequest":
        """From values that are parsed."""
        encoded = {name: msgspec.json.encode(value) for name, value in fields.items()}
        return self._replace(fields=encoded, messages=list(map(msgspec.json.encode, messages)))

    def with_model(self, model: str) -> "ProgramRequest":
        names = [name for name in ("$model", "model") if name in self.fields] or ["model"]
        changed = self._replace(
            fields=self.fields | dict.fromkeys(names, msgspec.json.encode(model))
        )
        return changed._replace(path=changed.with_its_model(self.path))

    def with_its_model(self, path: str) -> str:
        """Azure and Gemini take the model from the path."""
        return _MODEL_IN_A_PATH.sub(lambda _: quote(self.model, safe=""), path, count=1)

    @property
    def line(self) -> str:
        """The method, the vendor and the path. It is empty for a call of a model."""
        return str(self.value("$request") or "")

    @property
    def wants_a_stream(self) -> bool:
        if self.api == "gemini":
            return ":stream" in self.path
        if self.api == "embeddings" or not calls_a_model(self.api):
            return False
        stream = self.value("stream")
        return APIS[self.api].streams_by_default if stream is None else bool(stream)

    @property
    def field_objects(self) -> list[bytes]:
        """Each field as an object of its own."""
        return [b"{%b:%b}" % (msgspec.json.encode(k), value) for k, value in self.fields.items()]


def only_reads(line: str) -> bool:
    return line.startswith(("GET ", "HEAD "))


def split_request(
    method: str, vendor: str, path: str, body: bytes, media_type: str = ""
) -> ProgramRequest:
    """Raises ValueError if it cannot be stored, or if it calls a model and is no JSON object."""
    api, path = api_of(method, path), _KEY_IN_A_QUERY.sub("", path).rstrip("?&")
    extra: dict[str, Any] = {} if calls_a_model(api) else {"$request": f"{method} {vendor}{path}"}
    if named := _MODEL_IN_A_PATH.search(path):
        extra["$model"] = unquote(named[0])
    try:
        fields = _fields_in(body)
    except ValueError as error:
        if calls_a_model(api):
            raise ValueError(f"it is no uncompressed JSON object ({error})") from None
        fields = {}
        extra |= {"$body": _texts_in(body, media_type)} if body else {}
    fields |= {name: msgspec.json.encode(value) for name, value in extra.items()}
    names = _HISTORIES if api == OTHER else [APIS[api].messages_field]
    name = next((name for name in names if fields.get(name, b"").startswith(b"[")), None)
    messages = [] if name is None else list(map(bytes, _decode_list(fields.pop(name))))
    for piece in (*fields.values(), *messages):
        if _may_be_too_deep(piece):
            _require_storable(piece)
    if name == "contents":
        messages = list(map(msgspec.json.encode, with_replies_joined(list(map(decoded, messages)))))
    return ProgramRequest(api, fields, messages, vendor, path)


def storable(data: bytes) -> Any:
    """Parse JSON. Raises ValueError, also if it is nested too deeply to be stored."""
    value = decoded(data)
    if _may_be_too_deep(data) and nested_too_deeply(value):
        raise ValueError(f"it is nested deeper than {MAX_NESTING} levels")
    return value


def as_text(data: bytes) -> tuple[str, bool]:
    """And whether it is binary. Then each byte is a character, so redaction still sees words."""
    try:
        return data.decode(), False
    except UnicodeDecodeError:
        return data.decode("latin-1"), True


def _may_be_too_deep(data: bytes) -> bool:
    return len(data) > 2 * MAX_NESTING and data.count(b"{") + data.count(b"[") > MAX_NESTING


@lru_cache(maxsize=256)  # each request repeats the tools and the history
def _require_storable(piece: bytes) -> None:
    storable(piece)


def _fields_in(body: bytes) -> dict[str, bytes]:
    try:
        raw = _decode_fields(body)
    except (msgspec.DecodeError, RecursionError):
        raw = _decode_fields(msgspec.json.encode(decoded(body)))
    return {key: bytes(value) for key, value in raw.items()}


def _texts_in(body: bytes, media_type: str) -> list[str]:
    """The parts of a form without their boundary, which is random. Any other body is one part."""
    boundary = _BOUNDARY.match(media_type)
    parts = body.split(b"--" + boundary[1].encode("latin-1")) if boundary else [body]
    return [as_text(part)[0] for part in parts]


def without_files(piece: bytes, files: dict[Attached, bytes]) -> Any:
    """The piece, parsed, with a digest in place of each image or PDF. Those go into `files`."""

    def take_out(text: str) -> str:
        if start := _FILE.match(text):
            with suppress(binascii.Error, ValueError):
                if media_type := media_type_of(data := base64.b64decode(text[start.end() :])):
                    item, _ = attach(Attachment(data, media_type), len(data))
                    files[item] = data
                    return f"{ATTACHED}{item.digest}"
        return text

    return each_string(decoded(piece), take_out)
