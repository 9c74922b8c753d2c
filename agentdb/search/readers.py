"""Read a file into documents: text, Markdown, code, HTML, PDF, Office, notebooks or JSON lines."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from agentdb.base.files import decode_text, encoding_of
from agentdb.base.parsing import parse_yaml, read_lines
from agentdb.base.records import MAX_NESTING, Json, as_json, json_object, nested_too_deeply
from agentdb.base.text import shortened
from agentdb.errors import UsageError
from agentdb.host.extras import require_extra
from agentdb.search.chunking import FRONT_MATTER, blobs_in, joined
from agentdb.search.formats.shown import Doubt, Unreadable

_MARKDOWN = (".md", ".markdown", ".mdx")
_OFFICE = (".docx", ".xlsx", ".xlsm", ".pptx")
_OLD_OFFICE = (".doc", ".xls", ".ppt", ".odt", ".ods", ".odp")
_ENCRYPTED = b"\xd0\xcf\x11\xe0"  # how an Office file begins that is no zip
# What only a font gives a meaning. At the start of a line, it is a bullet.
_NO_TEXT = re.compile("(?<=[^\n])[\ue000-\uf8ff]|\ufffd")
_TITLE_CHARS = 1000
_ID_FIELDS = ("id", "_id")
_TEXT_FIELDS = ("text", "content", "contents", "body")


_WORDS = {"true": True, "false": False, "null": None}
_MAX_FRONT_MATTER_CHARS = 65_536


class Document(msgspec.Struct, frozen=True):
    source: str
    text: str
    title: str = ""
    metadata: Json = {}
    origin: str | None = None  # the file it was read from


def is_markdown(source: str) -> bool:
    return source.lower().endswith(_MARKDOWN)


def read_documents(path: Path, name: str, max_bytes: int, doubt: Doubt) -> Iterator[Document]:
    suffix, doubt = path.suffix.lower(), cache(doubt)  # each is said once
    try:
        if suffix in (".jsonl", ".ndjson"):
            yield from _read_lines(path, name, max_bytes, doubt)
            return
        if path.stat().st_size > max_bytes:
            raise Unreadable(f"it is over the limit of {max_bytes:,} bytes (limits.fileBytes)")
        if suffix == ".pdf":
            text = _read_pdf(path, max_bytes, doubt)
        elif suffix in _OFFICE:
            text = _read_office(path, max_bytes, doubt)
        else:
            data = path.read_bytes()
            text = decode_text(data, _text_encoding(data, path, doubt)) or ""
    except OSError as error:
        raise Unreadable(error.strerror) from error
    except UsageError as error:
        raise Unreadable(str(error).rstrip(".")) from error
    if suffix in (".pdf", *_OFFICE) and _NO_TEXT.search(text):
        doubt("some of its signs are drawn by a font of their own, and cannot be read")
    title, metadata = "", {}
    if suffix in (".html", ".htm", ".xhtml"):
        from agentdb.search.formats.html import html_to_text

        title, text = html_to_text(text, doubt)
    elif suffix == ".ipynb":
        text = _cells_of(text, doubt)
    elif suffix in _MARKDOWN:
        try:
            metadata = fields_of(text)
        except ValueError as error:
            doubt(f"its front matter is taken as plain text, since {error}")
        if isinstance(metadata.get("title"), str | int | float):
            title = shortened(str(metadata["title"]), _TITLE_CHARS)
    if encoded := sum(end - start for start, end in blobs_in(text)):
        doubt(f"{encoded:,} characters of encoded data are left out of search")
    yield Document(name, text, title, metadata, name)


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
        metadata = as_json({**fields, **metadata})
    except TypeError as error:
        raise UsageError(f"its metadata is not JSON ({error})") from error
    text = text.replace("\r\n", "\n")
    return Document(str(id), text if text.strip() else str(title), str(title), metadata, origin)


def _read_lines(path: Path, name: str, max_bytes: int, doubt: Doubt) -> Iterator[Document]:
    with path.open("rb") as file:
        _text_encoding(file.read(1 << 20), path, doubt)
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
        doubt(f"skipped {skipped:,} of its lines. The first is {first_problem}")


def _text_encoding(data: bytes, path: Path, doubt: Doubt) -> str:
    """Refuses a binary file, and tells `doubt` of an encoding that had to be guessed."""
    if not (encoding := encoding_of(data)):
        is_old = path.suffix.lower() in _OLD_OFFICE
        raise Unreadable("save it as DOCX, XLSX, PPTX or PDF" if is_old else "it is binary")
    if not (encoding.startswith("utf") or data.isascii()):
        doubt(f"it is not UTF-8, and {encoding} is a guess")
    return encoding


def _read_pdf(path: Path, max_bytes: int, doubt: Doubt) -> str:
    require_extra("pdf")
    from agentdb.search.formats.pdf import read_pdf

    with _as_unreadable("PDF"):
        return read_pdf(path, max_bytes, doubt)


def _read_office(path: Path, max_bytes: int, doubt: Doubt) -> str:
    require_extra("office")
    from agentdb.search.formats.package import Package

    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if file.read(len(_ENCRYPTED)) == _ENCRYPTED:
            raise Unreadable("it has a password, or is of an older format")
    with _as_unreadable(suffix[1:].upper()), zipfile.ZipFile(path) as archive:
        if suffix == ".docx":
            from agentdb.search.formats.word import read_docx

            text = read_docx(package := Package(archive, max_bytes), doubt)
        elif suffix == ".pptx":
            from agentdb.search.formats.slides import read_pptx

            text = read_pptx(package := Package(archive, max_bytes), doubt)
        else:  # its cells are read one by one, so it can be larger
            from agentdb.search.formats.sheets import read_xlsx

            text = read_xlsx(package := Package(archive, 2 * max_bytes), path, max_bytes, doubt)
        package.name_what_is_missing(text, doubt)
    if not text.strip():
        raise Unreadable("it holds no text")
    return text


@contextmanager
def _as_unreadable(kind: str) -> Iterator[None]:
    try:
        yield
    except (Unreadable, OSError):
        raise
    except Exception as error:  # a damaged file can make its library raise almost anything
        raise Unreadable(f"it is no readable {kind} ({error})") from error


def _cells_of(notebook: str, doubt: Doubt) -> str:
    """Each cell's source, and those of its outputs that are text."""

    def shown_by(output: Json) -> Any:
        data, error = output.get("data", {}), filter(None, map(output.get, ("ename", "evalue")))
        texts = (output.get("text"), data.get("text/markdown"), data.get("text/plain"))
        if not any(texts[:2]) and any(kind.startswith("image/") for kind in data):
            doubt("its pictures cannot be read")
        return next(filter(None, texts), ": ".join(error))

    def text_of(cell: Json) -> str:
        outputs = map(shown_by, cell.get("outputs", ()))
        return "\n".join("".join(lines).rstrip() for lines in (cell["source"], *outputs) if lines)

    try:
        cells = msgspec.json.decode(notebook)["cells"]
        return joined((f"cell {number}", text_of(cell)) for number, cell in enumerate(cells, 1))
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError, RecursionError):
        doubt("it is no notebook of version 4, so it is taken as plain text")
        return notebook


def fields_of(text: str) -> Json:
    """Raises ValueError, with the reason, where there is front matter that cannot be read."""
    if not (front := FRONT_MATTER.match(text)):
        return {}
    if front.end() > _MAX_FRONT_MATTER_CHARS:
        raise ValueError(f"it is over {_MAX_FRONT_MATTER_CHARS:,} characters")
    try:
        if front[1] is None:
            fields = msgspec.toml.decode(front[2])
        else:  # a few aliases can stand for gigabytes
            fields = parse_yaml(front[1], first_line=2, unquoted=_typed, aliases=False)
        if nested_too_deeply(fields):
            raise RecursionError
        # Anything but fields is mere text between two rules.
        return json_object(fields, "front matter") if isinstance(fields, dict) else {}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (msgspec.MsgspecError, UsageError) as error:
        raise ValueError(str(error).rstrip(".")) from None


def _typed(text: str) -> Any:
    """A number only if it would be written the same again, so 01234 and 1.10 stay text."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(number := kind(text)) == text and text[-1].isdigit():
                return number
    return _WORDS.get(text.lower(), text)
