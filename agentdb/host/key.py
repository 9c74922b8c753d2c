"""The redaction key. It lies beside the file, so that a copy of the file leaves it behind."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agentdb.base.files import sync
from agentdb.errors import StoreError

KEY_SUFFIX = "-redaction.key"


class KeyFile:
    """It is made when it is first needed. Until then, and without a file, the key is random."""

    def __init__(
        self,
        database: Path | None = None,
        *,
        may_create: bool = False,
        is_of_an_older_format: Callable[[], bool] = lambda: False,
        has_had_a_key: Callable[[], bool] = lambda: False,
    ) -> None:
        self.path = database and Path(f"{database.resolve()}{KEY_SUFFIX}")
        self._spare_path = database and Path(f"{database.resolve()}-spare{KEY_SUFFIX}")
        self._may_create = may_create
        self._is_of_an_older_format = is_of_an_older_format
        self._has_had_a_key = has_had_a_key
        self._kept: bytes | None = None
        self._random = os.urandom(32).hex().encode()

    def read(self) -> bytes | None:
        if self._kept is None and self.path:
            self._kept = _content_of(self.path)
        return self._kept

    def spare(self) -> bytes | None:
        """Made while the file's own key was missing. That can then be put back, and none lost."""
        return _content_of(self._spare_path) if self._spare_path else None

    def __call__(self) -> bytes:
        if kept := self.read() or self.spare():
            return kept
        is_older = self._is_of_an_older_format()
        key = (is_older and _content_of(older_key_path())) or self._random
        if not (self.path and self._spare_path and self._may_create):
            return key
        is_missing = key is self._random and self._has_had_a_key()
        # Another process may have made the key, and used it, since this one looked.
        return self.read() or keep(self._spare_path if is_missing else self.path, key)


def keep(path: Path, key: bytes) -> bytes:
    """Returns the key that is there afterwards."""
    try:
        _create_private(path, key)
        kept = path.read_bytes().strip()
    except OSError as error:
        raise StoreError(
            f"Cannot keep the redaction key at {path} ({error.strerror}). "
            "Set AGENTDB_REDACTION_KEY."
        ) from None
    if not kept:
        raise StoreError(f"{path} is empty. Restore it, or delete it for a new key.")
    return kept


def older_key_path() -> Path:
    """Formats 1 and 2 had one key for all of a person's files."""
    import platformdirs

    return platformdirs.user_config_path("agentdb", appauthor=False) / "redaction.key"


def _content_of(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes().strip() or None
    return None


def _create_private(path: Path, content: bytes) -> None:
    """Of several processes that do this at once, the first wins and none sees half a file."""
    import tempfile

    path.parent.mkdir(parents=True, exist_ok=True)
    _hide_from_git(path.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
    sync(path.parent)


def _hide_from_git(folder: Path) -> None:
    """A file may be meant for a repository, but never its key. This changes no tracked file."""
    import subprocess

    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return

    def git(*arguments: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)

    with suppress(OSError):
        if git("check-ignore", "--quiet", f"agent.db{KEY_SUFFIX}").returncode == 1:
            exclude = folder / git("rev-parse", "--git-path", "info/exclude").stdout.strip()
            exclude.parent.mkdir(exist_ok=True)
            with exclude.open("a") as file:
                file.write(f"\n*{KEY_SUFFIX}\n")
