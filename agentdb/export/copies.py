"""Copies of a file's text that lie outside it, and that erasing cannot reach."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from pathlib import Path

import msgspec

from agentdb.base.files import sniff_encoding, write_atomically
from agentdb.core import Core
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.journal import Journal

_BLOCK, _OVERLAP = 1 << 22, 1 << 14


def note_copies(journal: Journal, paths: Iterable[Path]) -> None:
    """The list is the host's, since a path inside the file would have no authority."""
    with contextlib.suppress(OSError):  # a read-only home must not fail an export
        ledger = _ledger(journal)
        ledger.parent.mkdir(parents=True, exist_ok=True)
        with ledger.open("a", errors="surrogateescape") as file:
            file.writelines(f"{path.resolve()}\n" for path in paths)


def write_copy(core: Core, path: Path, content: object) -> None:
    """Write text, or data as JSON, and note the path so that `forget` can list it."""
    if not isinstance(content, str):
        data = msgspec.json.encode(core.host.redactor.export(content))
        content = msgspec.json.format(data).decode() + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.samefile(core.store.path):
            raise UsageError(f"{path} is the database itself. Choose another name.")
        write_atomically(path, content.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    note_copies(core.journal, [path])


def exports_holding(journal: Journal, host: Host, holds: Callable[[str, bool], bool]) -> list[str]:
    """`holds` gets a part of a file's text, and whether that file is a database."""
    settings, ledger = host.config.observability, _ledger(journal)
    noted = ledger.read_text(errors="surrogateescape").splitlines() if ledger.exists() else []
    paths = [*map(Path, noted), *sorted(host.path(settings.retention.export_path).glob("*.ndjson"))]
    paths += [host.path(settings.trace_path)] if settings.trace_path else []
    others = (p for p in dict.fromkeys(paths) if p.is_file() and p != journal.store.path.resolve())
    return [str(path) for path in others if any(starmap(holds, _blocks(path)))]


def _blocks(path: Path) -> Iterator[tuple[str, bool]]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        block = file.read(_BLOCK)
        encoding = sniff_encoding(block) or "utf-8"
        is_database = block.startswith(b"SQLite format 3")
        while block:
            yield block.decode(encoding, "replace"), is_database
            block = (more := file.read(_BLOCK)) and block[-_OVERLAP:] + more


def _ledger(journal: Journal) -> Path:
    import platformdirs

    file_id = str(journal.file_id())
    return (
        platformdirs.user_state_path("agentdb", appauthor=False)
        / "exports"
        / file_id.encode().hex()[:48]
    )
