"""Read text as people save it, and write files so that a crash leaves no half of one."""

import codecs
import os
import re
from contextlib import suppress
from pathlib import Path

from agentdb.base.system import fcntl

_BOMS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL_BYTES = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{5}")
_NO_NEWS = ("utf-8", "ascii", "iso8859-1")
_SURE = 0.2  # of chardet's confidence
_SAMPLE_BYTES = 8192
_MAX_SETTINGS_BYTES = 50_000_000


def sniff_encoding(data: bytes) -> str | None:
    """The encoding of a file that starts with `data`, or None if it is binary."""
    for bom, encoding in _BOMS:
        if data.startswith(bom):
            return encoding
    sample = data[:_SAMPLE_BYTES]
    stray = sample.count(0) <= max(1, len(sample) / 100) and len(sample) > 16
    if b"\0" in sample and not (stray and not _CONTROL_BYTES.search(sample)):
        return _unmarked_utf16(sample)
    if len(_CONTROL_BYTES.findall(sample)) > len(sample) / 20:
        return None
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    # One damaged byte among good UTF-8 must not turn every other accent into two letters.
    intact = len(text) - len(text.encode("ascii", "ignore")) - broken
    return "utf-8" if broken <= intact else _guess(data)


def doubt_of_encoding(data: bytes) -> str | None:
    """Why the text that `data` decodes to may be wrong."""
    if data.isascii() or not (encoding := sniff_encoding(data)):
        return None
    if not encoding.startswith("utf"):
        return f"it is not UTF-8, and {encoding} is a guess"
    try:
        codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeError:
        return f"some of its bytes are not {encoding}, and became \ufffd"
    return None


def _guess(data: bytes) -> str:
    import chardet

    ascii_start = len(data) - len(data.lstrip(bytes(range(128))))  # it reads only so much
    found = chardet.detect(data[max(ascii_start - _SAMPLE_BYTES, 0) :])
    # A few accents say little, and are most often Western ones.
    is_sure = found["confidence"] >= _SURE or _FOREIGN_WORD.search(data)
    with suppress(LookupError):
        name = codecs.lookup(found["encoding"] or "").name
        if is_sure and name not in _NO_NEWS and "a".encode(name) == b"a":
            return name
    return "cp1252"


def _unmarked_utf16(sample: bytes) -> str | None:
    even, odd = sample[::2], sample[1::2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        plain = low.count(0) + len(_CONTROL_BYTES.findall(low)) < len(low) / 20
        if plain and high.count(0) > len(high) / 2:
            return encoding
    return None


def decode_text(data: bytes) -> str | None:
    """Text with Unix line ends, or None if `data` is binary."""
    encoding = sniff_encoding(data)
    if encoding is None:
        return None
    text = data.decode(encoding, "replace").lstrip("\ufeff").rstrip("\x1a").replace("\0", "")
    return re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n") if "\r" in text else text


def read_text(path: Path, fault: type[Exception], file_bytes: int | None = None) -> str:
    """Raises `fault` with the reason why it cannot. `file_bytes` is the config's limit."""
    most, key = (file_bytes, " (limits.fileBytes)") if file_bytes else (_MAX_SETTINGS_BYTES, "")
    try:
        if path.stat().st_size > most:
            raise fault(f"{path} is over the limit of {most:,} bytes{key}.")
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise fault(f"Cannot read {path}: {error.strerror}.") from error
    if text is None:
        raise fault(f"{path} is not a text file.")
    return text


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` in one step, keeping its permissions."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.write(data)
            file.flush()
            _flush_to_disk(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    if os.name == "nt" and path.is_dir():  # Windows opens no folder, and logs its names itself
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        _flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


def _flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if command := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
        with suppress(OSError):  # some file systems cannot do more
            fcntl.fcntl(descriptor, command)
