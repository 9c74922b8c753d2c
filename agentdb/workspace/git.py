"""Ask git about a project."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

GIT_FAULTS = (OSError, ValueError, subprocess.CalledProcessError)


def git(project: Path, *words: str) -> list[str]:
    """The words that it prints. It works on that repository alone."""
    places = [f"--git-dir={project / '.git'}", f"--work-tree={project}"]
    return _printed(project, *places, *words).split()


def repository_around(project: Path) -> Path | None:
    """The top of a repository that tracks files of the project, if that is a folder above it."""
    top = next((p for p in (project, *project.parents) if os.path.lexists(p / ".git")), project)
    with suppress(*GIT_FAULTS):
        return top if top != project and _printed(project, "ls-files") else None
    return None


def tracked_though_ignored(folder: Path) -> set[str]:
    """Those files and the folders around them, counted from `folder`."""
    with suppress(*GIT_FAULTS):
        found = _printed(folder, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
        paths = (path.split("/") for path in found.split("\0"))
        return {"/".join(parts[:n]) for parts in paths for n in range(1, len(parts) + 1)}
    return set()


def _printed(folder: Path, *words: str) -> str:
    """It runs none of the repository's hooks."""
    command = ["git", "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=", *words]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True)
    return os.fsdecode(done.stdout)
