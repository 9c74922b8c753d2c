"""List a folder's files as git would see them: nothing hidden, nothing ignored."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from agentdb.base.files import decode_text
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_Rules = list[tuple[Path, "GitIgnoreSpec"]]  # outermost first


class Walk:
    """Globs are written as in `.gitignore`, relative to the folder."""

    def __init__(
        self,
        folder: Path,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        skipped: Callable[[Path, str], None] = lambda _path, _why: None,
    ) -> None:
        self._folder = folder
        self._include = [(folder, _globs(include))] if include else []
        self._exclude = [(folder, _globs(exclude))] if exclude else []
        self._skipped = skipped
        self._ruled_out: set[Path] = set()

    def __iter__(self) -> Iterator[Path]:
        pending = [(self._folder, self._inherited_rules())]
        while pending:
            folder, rules = pending.pop()
            rules = rules + _rules_in(folder, folder / ".gitignore")
            try:
                with os.scandir(folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                self._skipped(folder, str(error.strerror))
                continue
            below = []
            for entry in entries:
                path, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
                if entry.name.startswith("."):
                    continue
                if _match(rules, path, is_folder) or _match(self._exclude, path, is_folder):
                    self._ruled_out.add(path)
                elif is_folder:
                    below.append((path, rules))
                elif entry.is_symlink() and not self.covers(path):
                    self._ruled_out.add(path)
                    self._skipped(path, "it is a link to something hidden or outside the folder")
                elif path.is_file() and (not self._include or _match(self._include, path, False)):
                    yield path
            pending += reversed(below)

    def ruled_out(self, path: Path) -> bool:
        """After the walk: whether `path` was ignored or excluded, itself or with its folder."""
        return not self._ruled_out.isdisjoint((path, *path.parents))

    def covers(self, path: Path) -> bool:
        """Whether `path` really leads to something in the folder that is not hidden."""
        target = Path(os.path.realpath(path))
        return target.is_relative_to(self._folder) and not any(
            part.startswith(".") for part in target.relative_to(self._folder).parts
        )

    def _inherited_rules(self) -> _Rules:
        chain = [self._folder, *self._folder.parents]
        tops = (
            i for i, p in enumerate(chain) if (p / ".git").exists() or (p / ".agentdb").exists()
        )
        top = next(tops, 0)
        rules = _rules_in(chain[top], chain[top] / ".git" / "info" / "exclude")
        for parent in reversed(chain[1 : top + 1]):
            rules += _rules_in(parent, parent / ".gitignore")
        # Whoever names an ignored folder means to have it read.
        return [] if chain[top] != self._folder and _match(rules, self._folder, True) else rules


def _match(rules: _Rules, path: Path, is_folder: bool) -> bool:
    for base, spec in reversed(rules):
        relative = path.relative_to(base).as_posix() + ("/" if is_folder else "")
        if (verdict := spec.check_file(relative).include) is not None:
            return verdict
    return False


def _rules_in(base: Path, file: Path) -> _Rules:
    if not file.is_file():
        return []
    lines = (decode_text(file.read_bytes()) or "").split("\n")
    return [(base, _compile([line for line in lines if _is_pattern(line)]))]


def _globs(patterns: Sequence[str]) -> "GitIgnoreSpec":
    for pattern in patterns:
        if not _is_pattern(pattern):
            raise UsageError(f'"{pattern}" is not a valid glob.')
    return _compile(patterns)


def _is_pattern(line: str) -> bool:
    try:
        _compile([line])
    except ValueError:
        return False
    return True


def _compile(patterns: Sequence[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns, backend="simple")
