"""Read text as people save it, and write files so that a crash leaves no half of one."""

import codecs
import os
import re
from contextlib import suppress
from pathlib import Path

from agentdb.base.compat import fcntl

_MAX_SETTINGS_BYTES = 50_000_000


def encoding_of(data: bytes) -> str | None:
    """The encoding of a file that starts with `data`, or None if it is binary."""
    import chardet

    # UTF-7 would make other letters of plain ASCII, such as a line of base64.
    found = chardet.detect(data, max_bytes=len(data) or 1, exclude_encodings=["utf-7"])["encoding"]
    # The rest of the file, or an edit of it, may go beyond ASCII.
    return "utf-8" if found == "ascii" else found and codecs.lookup(found).name


def decode_text(data: bytes, encoding: str | None = None) -> str | None:
    """Text with Unix line ends, or None if `data` is binary. Pass its `encoding` if it is known."""
    if not (encoding := encoding or encoding_of(data)):
        return None
    text = data.decode(encoding, "replace").lstrip("\ufeff").rstrip("\x1a").replace("\0", "")
    return re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n") if "\r" in text else text


def decode_settings(data: bytes) -> str | None:
    """`decode_text`, for a file that is meant to be text. UTF-8 spares loading the detector."""
    with suppress(UnicodeDecodeError):
        if not re.search(r"[\x00-\x08\x0e-\x1f]", data.decode()):
            return decode_text(data, "utf-8")
    return decode_text(data)


def read_text(path: Path, fault: type[Exception], file_bytes: int | None = None) -> str:
    """Raises `fault` with the reason why it cannot. `file_bytes` is the config's limit."""
    most, key = (file_bytes, " (limits.fileBytes)") if file_bytes else (_MAX_SETTINGS_BYTES, "")
    try:
        if path.stat().st_size > most:
            raise fault(f"{path} is over the limit of {most:,} bytes{key}.")
        text = decode_settings(path.read_bytes())
    except OSError as error:
        raise fault(f"Cannot read {path}: {error.strerror}.") from error
    if text is None:
        raise fault(f"{path} is not a text file.")
    return text


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """Replace `path` in one step. Without `mode`, it keeps its permissions."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if mode is not None or path.exists():
                draft.chmod(path.stat().st_mode if mode is None else mode)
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
