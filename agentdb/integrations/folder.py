"""Read a folder of files as one. Only one of them is open at a time, so there may be any number."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from agentdb.database import AgentDB, core_of
from agentdb.errors import AgentDBError, NotFoundError, UsageError
from agentdb.host.listener import Listener
from agentdb.journal.verify import Verification
from agentdb.store.query import Table
from agentdb.workspace.listing import UNDONE

T = TypeVar("T")

_RECEIPTS = "SELECT shard_id, head, coalesce(name, shard_id) FROM shards ORDER BY entry"
_TABLES = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'view')"


class FolderVerification(msgspec.Struct, frozen=True):
    valid: bool
    entries: int
    erased: int
    pruned: int
    withheld: int
    files: dict[str, Verification]
    missing_shards: list[str]  # that a file here records, but that are not here
    head: None = None  # each file has its own, like the next
    broken_at: None = None


def files_in(path: Path) -> list[Path]:
    """A file, or every .db under a folder."""
    if not path.is_dir():
        return [path]
    every = (file for file in path.rglob("*.db") if file.is_file())
    if not (found := sorted(file for file in every if not _was_undone(file, path))):
        raise UsageError(f"{path} holds no .db file.")
    return found


def _was_undone(file: Path, folder: Path) -> bool:
    """Then it is a copy of one of the project's own files."""
    return any(
        (folder.resolve() / below).match(UNDONE) for below in file.relative_to(folder).parents
    )


class Folder:
    def __init__(
        self, path: Path, config: Path | None, listener: Listener, user: str | None = None
    ) -> None:
        self._user = user
        self._files = {file.relative_to(path).as_posix(): file for file in files_in(path)}
        for name in [name for name, file in self._files.items() if not file.stat().st_size]:
            listener.notice(f"Skipping {name}: it is empty.")
            del self._files[name]
        if not self._files:
            raise UsageError(f"{path} holds only empty .db files.")
        self._config = config
        self._listener = listener

    def __iter__(self) -> Iterator[tuple[str, AgentDB]]:
        for done, (name, file) in enumerate(self._files.items()):
            self._listener.progress("Reading files", done, len(self._files))
            with self._open(file) as db:
                yield name, self._for_user(db)
        self._listener.progress("Reading files", len(self._files), len(self._files))

    def each(self, work: Callable[[AgentDB], T], *, readonly: bool) -> dict[str, T]:
        """By file. One that lacks what `work` looks for is passed over, unless all do."""
        results, lack = {}, None
        for name, file in self._files.items():
            with self._open(file, readonly) as db:
                try:
                    results[name] = work(self._for_user(db))
                except NotFoundError as error:
                    lack = error
        if lack and not results:
            raise lack
        return results

    def table(self, query: str) -> Table:
        """Each table that the query names holds the rows of all files, and a column `file`."""
        words = set(re.findall(r"\w+", query.lower()))
        with AgentDB(":memory:", config=self._config, listener=self._listener) as merged:
            store = core_of(merged).store
            names = [name for (name,) in store.rows(_TABLES) if name in words - {"sqlite_schema"}]
            inserts = {}
            for name in names:  # a temporary table hides the view, and can outgrow memory
                store.write(f"CREATE TEMP TABLE {name} AS SELECT *, '' AS file FROM {name} WHERE 0")
                width = store.value("SELECT count(*) FROM pragma_table_info(?, 'temp')", (name,))
                inserts[name] = f"INSERT INTO temp.{name} VALUES ({','.join('?' * width)})"
            for file, db in self:
                with core_of(db).store.transaction(write=False) as source:
                    for name, insert in inserts.items():
                        rows = source.execute(f"SELECT *, ? FROM {name}", (file,))
                        store.write_many(insert, rows)
            return core_of(merged).query(query)

    def verify(self, *, strict: bool, signer: Path | None) -> FolderVerification:
        """A shard must also extend the head that its base file, if that is here, last recorded."""
        results: dict[str, Verification] = {}
        ids: dict[str, str | None] = {}
        recorded: dict[str | None, str] = {}
        names: dict[str, str] = {}
        for name, file in self._files.items():
            try:
                with self._open(file) as db:
                    results[name] = db.verify(strict=strict, signer=signer)
                    if results[name].valid:
                        ids[name] = core_of(db).journal.file_id()
                        for id, head, called in core_of(db).store.rows(_RECEIPTS):
                            recorded[id], names[id] = head, called
            except AgentDBError as error:
                results[name] = Verification(False, 0, None, reason=str(error).rstrip("."))
        for name, id in ids.items():
            if id in recorded and recorded[id] != results[name].head:
                with self._open(self._files[name]) as db:
                    if not core_of(db).journal.has_hash(recorded[id]):
                        reason = "it lacks the head that its base file recorded"
                        results[name] = replace(results[name], valid=False, reason=reason)
        entries, erased, pruned, withheld = (
            sum(getattr(result, name) for result in results.values())
            for name in ("entries", "erased", "pruned", "withheld")
        )
        missing = sorted(names[id] for id in recorded.keys() - set(ids.values()) if id)
        valid = all(result.valid for result in results.values())
        return FolderVerification(valid, entries, erased, pruned, withheld, results, missing)

    def _for_user(self, db: AgentDB) -> AgentDB:
        return db if self._user is None else db.for_user(self._user)

    def _open(self, file: Path, readonly: bool = True) -> AgentDB:
        return AgentDB(file, config=self._config, readonly=readonly, listener=self._listener)
