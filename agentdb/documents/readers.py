"""Read a file into documents: text, Markdown, code, HTML, PDF or JSON lines."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from agentdb.base.files import decode_text
from agentdb.base.jsonl import read_lines
from agentdb.base.records import MAX_NESTING, Json, nested_too_deeply
from agentdb.errors import MissingExtraError, UsageError
from agentdb.host.extras import require_extra

_MARKDOWN = (".md", ".markdown", ".mdx")
_ID_FIELDS = ("id", "_id")
_TEXT_FIELDS = ("text", "content", "contents", "body")


class Unreadable(Exception):
    """Why a file is skipped."""


class Document(msgspec.Struct, frozen=True):
    source: str
    text: str
    title: str = ""
    metadata: Json = {}
    origin: str | None = None  # the file it was read from


def is_markdown(source: str) -> bool:
    return source.lower().endswith(_MARKDOWN)


def read_documents(
    path: Path, name: str, max_bytes: int, notice: Callable[[str], None]
) -> Iterator[Document]:
    suffix = path.suffix.lower()
    try:
        if suffix in (".jsonl", ".ndjson"):
            yield from _read_lines(path, name, max_bytes, notice)
            return
        if path.stat().st_size > max_bytes:
            raise Unreadable(f"it is over the limit of {max_bytes:,} bytes (limits.fileBytes)")
        title, text = "", _read_pdf(path) if suffix == ".pdf" else decode_text(path.read_bytes())
    except OSError as error:
        raise Unreadable(error.strerror) from error
    except UsageError as error:
        raise Unreadable(str(error)) from error
    if text is None:
        raise Unreadable("it is binary")
    if suffix in (".html", ".htm", ".xhtml"):
        from agentdb.documents.html_text import html_to_text

        title, text = html_to_text(text)
    yield Document(name, text, title, origin=name)


def from_record(record: Any, default_id: str, origin: str | None = None) -> Document:
    """A document from a string, or from an object with `text`. Other fields become metadata."""
    if isinstance(record, str):
        return Document(default_id, record, origin=origin)
    if not isinstance(record, Mapping):
        raise UsageError('it is neither a string nor an object with "text"')
    if nested_too_deeply(record):
        raise UsageError(f"it is nested deeper than {MAX_NESTING} levels")
    fields = {key: value for key, value in record.items() if value is not None}
    id = next((fields.pop(key) for key in _ID_FIELDS if key in fields), default_id)
    text = next((fields.pop(key) for key in _TEXT_FIELDS if key in fields), None)
    title, metadata = fields.pop("title", ""), fields.pop("metadata", {})
    if not isinstance(text, str):
        raise UsageError('it has no "text" that is a string')
    if not isinstance(metadata, Mapping):
        raise UsageError('its "metadata" is not an object')
    try:
        metadata = msgspec.to_builtins({**fields, **metadata}, str_keys=True)
    except TypeError as error:
        raise UsageError(f"its metadata is not JSON ({error})") from error
    text = text.replace("\r\n", "\n")
    return Document(str(id), text if text.strip() else str(title), str(title), metadata, origin)


def _read_lines(
    path: Path, name: str, max_bytes: int, notice: Callable[[str], None]
) -> Iterator[Document]:
    skipped, first_problem = 0, ""
    ids: set[int] = set()  # hashes, to keep memory small
    for number, record, problem in read_lines(path, max_bytes):
        try:
            if problem:
                raise UsageError(problem)
            document = from_record(record, f"{name}#{number}", name)
        except UsageError as error:
            skipped, first_problem = skipped + 1, first_problem or f"line {number}: {error}"
            continue
        if hash(document.source) in ids:  # keep both of two documents that share an id
            document = msgspec.structs.replace(document, source=f"{document.source}#{number}")
        ids.add(hash(document.source))
        yield document
    if skipped:
        notice(f"Skipped {skipped:,} of the lines of {name}. The first is {first_problem}.")


def _read_pdf(path: Path) -> str:
    try:
        require_extra("pdf")
    except MissingExtraError as error:
        raise Unreadable(str(error).rstrip(".")) from None
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of every flaw that it mends
    try:
        text = "\n\n".join(page.extract_text() for page in pypdf.PdfReader(path).pages)
    except Exception as error:  # a damaged PDF can raise almost anything
        raise Unreadable(f"it is no readable PDF ({error})") from error
    if not text.strip():
        raise Unreadable("the PDF holds no text; it may be a scan")
    return text
