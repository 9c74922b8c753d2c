"""A copy of the project, and of what programs keep in the home folder, for a program to work in."""

import os
import re
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentdb.base.threads import on_threads
from agentdb.core import Core
from agentdb.errors import UsageError
from agentdb.journal.kinds.files import Surroundings
from agentdb.recording.repositories import copy_repository, go_back_to
from agentdb.recording.surroundings import replacing
from agentdb.workspace.changes import restore_start
from agentdb.workspace.git import repository_around
from agentdb.workspace.listing import (
    OWN_FOLDERS,
    Listing,
    TooLargeError,
    is_behind_a_link,
    is_made_by_a_tool,
    is_of_the_database,
    list_project,
)

_COPIERS, _SMALL_BYTES = 2, 1_000_000
_STATE_ENTRIES, _STATE_BYTES = 300, 16_000_000  # of one program's state. The rest is linked
_IGNORED_ENTRIES, _IGNORED_BYTES = 5_000, 250_000_000  # of what git ignores
_MOST_LINKS = 5_000  # in one folder
_PATH_FILES = ("lib/*/site-packages/*.pth", "Lib/site-packages/*.pth")
_STATE_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME")
_OF_MANY_PROGRAMS = (".config", ".local", "share", "state")
_CREDENTIALS = (".ssh", ".gnupg", ".aws", ".kube", ".docker", ".netrc", ".git-credentials")


class Scratch:
    """It lies in a temporary folder, whose owner removes it."""

    def __init__(self, core: Core, then: Surroundings | None) -> None:
        self._core, self._then = core, then
        root = core.host.root.resolve()
        self._original, self._listing = _what_to_copy(core, root)
        folders = then.folders if then else {}
        self._recorded = folders.get("project" if self._original == root else "repository", "")
        name = re.split(r"[/\\]", self._recorded)[-1]
        self.folder = Path(tempfile.mkdtemp(prefix="agentdb-")).resolve()
        is_usable = re.fullmatch(r"\w[^\0:]{0,99}", name)
        self._copy = self.folder / "work" / (name if is_usable else self._original.name)
        self.project = self._copy / root.relative_to(self._original)
        self.env: dict[str, str] = {}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.folder.exists():  # the program has left folders that may not be written
            for folder, inside, _ in os.walk(self.folder):
                for path in (Path(folder, name) for name in inside):
                    with suppress(OSError):
                        if not path.is_symlink():
                            path.chmod(stat.S_IRWXU)
            shutil.rmtree(self.folder, ignore_errors=True)

    def moved(self, text: str) -> str:
        """With the copy in place of the project, wherever the text names that."""
        return replacing({str(self._original): str(self._copy)})(text)

    @property
    def working_folder(self) -> Path:
        here = Path.cwd()
        if not here.is_relative_to(self._original):
            return self.project
        there = self._copy / here.relative_to(self._original)
        return there if there.is_dir() else self.project

    def copy_project(self, run_id: str, *, is_unconfined: bool) -> None:
        """The files that the run changed are as they were before it."""
        core, original, listing = self._core, self._original, self._listing
        paths = list(listing.files)

        def copy(some: list[str]) -> None:
            for path in some:
                with suppress(FileNotFoundError, PermissionError):
                    _copy(f"{original}/{path}", f"{self._copy}/{path}", listing.files[path])

        try:
            for folder in listing.folders:
                (self._copy / folder).mkdir(parents=True, exist_ok=True)
            parts = [partial(copy, paths[n::_COPIERS]) for n in range(_COPIERS)]
            with on_threads(parts, _COPIERS) as copied:
                for part in copied:
                    part.result()
            restored = restore_start(core.journal, self.project, run_id)
            links = (self._copy / p for p in paths if stat.S_ISLNK(listing.files[p].st_mode))
            self._lead_inward({*links, *restored})
            self._add_ignored(listing.ignored, is_unconfined=is_unconfined)
            self._redirect_editable_installs(listing.ignored)
            self._link_neighbours()
            if self._then:
                go_back_to(self._then, self._copy)
        except OSError as error:
            raise UsageError(f"Cannot copy {original} to {self.folder}: {error}.") from error

    def copy_home(self) -> None:
        """Also gives it a temporary folder of its own."""
        (temporary := self.folder / "tmp").mkdir()
        self.env |= dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(temporary))
        _mirror(Path.home(), home := self.folder / "home", only_hidden=True)
        self.env |= dict.fromkeys(("HOME", "USERPROFILE"), str(home))
        for variable in filter(os.environ.get, _STATE_VARIABLES):
            _mirror(Path(os.environ[variable]), target := self.folder / variable.lower())
            self.env[variable] = str(target)

    def _add_ignored(self, paths: Iterable[str], *, is_unconfined: bool) -> None:
        """An unconfined program could write through a link, so it gets copies if they fit."""
        to_copy, database = [], str(self._core.store.path.resolve())
        for source, target in ((self._original / p, self._copy / p) for p in sorted(paths)):
            if os.path.lexists(target) or not target.parent.is_dir() or is_behind_a_link(target):
                continue  # restoring has seen to it
            if source.name == ".git":
                copy_repository(source.parent, target.parent)
            elif source.name in OWN_FOLDERS:
                _mirror_own_folder(source, target)
            elif is_of_the_database(str(source), database):
                target.symlink_to(source)
            elif is_unconfined and not is_made_by_a_tool(source):
                to_copy.append((source, target))
            else:
                _link_inside(source, target)
        if linked := _copy_some(to_copy, _IGNORED_ENTRIES, _IGNORED_BYTES):
            names = ", ".join(str(path.relative_to(self._original)) for path in linked[:3])
            self._core.host.listener.notice(
                f"Linked and not copied, so the program can change the original: {names}"
                + (f" and {len(linked) - 3:,} more" if linked[3:] else "")
            )

    def _lead_inward(self, links: Iterable[Path]) -> None:
        """Links that name the project by its full path."""
        moved = replacing(dict.fromkeys((str(self._original), self._recorded), str(self._copy)))
        for link in (path for path in links if path.is_symlink() and not is_behind_a_link(path)):
            if (target := moved(old := str(link.readlink()))) != old:
                link.unlink()
                link.symlink_to(target)

    def _redirect_editable_installs(self, ignored: Iterable[str]) -> None:
        """A virtual environment would import the project's code from the original."""
        folders = [*(self._original / p for p in ignored), Path(os.environ.get("VIRTUAL_ENV", ""))]
        venvs = [folder for folder in folders if os.path.exists(folder / "pyvenv.cfg")]  # noqa: PTH110
        files = (file for venv in venvs for glob in _PATH_FILES for file in venv.glob(glob))
        lines = [line for file in files for line in os.fsdecode(file.read_bytes()).splitlines()]
        if inside := [line for line in lines if Path(line).is_relative_to(self._original)]:
            paths = dict.fromkeys(filter(None, (os.environ.get("PYTHONPATH"), *inside)))
            self.env["PYTHONPATH"] = self.moved(os.pathsep.join(paths))

    def _link_neighbours(self) -> None:
        """So that `../agent.py` is found. A repository is not: git would work on the original."""
        neighbours = _entries_in(self._original.parent)
        for path in neighbours if len(neighbours) <= _MOST_LINKS else ():
            if path.name not in (*OWN_FOLDERS, self._copy.name, self._original.name):
                (self._copy.parent / path.name).symlink_to(path)


def _what_to_copy(core: Core, project: Path) -> tuple[Path, Listing]:
    """The whole repository, if the project is a part of one that is within the limits."""
    listing_of = partial(list_project, database=core.store.path, limits=core.host.config.limits)
    if top := repository_around(project):
        with suppress(TooLargeError):
            listing = listing_of(top)
            if f"{project.relative_to(top).as_posix()}/" in listing.folders:
                return top, listing
    return project, listing_of(project)


def caches() -> list[Path]:
    """Programs share these, and can fill them again."""
    home = Path.home()
    return [Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache"), home / ".npm"]


def _copy(source: str, target: str, status: os.stat_result) -> None:
    """`shutil.copy2`, without its eight further system calls for each file."""
    if not (stat.S_ISREG(status.st_mode) and status.st_size < _SMALL_BYTES):
        shutil.copy2(source, target, follow_symlinks=False)
        return
    with open(source, "rb", buffering=0) as old, open(target, "xb") as new:  # noqa: PTH123
        new.write(old.read())
    os.chmod(target, status.st_mode)  # noqa: PTH101
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _link_inside(source: Path, target: Path) -> None:
    """A folder stays one, or git would no longer ignore it."""
    if (
        source.is_symlink()
        or not source.is_dir()
        or len(inside := _entries_in(source)) > _MOST_LINKS
    ):
        target.symlink_to(source)
        return
    target.mkdir()
    for path in inside:
        if path.name == ".gitignore" and path.is_file():  # git follows no link to one
            shutil.copy2(path, target)
        else:
            (target / path.name).symlink_to(path)


def _mirror_own_folder(source: Path, target: Path) -> None:
    """Git must see the settings as they are. The files and their keys stay where they are."""
    target.mkdir()
    for path in _entries_in(source):
        if ".db" in path.name:
            (target / path.name).symlink_to(path)
        else:
            _copy_some([(path, target / path.name)], _STATE_ENTRIES, _STATE_BYTES)


def _mirror(source: Path, target: Path, *, only_hidden: bool = False) -> None:
    """A folder in which each entry is some program's state."""
    target.mkdir()
    for path in _entries_in(source):
        is_state = path.name.startswith(".") or not only_hidden
        if not is_state or path.name in _CREDENTIALS or path in caches():
            (target / path.name).symlink_to(path)
        elif path.name in _OF_MANY_PROGRAMS and path.is_dir():
            _mirror(path, target / path.name)
        else:
            _copy_some([(path, target / path.name)], _STATE_ENTRIES, _STATE_BYTES)


def _copy_some(pairs: list[tuple[Path, Path]], entries_left: int, bytes_left: int) -> list[Path]:
    """Level by level, as far as that share goes. Returns the rest, which it has linked."""
    pending, linked = deque(pairs), []
    while pending:
        source, target = pending.popleft()
        with suppress(OSError):
            status = source.lstat()
            is_folder, is_file = stat.S_ISDIR(status.st_mode), stat.S_ISREG(status.st_mode)
            if is_folder and entries_left and len(inside := _entries_in(source)) <= entries_left:
                target.mkdir()
                pending += ((path, target / path.name) for path in inside)
                entries_left -= len(inside)
            elif is_file and status.st_size <= bytes_left:
                shutil.copy2(source, target)
                bytes_left -= status.st_size
            else:
                target.symlink_to(source)
                linked += [source] if is_folder or is_file else []
    return linked


def _entries_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []
