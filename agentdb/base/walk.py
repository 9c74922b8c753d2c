"""List a folder's files as git would see them: nothing hidden, nothing ignored."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from agentdb.base.files import decode_settings
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


class IgnoreRules:
    """Those of git that hold in one folder."""

    def __init__(self, rules: Sequence[tuple[Path, "GitIgnoreSpec"]] = ()) -> None:
        """Each with the folder that it counts from, the innermost first."""
        self._rules = rules
        self._starts = [len(os.path.join(base, "")) for base, _ in rules]  # noqa: PTH118

    @classmethod
    def above(cls, folder: Path) -> "IgnoreRules":
        """Up to the top of its repository or project."""
        chain = [folder, *folder.parents]
        tops = (
            i for i, p in enumerate(chain) if (p / ".git").exists() or (p / ".agentdb").exists()
        )
        top = next(tops, 0)
        rules = cls().inside(chain[top], ".git/info/exclude")
        for parent in reversed(chain[1 : top + 1]):
            rules = rules.inside(parent)
        # Whoever names an ignored folder means to have it read.
        return cls() if top and rules.match(str(folder), True) else rules

    def inside(self, folder: Path, name: str = ".gitignore") -> "IgnoreRules":
        if not (file := folder / name).is_file():
            return self
        return IgnoreRules([(folder, _rules_in(file.read_bytes())), *self._rules])

    def match(self, path: str, is_folder: bool) -> bool:
        for start, (_, spec) in zip(self._starts, self._rules, strict=True):
            relative = path[start:].encode(errors="replace").decode() + ("/" if is_folder else "")
            if (verdict := spec.check_file(relative).include) is not None:
                return verdict
        return False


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
        self._include = IgnoreRules([(folder, _globs(include))]) if include else None
        self._exclude = IgnoreRules([(folder, _globs(exclude))] if exclude else [])
        self._skipped = skipped
        self._ruled_out: set[Path] = set()

    def __iter__(self) -> Iterator[Path]:
        pending = [(self._folder, IgnoreRules.above(self._folder))]
        while pending:
            folder, rules = pending.pop()
            rules = rules.inside(folder)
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
                if any(each.match(entry.path, is_folder) for each in (rules, self._exclude)):
                    self._ruled_out.add(path)
                elif is_folder:
                    below.append((path, rules))
                elif entry.is_symlink() and not self.covers(path):
                    self._ruled_out.add(path)
                    self._skipped(path, "it is a link to something hidden or outside the folder")
                elif path.is_file() and (
                    not self._include or self._include.match(entry.path, False)
                ):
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


@lru_cache(maxsize=256)
def _rules_in(data: bytes) -> "GitIgnoreSpec":
    lines = (decode_settings(data) or "").split("\n")
    return _compile([line for line in lines if _is_pattern(line)], "re2")  # it tries all at once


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


def _compile(
    patterns: Sequence[str], backend: Literal["simple", "re2"] = "simple"
) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns, backend=backend)
