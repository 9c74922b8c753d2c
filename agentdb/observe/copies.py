"""Copies of a file's text that lie outside it, and that erasing cannot reach."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from agentdb.base.files import encoding_of, write_atomically
from agentdb.core import Core
from agentdb.errors import AgentDBError, UsageError
from agentdb.host import Host
from agentdb.journal import Entry, Journal, json_list
from agentdb.store import Store

_BLOCK, _OVERLAP = 1 << 22, 1 << 14
_ID = re.compile("[0-9a-f]{24}")


def note_copies(journal: Journal, paths: Iterable[Path]) -> None:
    """Note where exports were written. The list is on the host: the file has no authority."""
    with suppress(OSError):  # a read-only home must not fail an export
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


def exports_holding(
    journal: Journal,
    host: Host,
    erased: Sequence[Entry],
    ids: Set[str],
    is_in: Callable[[str], bool] | None,
) -> list[str]:
    """The exports that hold an erased entry, one of `ids` or, with `is_in`, the erased text."""
    settings, ledger = host.config.observability, _ledger(journal)
    noted = ledger.read_text(errors="surrogateescape").splitlines() if ledger.exists() else []
    paths = [*map(Path, noted), *sorted(host.path(settings.retention.export_path).glob("*.ndjson"))]
    paths += [host.path(settings.trace_path)] if settings.trace_path else []

    def holds(path: Path) -> bool:
        if is_in:
            return any(map(is_in, _blocks(path)))
        try:
            return _has_a_payload_of(path, erased)
        except AgentDBError:  # it is no file of ours
            return any(not ids.isdisjoint(_ID.findall(block)) for block in _blocks(path))

    others = (p for p in dict.fromkeys(paths) if p.is_file() and p != journal.store.path.resolve())
    return [str(path) for path in others if holds(path)]


def _has_a_payload_of(path: Path, entries: Sequence[Entry]) -> bool:
    """Whether that database holds a copy of one of them. A copied payload keeps its salt."""
    keys = ([e.seq for e in entries], {e.id for e in entries}, {e.run_id for e in entries})
    with closing(Store(path, readonly=True, notice=lambda _: None)) as copy:
        salts = copy.column(
            "SELECT salt FROM payloads WHERE seq IN (SELECT value FROM json_each(?) "
            "UNION SELECT seq FROM json_each(?) CROSS JOIN entries AS e ON e.id = value "
            "UNION SELECT seq FROM json_each(?) CROSS JOIN entries ON run_id = value "
            "UNION SELECT seq FROM entries WHERE facts ->> '$.origin.hash' > '')",
            list(map(json_list, keys)),
        )
    return not {entry.salt for entry in entries}.isdisjoint(salts)


def _blocks(path: Path) -> Iterator[str]:
    with suppress(OSError), path.open("rb") as file:
        block = file.read(_BLOCK)
        encodings = {"utf-8", encoding_of(block) or "utf-8"}  # as we wrote it, and as saved since
        while block:
            yield from (block.decode(encoding, "replace") for encoding in encodings)
            block = (more := file.read(_BLOCK)) and block[-_OVERLAP:] + more


def _ledger(journal: Journal) -> Path:
    import platformdirs

    file_id = str(journal.file_id())
    return (
        platformdirs.user_state_path("agentdb", appauthor=False)
        / "exports"
        / file_id.encode().hex()[:48]
    )
