"""Give a copy of a project a git repository of its own, which borrows the original's objects."""

import re
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentdb.journal.kinds.files import Surroundings
from agentdb.workspace.git import GIT_FAULTS, git

_LEFT_OUT = ("objects", "lfs", "modules", "worktrees", "commondir", "gitdir")
_SHARED_BY_WORKTREES = ("config", "hooks", "info", "logs", "packed-refs", "refs", "shallow")


def copy_repository(original: Path, copy: Path) -> None:
    """Also of a worktree or a submodule, whose `.git` is a file that names another folder."""
    own = _named_in(original / ".git") or original / ".git"
    common, target = _named_in(own / "commondir") or own, copy / ".git"
    if not (own / "HEAD").exists():
        return
    (target / "objects" / "info").mkdir(parents=True)
    (target / "objects" / "info" / "alternates").write_text(f"{common / 'objects'}\n")
    shared = [common / name for name in _SHARED_BY_WORKTREES if common != own]
    for source in (*shared, *(path for path in own.iterdir() if path.name not in _LEFT_OUT)):
        if source.is_dir():
            to = target / source.name
            shutil.copytree(
                source,
                to,
                copy_function=_copy_if_a_file,
                dirs_exist_ok=True,
                ignore_dangling_symlinks=True,
            )
        else:
            _copy_if_a_file(source, target / source.name)
    if (common / "lfs").exists():
        (target / "lfs").symlink_to(common / "lfs")
    for file in filter(Path.exists, (target / "config", target / "config.worktree")):
        for name in re.findall(
            r"(?m)^\s*(worktree|bare(?= *= *true))\b", file.read_text("latin-1")
        ):
            with suppress(*GIT_FAULTS):
                git(copy, "config", "--file", str(file), "--unset", f"core.{name}")


def go_back_to(then: Surroundings, copy: Path) -> None:
    """To the run's first commit, if the repository has that."""
    if not re.fullmatch(r"[0-9a-f]{40,64}", commit := then.commit or ""):
        return
    run = partial(git, copy)
    with suppress(*GIT_FAULTS):
        run("cat-file", "-e", commit)
        for remote in set(run("remote")) - set(then.remotes):  # as in a clone
            run("remote", "remove", "--", remote)
        is_there = run("rev-parse", "HEAD") == [commit]
        if then.branch:
            run("symbolic-ref", "HEAD", f"refs/heads/{then.branch}")
        if is_there:  # what is staged stays so
            run("update-ref", "HEAD", commit)
        else:
            run("reset", "--quiet", commit)


def _named_in(file: Path) -> Path | None:
    with suppress(OSError, ValueError):
        return (file.parent / file.read_text().removeprefix("gitdir:").strip()).resolve()
    return None


def _copy_if_a_file(source: str | Path, target: str | Path) -> None:
    if Path(source).is_file():  # and no daemon's socket
        shutil.copy2(source, target)
