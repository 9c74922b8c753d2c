"""Read what a run did to the project's files, and put them back."""

import difflib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from agentdb.base.files import write_atomically
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.entry import DamagedEntryError
from agentdb.journal.kinds.files import BINARY, ChangeEntry, FileVersion
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.verify import first_altered
from agentdb.redact import Audience, LacksValueError
from agentdb.runs.record import attempts_of, family_of, lineage_of
from agentdb.workspace.listing import (
    OWN_FOLDERS,
    UNDONE,
    Content,
    content_in,
    is_behind_a_link,
    status_of,
)

_ANY_SIZE = 2**31


class FileChange(msgspec.Struct, frozen=True):
    path: str
    status: str  # created, edited or deleted
    diff: str  # as a patch, with placeholders for credentials
    kept_in: str | None = None  # after `undo`: the folder that has the file as a command left it


class _History(NamedTuple):
    """A run's changes to one file, in order."""

    path: str
    entries: list[ChangeEntry]

    @property
    def before(self) -> FileVersion | None:
        return self.entries[0].payload.before

    @property
    def after(self) -> FileVersion | None:
        return self.entries[-1].payload.after

    @property
    def is_a_change(self) -> bool:
        return self.before != self.after or bool(self.before and self.before.text is None)

    @property
    def may_be_the_only_copy(self) -> bool:
        """Nothing tells a file that a command made from one that it moved in from out of sight."""
        return bool(self.after) and not all(entry.payload.written for entry in self.entries)

    @property
    def is_unbroken(self) -> bool:
        """Whether nothing else has changed the file in between."""
        changes = [entry.payload for entry in self.entries]
        return all(a.after == b.before for a, b in pairwise(changes))


def changes_of(journal: Journal, run_id: str) -> list[FileChange]:
    entries = [entry for entry in _entries_of(journal, attempts_of(journal, run_id)) if entry.body]
    return [_as_shown(history) for history in _histories(entries) if history.is_a_change]


def undo(journal: Journal, root: Path, run_id: str, *, dry_run: bool) -> list[FileChange]:
    """All or nothing. Returns the changes that were still there."""
    attempts = attempts_of(journal, run_id)
    if any(run.facts.program and run.facts.fork_of and not run.facts.resumes for run in attempts):
        raise UsageError(f"Run {run_id} is a fork, which has changed only a copy of the project.")
    entries, plan = _entries_of(journal, attempts), {}
    if any(entry.body is None for entry in entries):
        raise UsageError(f"Nothing was undone: some changes of run {run_id} have been removed.")
    files = [_FileOfARun(journal, root, history) for history in _histories(entries)]
    for file, history in ((file, file.history) for file in files if file.history.is_a_change):
        if not file.is_now(history.before):
            if not (history.is_unbroken and file.is_now(history.after)):
                raise UsageError(f"Nothing was undone: {file.why_it_is_not_known}.")
            plan[file] = file.old_content()
    for obstacle in _obstacles_to(plan):
        raise UsageError(f"Nothing was undone: {obstacle} is in the way.")
    kept: dict[_FileOfARun, str] = {}
    if plan and not dry_run:
        kept = _set_aside([file for file in plan if file.history.may_be_the_only_copy], run_id)
        _put_back(plan, [folder for file in files for folder in file.new_folders])
    return [replace(_as_shown(file.history), kept_in=kept.get(file)) for file in plan]


def restore_start(journal: Journal, root: Path, run_id: str) -> list[Path]:
    """In a copy of the project: make the files that a program changed what they were before it."""
    entries = [e for e in _entries_of(journal, lineage_of(journal, run_id)) if e.body]
    files = [_FileOfARun(journal, root, history) for history in _histories(entries)]
    is_kept = (f for f in files if not f.history.before or f.history.before.text is not None)
    plan = {f: f.old_content() for f in is_kept if not f.is_now(f.history.before)}
    for obstacle in set(_obstacles_to(plan)):
        obstacle.unlink()
    for file in (file for file in files if not is_behind_a_link(file.path)):
        with suppress(OSError):  # a clone lacks the folders that were empty
            file.path.parent.mkdir(parents=True, exist_ok=True)
    _put_back(plan, [folder for file in files for folder in file.new_folders])
    return [file.path for file in plan]


class _FileOfARun:
    def __init__(self, journal: Journal, root: Path, history: _History) -> None:
        self.history, self.root = history, root.resolve()
        self._matcher = journal.matcher()
        self._vault = journal.vaults.new(*(entry.seals for entry in history.entries))
        self._name = self._vault.exactly(history.path)
        parts = self._name.replace(os.sep, "/").lower().split("/")
        if {"", ".", "..", *OWN_FOLDERS} & set(parts) or "\0" in self._name or ":" in parts[0][1:2]:
            raise DamagedEntryError(history.entries[0].seq)
        self.path = self.root / self._name
        self._now = content_in(self.root, self._name, _ANY_SIZE)

    @property
    def new_folders(self) -> list[Path]:
        inside = [folder for folder in self.path.parents if self.root in folder.parents]
        return inside[: self.history.entries[0].payload.new_folders]

    @property
    def why_it_is_not_known(self) -> str:
        if any(v and v.text is None for v in (self.history.before, self.history.after)):
            return f"{self._name} was too large to keep (limits.changedFileBytes)"
        return f"{self._name} has changed since"

    def is_now(self, version: FileVersion | None) -> bool:
        now = self._now
        if version is None or now is None:
            return version is None and now is None
        if version.text is None or now.data is None or _kind(now.mode) != _kind(version.mode):
            return False
        with suppress(UnicodeError, LookupError):
            text = now.data.decode(_codec_of(version))
            restored = self._vault.restored(version.text, Audience.PROGRAM)
            return restored == text or self._matcher.same(version.text, text)
        return False

    def old_content(self) -> Content | None:
        """Without the key, a credential that the file still has can be taken from there."""
        if (version := self.history.before) is None:
            return None
        if version.text is None:
            raise UsageError(f"Nothing was undone: {self.why_it_is_not_known}.")
        self.is_now(self.history.after)
        for placeholder, value in self._matcher.guessed.items():
            self._vault.add_guess(placeholder, value)
        try:
            text = self._vault.exactly(version.text, Audience.PROGRAM)
            return Content(text.encode(_codec_of(version)), version.mode)
        except LacksValueError as error:
            raise UsageError(f"{self._name} cannot be put back. {error}") from None
        except (UnicodeError, LookupError):
            raise DamagedEntryError(self.history.entries[0].seq) from None


def _obstacles_to(plan: dict[_FileOfARun, Content | None]) -> Iterator[Path]:
    """Files and links that stand where a folder is needed, or in a folder where a file is."""
    going = {file.path for file, content in plan.items() if content is None}
    for file in (file for file, content in plan.items() if content):
        around = (path for path in reversed(file.path.parents) if file.root in path.parents)
        found = [path for path in around if os.path.lexists(path) and not _is_a_folder(path)][:1]
        if not found and _is_a_folder(file.path):
            found = [path for path in file.path.rglob("*") if not _is_a_folder(path)]
        yield from (path for path in found if path not in going)


def _set_aside(files: list[_FileOfARun], run_id: str) -> dict[_FileOfARun, str]:
    """Copy them into a new folder, which git ignores."""
    if not files:
        return {}
    root = files[0].root
    try:
        (root / UNDONE).mkdir(parents=True, exist_ok=True)
        write_atomically(root / UNDONE / ".gitignore", b"*\n", 0o644)
        start = run_id[:8] if run_id.isalnum() else "run"  # an id must not choose a path
        folder = Path(tempfile.mkdtemp(prefix=f"{start}-", dir=root / UNDONE))
        for file in files:
            copy = folder / file.path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file.path, copy, follow_symlinks=False)
    except OSError as error:
        raise UsageError(f"Nothing was undone: no copy can be kept in {UNDONE}: {error}") from error
    return dict.fromkeys(files, f"{UNDONE}/{folder.name}")


def _put_back(plan: dict[_FileOfARun, Content | None], new_folders: list[Path]) -> None:
    """Removals come first, since a file and a folder may have taken each other's place."""
    try:
        for file in (file for file, content in plan.items() if content is None):
            file.path.unlink(missing_ok=True)
        for folder in {*new_folders, *(file.path for file, content in plan.items() if content)}:
            _remove_empty_folders(folder)
        for file, content in plan.items():
            if content:
                _write(file.path, content)
    except OSError as error:
        raise UsageError(f"Cannot put back {error.filename}: {error.strerror}.") from error


def _write(path: Path, content: Content) -> None:
    if is_behind_a_link(path):
        raise UsageError(f"{path} was not put back, since a link leads there.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISLNK(content.mode):
        path.unlink(missing_ok=True)
        path.symlink_to(os.fsdecode(content.data or b""))
    else:
        write_atomically(path, content.data or b"", content.mode & 0o777)


def _remove_empty_folders(top: Path) -> None:
    if _is_a_folder(top) and not is_behind_a_link(top):
        for folder, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):  # it has other files
                if Path(folder) != Path.cwd():
                    Path(folder).rmdir()


def _is_a_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _entries_of(journal: Journal, runs: list[RunEntry]) -> list[ChangeEntry]:
    ids = [id for run in runs for id in family_of(journal, str(run.id))]
    found = (e for id in ids for e in journal.of_run(id, ChangeEntry) if isinstance(e, ChangeEntry))
    entries = sorted(found, key=lambda entry: entry.seq)
    if seq := first_altered(journal.store, [entry.seq for entry in entries]):
        raise DamagedEntryError(seq)
    return entries


def _histories(entries: list[ChangeEntry]) -> list[_History]:
    by_path: dict[str, list[ChangeEntry]] = {}
    for entry in entries:
        by_path.setdefault(entry.payload.path, []).append(entry)
    return [_History(path, by_path[path]) for path in sorted(by_path)]


def _as_shown(history: _History) -> FileChange:
    before, after, path = history.before, history.after, history.path
    status = status_of(before, after)
    names = (f"a/{path}" if before else "/dev/null", f"b/{path}" if after else "/dev/null")
    versions = list(filter(None, (before, after)))
    if any(version.text is None or version.encoding == BINARY for version in versions):
        how = "Large" if any(version.text is None for version in versions) else "Binary"
        return FileChange(path, status, f"{how} files {names[0]} and {names[1]} differ\n")
    lines = list(difflib.unified_diff(_lines_of(before), _lines_of(after), *names))
    if before and after and before.mode != after.mode:
        lines[:0] = [f"old mode {before.mode:o}\n", f"new mode {after.mode:o}\n"]
    return FileChange(path, status, "".join(lines))


def _lines_of(version: FileVersion | None) -> list[str]:
    *whole, last = (version.text or "" if version else "").split("\n")
    ending = [f"{last}\n\\ No newline at end of file\n"] if last else []
    return [f"{line}\n" for line in whole] + ending


def _codec_of(version: FileVersion) -> str:
    return "latin-1" if version.encoding == BINARY else version.encoding


def _kind(mode: int) -> tuple[int, int]:
    """All that a clone keeps of a mode."""
    return stat.S_IFMT(mode), mode & stat.S_IXUSR
