"""Bring the file's documents into line with files, folders and records."""

import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from agentdb.base.text import ERASED, counted
from agentdb.base.walk import Walk
from agentdb.errors import NotFoundError, UsageError
from agentdb.host import Host
from agentdb.host.settings import Chunking
from agentdb.journal.kinds.knowledge import Version
from agentdb.search.formats.shown import Unreadable
from agentdb.search.library import Library
from agentdb.search.readers import Document, from_record, read_documents
from agentdb.store import Store

NAME_BY_TEXT = re.compile("text-[0-9a-f]{16}")
_BATCH_DOCUMENTS = 256
_BATCH_CHARS = 4_000_000
_SETTLED_SECONDS = 2  # a file written more recently could change again within its timestamp
_NOTICES = 10
_EMBEDDED_WHOLE = 1000  # chunks, even though a run waits for it
_IN_DOUBT = " in doubt"  # after a stamp
_READERS_VERSION = 5  # raise it when a file would give another text, title or metadata


class IndexStats(msgspec.Struct):
    documents: int = 0  # of those named, how many the file now holds
    chunks: int = 0
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    removed: int = 0
    skipped: int = 0
    embedded: int = 0
    extensions: dict[str, int] = {}
    skipped_files: dict[str, str] = {}  # each with the reason
    doubts: dict[str, list[str]] = {}  # why a file may not have been read whole, or rightly

    @property
    def summary(self) -> str:
        names = ("added", "updated", "unchanged", "removed", "skipped")
        changes = "".join(f"{n:,} {name}, " for name in names if (n := getattr(self, name)))
        held = f"{counted(self.documents, 'document')} in {counted(self.chunks, 'chunk')}"
        return f"Indexed {held} ({changes}{self.embedded:,} embedded)"


def name_of(path: Path, root: Path) -> str:
    """What the file calls a path: relative inside the project, so that it moves with it."""
    name = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
    return os.fsencode(name).decode(errors="backslashreplace")


def name_by_text(text: str) -> str:
    """The name of a document that has no id. Adding the same text again gives the same name."""
    return f"text-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def is_named_by_text(version: Version) -> bool:
    return version.origin is None and bool(NAME_BY_TEXT.fullmatch(version.source))


def forget_file(store: Store, root: Path, version: Version, user: str) -> None:
    """Drop what the caches note of a document's file: their keys are digests of its name."""
    if version.origin:
        store.cache(_stamp_key(user + version.collection, version.origin), None)
        Folders(store, root, user).forget([version.origin])


def real_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))


def chunking_of(defaults: Chunking, changes: Mapping[str, Any] | None) -> Chunking:
    settings = msgspec.structs.asdict(defaults)
    given = {name: value for name, value in (changes or {}).items() if value is not None}
    if unknown := given.keys() - settings.keys():
        raise UsageError(f"Chunking has no {', '.join(unknown)}. It has {', '.join(settings)}.")
    try:
        if "size" in given and "overlap" not in given:  # keep its share of a chunk
            given["overlap"] = settings["overlap"] * given["size"] // settings["size"]
        return msgspec.convert(settings | given, Chunking)
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"The chunking is not valid: {str(error).replace('`$.', '`')}.") from None


def scope_of(paths: Iterable[Path], root: Path) -> list[str]:
    """Names that cover every document under `paths`."""
    names = [(name_of(p, root), "." if root.is_relative_to(p) else None) for p in paths]
    return list(dict.fromkeys(name for pair in names for name in pair if name))


class Indexer:
    """One pass of indexing."""

    def __init__(
        self,
        library: Library,
        store: Store,
        host: Host,
        collection: str,
        chunking: Chunking,
        user: str,
    ) -> None:
        store.require_writable()
        host.require_within_limit({"collection": collection})
        self._library = library
        self._store = store
        self._host = host
        self._given_collection = collection
        self._collection = host.redactor.text(collection)
        self._chunking = chunking
        self._user = user
        self._folders = Folders(store, host.root, self._user)
        self._stats = IndexStats()
        self._notices = 0
        self._extensions: Counter[str] = Counter()

    def index_paths(
        self,
        paths: Sequence[Path],
        include: Sequence[str],
        exclude: Sequence[str],
        *,
        hurried: bool = False,
    ) -> IndexStats:
        files: dict[Path, None] = {}
        gone: set[str] = set()
        for path in paths:
            walk = Walk(path, include, exclude, self._skip)
            scope = self._host.redactor.value(scope_of([path], self._host.root))
            known = self._library.origins(self._collection, scope)
            if not (path.exists() or known):
                raise NotFoundError(f"There is no file or folder {path}.")
            files |= dict.fromkeys(walk if path.is_dir() else [path] if path.is_file() else [])
            places = {name: self._host.root / real for name, real in known.items()}
            here = {name for name, file in places.items() if file.is_file()}
            if others := self._folders.of_other_projects(known, here) - here:
                self._host.notice_once(
                    f"Keeping the documents of {len(others):,} files that were indexed from "
                    f"another project folder, such as {min(others)}."
                )
            for origin in (name for name in known if name not in others and ERASED not in name):
                file = places[origin]  # refreshed even where today's globs would not pick it
                if origin not in here or walk.ruled_out(file):
                    gone.add(origin)
                elif walk.covers(file):  # the name comes from the file, which has no authority
                    files[file] = None
        folders = [path for path in paths if path.is_dir()] if include else []
        for glob in include if folders else ():
            if not any(next(iter(Walk(folder, [glob], exclude)), None) for folder in folders):
                self._host.listener.notice(f'--include "{glob}" matches no file.')
        own = {Path(f"{self._store.path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm")}
        read = set()
        for done, file in enumerate(files):
            self._host.listener.progress("Reading", done, len(files))
            if file not in own:
                read.add(self._index_file(file, hurried))
        self._host.listener.progress("Reading", len(files), len(files))
        self._folders.note(read)
        for origin in gone - read:
            self._keep_only(origin, [], None)
        return self._finish(hurried=hurried)

    def index_records(self, records: Iterable[Any]) -> IndexStats:
        self._count(self._put(self._documents(records)), "")
        return self._finish()

    def _documents(self, records: Iterable[Any]) -> Iterator[Document]:
        limit = self._host.config.limits.file_bytes
        for number, record in enumerate(records):
            try:
                document = from_record(record, "")
                if len(document.text) > limit:
                    raise UsageError(f"it is over {limit:,} bytes (limits.fileBytes)")
                self._require_within_limit(document)
            except UsageError as error:
                why = str(error).rstrip(".")
                raise UsageError(f"Cannot add document {number}: {why}.") from None
            name = document.source or name_by_text(self._host.redactor.text(document.text))
            yield msgspec.structs.replace(document, source=name)

    def _require_within_limit(self, document: Document) -> None:
        self._host.require_within_limit(
            {"metadata": document.metadata, "title": document.title, "id": document.source}
        )

    def _within_limit(self, documents: Iterable[Document], name: str) -> Iterator[Document]:
        for number, document in enumerate(documents, 1):
            try:
                self._require_within_limit(document)
            except UsageError as error:
                self._doubt(name, f"skipped its document {number}. {str(error).rstrip('.')}")
            else:
                yield document

    def _index_file(self, path: Path, hurried: bool) -> str:
        name = self._host.redactor.text(real_name := name_of(path, self._host.root))
        stamp = self._stamp(path)
        known = self._store.cached(_stamp_key(self._user + self._collection, name)) or ""
        # Doubts may name what is erased later, so they are not kept, and are found anew.
        is_stamped = stamp == (known.removesuffix(_IN_DOUBT) if hurried else known)
        is_untouched = stamp and _without_settings(stamp) == _without_settings(known)
        entries = self._entries_from(name) if is_untouched else []
        # A newer reader may give other words for a file that has not changed.
        if is_untouched and not entries and self._library.retraction_of(name):
            self._stats.skipped += 1
            self._tell(f"Skipped {name}: this text of it was invalidated.")
        elif is_stamped and entries:
            self._stats.unchanged += len(entries)
        else:
            limit, doubt = self._host.config.limits.file_bytes, partial(self._doubt, name)
            try:
                documents = read_documents(path, real_name, limit, doubt)
                entries = self._put(self._within_limit(documents, name))
            except Unreadable as why:
                self._skip(path, str(why))
                entries, stamp = [], None
            self._keep_only(
                name, entries, stamp and stamp + _IN_DOUBT * (name in self._stats.doubts)
            )
        self._count(entries, path.suffix.lower())
        return name

    def _put(self, documents: Iterable[Document]) -> list[int]:
        entries = []
        for batch in _batches(d for d in documents if d.text.strip()):
            changes = self._library.put(batch, self._given_collection, self._chunking)
            for document, (entry, change) in zip(batch, changes, strict=True):
                if change in ("invalidated", "erased"):
                    self._stats.skipped += 1
                    source = self._host.redactor.text(document.source)
                    self._tell(f"Skipped {source}: this text of it was {change}.")
                else:
                    setattr(self._stats, change, getattr(self._stats, change) + 1)
                    entries.append(entry)
        return entries

    def _keep_only(self, origin: str, entries: list[int], stamp: str | None) -> None:
        stale = set(self._entries_from(origin)).difference(entries)
        self._stats.removed += len(stale)
        if stale or self._store.cached(_stamp_key(self._user + self._collection, origin)) != stamp:
            with self._store.transaction():
                self._library.remove(sorted(stale))
                self._store.cache(_stamp_key(self._user + self._collection, origin), stamp)

    def _entries_from(self, origin: str) -> list[int]:
        return self._library.read_from(origin, self._collection)

    def _stamp(self, path: Path) -> str | None:
        """Tells without reading a file that it is as it was when it was last indexed."""
        try:
            stat = path.stat()
        except OSError:
            return None
        if time.time() - stat.st_ctime < _SETTLED_SECONDS:
            return None
        settings = (self._chunking, self._host.config.limits.file_bytes, _READERS_VERSION)
        return repr((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, settings))

    def _skip(self, path: Path, why: str) -> None:
        self._stats.skipped += 1
        self._stats.skipped_files[name := name_of(path, self._host.root)] = why
        self._tell(f"Skipped {name}: {why}.")

    def _doubt(self, name: str, why: str) -> None:
        self._stats.doubts.setdefault(name, []).append(why)
        self._tell(f"Read {name}, but {why}.")

    def _tell(self, notice: str) -> None:
        self._notices += 1
        if self._notices <= _NOTICES:
            self._host.listener.notice(notice)

    def _count(self, entries: list[int], extension: str) -> None:
        self._stats.documents += len(entries)
        self._stats.chunks += self._library.chunk_count(entries)
        self._extensions[extension or "(none)"] += len(entries)

    def _finish(self, *, hurried: bool = False) -> IndexStats:
        if (more := self._notices - _NOTICES) > 0:
            self._host.listener.notice(
                f"{more:,} more were skipped or read in doubt. `agentdb index --json` names all."
            )
        self._library.index.keywords.tidy(self._stats.added + self._stats.updated)
        queue = self._library.index.queue
        if hurried and (left := self._library.chunks_without_vectors()) > _EMBEDDED_WHOLE:
            queue.put_off()
            self._host.listener.notice(
                f"{left:,} chunks are still to be embedded. Until then, only their words find "
                "them. Runs go on with it while they wait for a model; `agentdb index` does it all."
            )
        else:
            self._stats.embedded = queue.embed_pending()
        self._stats.extensions = dict((+self._extensions).most_common())
        return self._stats


def _without_settings(stamp: str) -> str:
    return stamp.partition(", (")[0]


def _stamp_key(collection: str, name: str) -> str:
    return f"stamp {hashlib.sha256(repr((collection, name)).encode()).hexdigest()[:32]}"


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    chars = 0
    for document in documents:
        batch.append(document)
        chars += len(document.text)
        if len(batch) >= _BATCH_DOCUMENTS or chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


class Folders:
    """Tells a project's file that was deleted from one that is only not in this working folder.

    Names are relative to the project, so that it can move. The same database can also be opened
    from another folder, so a cache notes the folder from which each name was last read.
    """

    def __init__(self, store: Store, root: Path, user: str = "") -> None:
        self._user = user
        self._store = store
        self._here = _digest(str(root))
        self._holds_database = store.path.parent == root / ".agentdb"

    def note(self, names: Iterable[str]) -> None:
        """Record that these files were read from the current project folder."""
        if new := [name for name in names if self._folder_of(name) != self._here]:
            with self._store.transaction():
                for name in new:
                    self._store.cache(self._key(name), self._here)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._store.cache(self._key(name), None)

    def of_other_projects(self, names: Iterable[str], found: Collection[str]) -> set[str]:
        """The names that were read from another project. `found` are those that exist here too.

        If most of a folder's files exist here, it is this project, which has moved.
        """
        by_folder: dict[str | None, set[str]] = {}
        for name in names:
            folder = self._here if name.startswith("/") else self._folder_of(name)
            by_folder.setdefault(folder, set()).add(name)
        by_folder.pop(self._here, None)
        if self._holds_database:
            by_folder.pop(None, None)  # from before folders were noted
        others: set[str] = set()
        for group in by_folder.values():
            here, elsewhere = len(group.intersection(found)), len(group.difference(found))
            if here < elsewhere or (here == elsewhere and not self._holds_database):
                others |= group
        return others

    def _folder_of(self, name: str) -> str | None:
        return self._store.cached(self._key(name))

    def _key(self, name: str) -> str:
        return f"folder {_digest(self._user + name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
