"""Files that go to a model with a message: images, PDFs and text."""

import mimetypes
import os
import re
from collections.abc import Iterable, Iterator
from hashlib import sha3_256
from io import BytesIO
from pathlib import Path
from typing import Any

from agentdb.base.files import decode_text
from agentdb.base.records import PDF, Attached
from agentdb.errors import UsageError

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    PDF: rb"\s{0,16}%PDF-",
}
_ALIASES = {"image/jpg": "image/jpeg", "application/x-pdf": PDF}
# Vendors scale an image down to about this, and show each page of a PDF as an image and as text.
_IMAGE_TOKENS, _PAGE_TOKENS = 1600, 3000
_MOST_PARENTS = 32  # of a form's field
_BYTES_A_PAGE = 20_000  # for a PDF whose pages cannot be counted


class Attachment:
    """An image (PNG, JPEG, GIF or WebP), a PDF or a text, for a task or as a tool's result."""

    __slots__ = ("data", "media_type", "name")

    def __init__(self, data: bytes, media_type: str, name: str | None = None) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"An attachment's data must be bytes, not {type(data).__name__}.")
        self.data = bytes(data)
        self.media_type = media_type
        self.name = name

    def __repr__(self) -> str:
        return f"Attachment({len(self.data):,} bytes, {self.media_type!r}, name={self.name!r})"


def media_type_of(data: bytes) -> str | None:
    """The media type of an image or a PDF, by its first bytes. None for anything else."""
    found = (name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return next(found, None)


def attach(given: Any, most_bytes: int) -> tuple[Attached, bytes]:
    """How a payload describes a path or an `Attachment`, and the bytes to store beside it."""
    if isinstance(given, str | os.PathLike):
        given = _read(Path(given), most_bytes)
    if not isinstance(given, Attachment):
        raise UsageError(f"An attachment is a path or an Attachment, not {type(given).__name__}.")
    data, name = given.data, str(given.name or "")
    it = f"The attachment {name}".strip()
    if len(data) > most_bytes:
        raise UsageError(
            f"{it} is over the limit of {most_bytes:,} bytes (limits.attachmentBytes)."
        )
    if not data:
        raise UsageError(f"{it} is empty.")
    if media_type := media_type_of(data):  # vendors go by the bytes, whatever the label says
        tokens = _PAGE_TOKENS * _pages_of(data) if media_type == PDF else _IMAGE_TOKENS
        return Attached(name, media_type, len(data), sha3_256(data).hexdigest(), tokens), data
    label = str(given.media_type).partition(";")[0].strip().lower()
    if _ALIASES.get(label, label) in _SIGNATURES:
        raise UsageError(f"{it} is labelled {label}, but its bytes are not of that kind.")
    if (text := decode_text(data)) is None:
        raise UsageError(f"{it} is not text, a PDF, or a PNG, JPEG, GIF or WebP image.")
    return Attached(name, label or "text/plain", len(data), text=text), b""


def blobs_of(attached: Iterable[tuple[Attached, bytes]]) -> dict[str, bytes]:
    """The attachments' bytes, by digest."""
    return {item.digest: data for item, data in attached if item.digest and data}


def readable_text(data: bytes) -> str:
    """A PDF's text, notes and properties, or an image's metadata. Packed bytes are no words."""
    if not data.startswith(b"%PDF"):
        notes = list(_metadata_of(data))
        # EXIF's thumbnail is an image again, and Windows writes its fields in UTF-16.
        notes = [note.partition(b"\xff\xd8\xff")[0] for note in notes]
        notes += [re.sub(rb"(?<=[^\0])\0(?=[^\0]\0)", b"", note) for note in notes]
        return "\n".join(note.decode(errors="replace") for note in notes)
    try:
        pdf = _open_pdf(data)
        texts = [*(pdf.metadata or {}).values(), *(page.extract_text() for page in pdf.pages)]
        texts += (text for page in pdf.pages for text in _written_on(page))
    except Exception:  # pypdf is an extra, and a damaged PDF can raise almost anything
        return ""
    return "\n".join(map(str, texts))


def _written_on(page: Any) -> Iterator[Any]:
    """What its notes say and its form's fields hold, whether or not that is shown."""
    for note in page.annotations or ():
        holder = note.get_object()
        for _ in range(_MOST_PARENTS):
            if not isinstance(holder, dict):
                break
            yield from (holder[key] for key in ("/Contents", "/V", "/T") if key in holder)
            holder = holder.get("/Parent") and holder["/Parent"]


def _metadata_of(image: bytes) -> Iterator[bytes]:
    """The comments, EXIF, XMP and IPTC of a PNG, a WebP or a JPEG."""
    is_png, at = image.startswith(b"\x89PNG"), 2
    if is_png or image.startswith(b"RIFF"):
        at = 8 if is_png else 12
        while len(head := image[at : at + 8]) == 8:
            kind = head[4:] if is_png else head[:4]
            size = int.from_bytes(head[:4]) if is_png else int.from_bytes(head[4:], "little")
            if kind in (b"tEXt", b"iTXt", b"eXIf", b"EXIF", b"XMP "):
                yield image[at + 8 : at + 8 + size]
            at += 8 + size + (4 if is_png else size % 2)
    while image.startswith(b"\xff\xd8") and re.match(rb"\xff[^\xda]", image[at : at + 2]):
        end = at + 2 + int.from_bytes(image[at + 2 : at + 4])
        if image[at + 1] in b"\xe1\xed\xfe":
            yield image[at + 4 : end]
        at = end


def _read(path: Path, most_bytes: int) -> Attachment:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the attachment {path}: {why}.") from error
    return Attachment(data, mimetypes.guess_type(path.name)[0] or "text/plain", path.name)


def _pages_of(data: bytes) -> int:
    try:
        return max(len(_open_pdf(data).pages), 1)
    except Exception:  # pypdf is an extra, and a damaged PDF can raise almost anything
        return len(re.findall(rb"/Type\s*/Page\b", data)) or len(data) // _BYTES_A_PAGE + 1


def _open_pdf(data: bytes) -> Any:
    import logging

    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of every flaw that it mends
    if media_type_of(data) != PDF:
        raise ValueError("It is no PDF.")
    return pypdf.PdfReader(BytesIO(data))
