"""List a project's files as git would, hidden ones too, and tell which have changed."""

import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from agentdb.base.walk import IgnoreRules
from agentdb.errors import UsageError
from agentdb.host.key import KEY_SUFFIX
from agentdb.host.settings import Limits
from agentdb.workspace.git import tracked_though_ignored

OWN_FOLDERS = (".git", ".agentdb")
UNDONE = ".agentdb/undone"  # where `undo` keeps what commands had left
_MADE_BY_TOOLS = ("node_modules", "__pycache__")
_MARKS_OF_TOOLS = ("pyvenv.cfg", "CACHEDIR.TAG")
_CLOCK_TICK_NS = 2_000_000_000  # of the coarsest file systems


class TooLargeError(UsageError):
    pass


class Listing(NamedTuple):
    """Paths count from the project's folder, and have forward slashes."""

    folders: list[str]  # each after its parent
    files: dict[str, os.stat_result]  # and links
    ignored: set[str]  # the outermost of what is passed over

    def passes_over(self, path: str) -> bool:
        parts = path.split("/")
        return any("/".join(parts[:n]) in self.ignored for n in range(1, len(parts) + 1))


def list_project(root: Path, database: Path, limits: Limits) -> Listing:
    listing, size, ours = Listing([], {}, set()), 0, str(database.resolve())
    pending = [(str(root), "", IgnoreRules.above(root))]
    outputs, tracked = set(_redirected_outputs()), cache(lambda: tracked_though_ignored(root))
    while pending:
        folder, prefix, rules = pending.pop()
        try:
            with os.scandir(folder) as found:
                entries = {entry.name: entry for entry in found}
        except OSError:
            entries = None
        if entries is None or (prefix and not entries.keys().isdisjoint(_MARKS_OF_TOOLS)):
            listing.ignored.add(prefix[:-1])
            continue
        listing.folders.append(prefix)
        rules = rules.inside(Path(folder)) if ".gitignore" in entries else rules
        for name, entry in entries.items():
            is_folder, path = entry.is_dir(follow_symlinks=False), prefix + name
            is_ours = is_of_the_database(entry.path, ours)
            is_special = not (is_folder or entry.is_file() or entry.is_symlink())
            is_known = name in OWN_FOLDERS or name in _MADE_BY_TOOLS
            is_left_out = is_ours or is_special or is_known
            if is_left_out or (rules.match(entry.path, is_folder) and path not in tracked()):
                listing.ignored.add(path)
            elif is_folder:
                pending.append((entry.path, f"{path}/", rules))
            else:
                with suppress(OSError):  # it has just gone
                    status = entry.stat(follow_symlinks=False)
                    if (status.st_dev, status.st_ino) in outputs:
                        listing.ignored.add(path)
                    else:
                        listing.files[path], size = status, size + status.st_size
        if len(listing.files) > limits.workspace_files or size > limits.workspace_bytes:
            raise TooLargeError(
                f"{root} has over {limits.workspace_files:,} files or {limits.workspace_bytes:,} "
                "bytes that git does not ignore (limits.workspaceFiles, limits.workspaceBytes)."
            )
    return listing


def is_of_the_database(path: str, database: str) -> bool:
    return f"{path}-".startswith(f"{database}-") or path.endswith(KEY_SUFFIX)


def is_made_by_a_tool(folder: Path) -> bool:
    marks = (folder / name for name in _MARKS_OF_TOOLS)
    return folder.name in _MADE_BY_TOOLS or any(map(os.path.exists, marks))


def is_behind_a_link(path: Path) -> bool:
    return Path(os.path.realpath(path.parent)) != path.parent


def _redirected_outputs() -> Iterator[tuple[int, int]]:
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            yield status.st_dev, status.st_ino


class Content(NamedTuple):
    data: bytes | None  # of a link: its target. None if it is too large to keep, or unreadable
    mode: int


def content_of(path: str | Path, most_bytes: int) -> Content | None:
    """None if there is no such file."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    with suppress(OSError):
        if stat.S_ISLNK(status.st_mode):
            return Content(os.fsencode(os.readlink(path)), status.st_mode)  # noqa: PTH115
        if stat.S_ISREG(status.st_mode) and status.st_size <= most_bytes:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path costs more than this
                return Content(file.read(), status.st_mode)
    return None if stat.S_ISDIR(status.st_mode) else Content(None, status.st_mode)


def content_in(root: Path, path: str, most_bytes: int) -> Content | None:
    """If a link has taken the place of its folder, what lies behind that is another file."""
    return None if is_behind_a_link(root / path) else content_of(root / path, most_bytes)


class Difference(NamedTuple):
    path: str
    before: Content | None
    after: Content | None
    new_folders: int = 0


def status_of(before: object, after: object) -> str:
    """Each is None where there is no such file."""
    return "edited" if before and after else "deleted" if before else "created"


class _Kept(NamedTuple):
    version: tuple[int, ...]
    mode: int
    place: tuple[int, int] | None  # where its bytes begin in the spool, and how many they are
    is_recent: bool  # so a change might leave its version as it is


class Snapshot(NamedTuple):
    listing: Listing
    files: dict[str, _Kept]


class Snapshots:
    """Of one folder. Its content is kept in a file without a name, which no kill leaves behind."""

    def __init__(self, root: Path, database: Path, limits: Limits) -> None:
        self._root, self._database, self._limits = root, database, limits
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._latest: dict[str, _Kept] = {}
        self._lock = threading.RLock()

    def __del__(self) -> None:
        self._spool.close()

    def take(self, since: Snapshot | None = None) -> Snapshot:
        """The files of `since` stay in it, even if git has come to ignore them."""
        with self._lock:
            listing = list_project(self._root, self._database, self._limits)
            for path in since.files.keys() - listing.files.keys() if since else ():
                with suppress(OSError):
                    if not is_behind_a_link(self._root / path):
                        listing.files[path] = (self._root / path).lstat()
            recently = time.time_ns() - _CLOCK_TICK_NS
            kept = ((path, self._keep(path, s, recently)) for path, s in listing.files.items())
            self._latest = {path: file for path, file in kept if file}
            return Snapshot(listing, self._latest)

    def differences(self, before: Snapshot, after: Snapshot) -> Iterator[Difference]:
        folders = set(before.listing.folders)
        for path in sorted(before.files.keys() | after.files.keys()):
            then, now = before.files.get(path), after.files.get(path)
            if then and now and then.mode == now.mode:
                if (then.place or then.version) == (now.place or now.version):
                    continue
            elif not then and before.listing.passes_over(path):  # it may have been there all along
                continue
            if (old := self._read(then)) != (new := self._read(now)) or (old and old.data is None):
                around = (path[: at + 1] for at, sign in enumerate(path) if sign == "/")
                made = 0 if then else sum(folder not in folders for folder in around)
                yield Difference(path, old, new, made)

    def _keep(self, path: str, status: os.stat_result, recently: int) -> _Kept | None:
        version = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
        known = self._latest.get(path)
        if known and known.version == version and not known.is_recent:
            return known
        content = content_of(f"{self._root}/{path}", self._limits.changed_file_bytes)
        if content is None:
            return None
        place = known.place if known and self._read(known) == content else None
        if place is None and content.data is not None:
            place = (self._spool.seek(0, os.SEEK_END), self._spool.write(content.data))
        return _Kept(version, content.mode, place, max(version[:2]) > recently)

    def _read(self, file: _Kept | None) -> Content | None:
        if file is None or file.place is None:
            return file and Content(None, file.mode)
        with self._lock:
            self._spool.seek(file.place[0])
            return Content(self._spool.read(file.place[1]), file.mode)
