"""A copy of the project, and of what programs keep in the home folder, for a program to work in."""

import os
import re
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentdb.base.threads import on_threads
from agentdb.core import Core
from agentdb.errors import UsageError
from agentdb.journal.kinds.files import Surroundings
from agentdb.recording.surroundings import GIT_FAULTS, git, replacing
from agentdb.workspace.changes import restore_start
from agentdb.workspace.listing import list_project

_COPIERS, _SMALL_BYTES = 2, 1_000_000
_STATE_ENTRIES, _STATE_BYTES = 300, 16_000_000  # of one program's state. The rest is linked
_STATE_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME")
_OF_MANY_PROGRAMS = (".config", ".local", "share", "state")
_CREDENTIALS = (".ssh", ".gnupg", ".aws", ".kube", ".docker", ".netrc", ".git-credentials")


class Scratch:
    """It lies in a temporary folder, whose owner removes it."""

    def __init__(self, core: Core, then: Surroundings | None) -> None:
        self._core, self._then = core, then
        self._original = core.host.root.resolve()
        name = re.split(r"[/\\]", then.folders.get("project", ""))[-1] if then else ""
        self.folder = Path(tempfile.mkdtemp(prefix="agentdb-")).resolve()
        is_usable = re.fullmatch(r"\w[^\0:]{0,99}", name)
        self.project = self.folder / "work" / (name if is_usable else self._original.name)
        self.env: dict[str, str] = {}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def moved(self, text: str) -> str:
        """With the copy in place of the project, wherever the text names that."""
        return replacing({str(self._original): str(self.project)})(text)

    @property
    def working_folder(self) -> Path:
        here = Path.cwd()
        inside = here.relative_to(self._original) if here.is_relative_to(self._original) else ""
        return self.project / inside if (self.project / inside).is_dir() else self.project

    def copy_project(self, run_id: str) -> None:
        """The files that the run changed are as they were before it."""
        core, original = self._core, self._original
        listing = list_project(original, core.store.path, core.host.config.limits)
        paths = list(listing.files)

        def copy(some: list[str]) -> None:
            for path in some:
                with suppress(FileNotFoundError, PermissionError):
                    _copy(f"{original}/{path}", f"{self.project}/{path}", listing.files[path])

        try:
            for folder in listing.folders:
                (self.project / folder).mkdir(parents=True, exist_ok=True)
            parts = [partial(copy, paths[n::_COPIERS]) for n in range(_COPIERS)]
            with on_threads(parts, _COPIERS) as copied:
                for part in copied:
                    part.result()
            restore_start(core.journal, self.project, run_id)
            for path in listing.ignored:
                if path == ".git" and (original / path).is_dir():
                    self._copy_repository()
                else:
                    with suppress(FileExistsError, FileNotFoundError):  # restoring has seen to it
                        (self.project / path).symlink_to(original / path)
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

    def _copy_repository(self) -> None:
        """It borrows the objects, and stands at the run's first commit, if it has that."""
        source, target = self._original / ".git", self.project / ".git"

        def large(folder: str, names: list[str]) -> list[str]:
            return ["objects", "lfs", "modules", "worktrees"] if Path(folder) == source else []

        shutil.copytree(source, target, symlinks=True, ignore=large, copy_function=_copy_if_a_file)
        (target / "objects" / "info").mkdir(parents=True)
        (target / "objects" / "info" / "alternates").write_text(f"{source / 'objects'}\n")
        for name in ("lfs", "modules"):
            if (source / name).exists():
                (target / name).symlink_to(source / name)
        if self._then and re.fullmatch(r"[0-9a-f]{40,64}", self._then.commit or ""):
            with suppress(*GIT_FAULTS):
                _go_back_to(self._then, partial(git, self.project))


def _go_back_to(then: Surroundings, git: Callable[..., list[str]]) -> None:
    git("cat-file", "-e", then.commit)
    for remote in set(git("remote")) - set(then.remotes):  # as in a clone
        git("remote", "remove", "--", remote)
    is_there = git("rev-parse", "HEAD") == [then.commit]
    if then.branch:
        git("symbolic-ref", "HEAD", f"refs/heads/{then.branch}")
    if is_there:  # what is staged stays so
        git("update-ref", "HEAD", then.commit)
    else:
        git("reset", "--quiet", then.commit)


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


def _copy_if_a_file(source: str, target: str) -> None:
    if Path(source).is_file():  # and no daemon's socket
        shutil.copy2(source, target)


def _mirror(source: Path, target: Path, *, only_hidden: bool = False) -> None:
    """A folder in which each entry is some program's state."""
    target.mkdir()
    for entry in _entries_in(source):
        is_state = entry.name.startswith(".") or not only_hidden
        if not is_state or entry.name in _CREDENTIALS or Path(entry) in caches():
            (target / entry.name).symlink_to(entry)
        elif entry.name in _OF_MANY_PROGRAMS and entry.is_dir():
            _mirror(Path(entry), target / entry.name)
        else:
            _mirror_state(entry, target)


def _mirror_state(top: os.DirEntry[str], folder: Path) -> None:
    """Copy it level by level, as far as its share goes."""
    pending, entries_left, bytes_left = deque([(top, folder)]), _STATE_ENTRIES, _STATE_BYTES
    while pending:
        entry, folder = pending.popleft()
        target, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
        with suppress(OSError):
            if is_folder and entries_left and len(inside := _entries_in(entry)) <= entries_left:
                target.mkdir()
                pending += ((each, target) for each in inside)
                entries_left -= len(inside)
            elif entry.is_file(follow_symlinks=False) and entry.stat().st_size <= bytes_left:
                shutil.copy2(entry, target)
                bytes_left -= entry.stat().st_size
            else:
                target.symlink_to(entry)


def _entries_in(folder: os.PathLike[str]) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []
