"""Read a file into documents: text, Markdown, code, HTML, PDF or JSON lines."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import msgspec

from agentdb.errors import MissingExtraError, UsageError
from agentdb.extras import require_extra
from agentdb.files import decode_text, sniff_encoding
from agentdb.records import MAX_NESTING, Json, nested_too_deeply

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
    if text is None:
        raise Unreadable("it is binary")
    if suffix in (".html", ".htm", ".xhtml"):
        from agentdb.retrieval.html_text import html_to_text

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
    import json

    with path.open("rb") as raw:
        encoding = sniff_encoding(raw.read(1 << 20))
    if encoding is None:
        raise Unreadable("it is binary")
    skipped, first_problem = 0, ""
    ids: set[int] = set()  # hashes, to keep memory small
    with path.open(encoding=encoding, errors="replace") as file:
        for number, line in enumerate(_lines(file, max_bytes), 1):
            try:
                if line is None:
                    raise UsageError(f"it is over {max_bytes:,} bytes (limits.fileBytes)")
                if not (line := line.strip().lstrip("\ufeff").rstrip("\x1a")):
                    continue
                document = from_record(json.loads(line, strict=False), f"{name}#{number}", name)
            except (UsageError, ValueError, RecursionError) as error:
                why = error if isinstance(error, UsageError) else "it is not valid JSON"
                skipped, first_problem = skipped + 1, first_problem or f"line {number}: {why}"
                continue
            if hash(document.source) in ids:  # keep both of two documents that share an id
                document = msgspec.structs.replace(document, source=f"{document.source}#{number}")
            ids.add(hash(document.source))
            yield document
    if skipped:
        notice(f"Skipped {skipped:,} of the lines of {name}. The first is {first_problem}.")


def _lines(file: TextIO, limit: int) -> Iterator[str | None]:
    """Each line, or None for one that is over the limit."""
    while line := file.readline(limit + 1):
        too_long = len(line.rstrip("\n")) > limit
        while too_long and line and not line.endswith("\n"):
            line = file.readline(1 << 20)
        yield None if too_long else line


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
