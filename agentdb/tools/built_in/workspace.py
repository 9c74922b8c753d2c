"""Which files an agent may touch: those in the project, but for the ones that hold authority."""

import os
from collections.abc import Iterator
from pathlib import Path

from agentdb.base.files import decode_text
from agentdb.base.walk import Walk
from agentdb.host.key import KEY_SUFFIX
from agentdb.tools.caller import CallingRun
from agentdb.tools.definition import ToolError

_PRIVATE_NAMES = {
    *(".agentdb", ".agenthood", ".git", ".ssh", ".aws", ".gnupg", ".kube", ".docker"),
    *(".netrc", ".npmrc", ".pypirc", ".git-credentials", ".envrc"),
}
_TEMPLATES = (".example", ".sample", ".template")


class Workspace:
    def __init__(self, caller: CallingRun) -> None:
        self.root = caller.host.root.resolve()
        self._caller = caller
        self._host = caller.host
        self._own_folder = caller.own_folder and caller.own_folder.resolve()
        self._database = caller.knowledge.journal.store.path

    def resolve(self, path: str) -> Path:
        """Every part of the path is resolved, so no link leads out, for a new file either."""
        if "\0" in path or Path(path).is_absolute():
            raise ToolError(f"Refused: {path} is not a path relative to the workspace.")
        real = Path(os.path.realpath(self.root / path))
        if not real.is_relative_to(self.root):
            raise ToolError(f"Refused: {path} is outside the workspace.")
        if self._is_private(real):
            raise ToolError(f"Refused: {path} holds settings, credentials or agentdb's own state.")
        return real

    def resolve_to_read(self, path: str) -> Path:
        """Also a file that comes with the agent, by its path from the project or from the skill."""
        folder = self._own_folder
        if not (folder and folder.is_relative_to(self.root)) or "\0" in path:
            return self.resolve(path)
        for base in (self.root, folder):
            real = Path(os.path.realpath(base / path))
            parts = real.relative_to(folder).parts if real.is_relative_to(folder) else (".",)
            if real.is_file() and not any(part.startswith(".") for part in parts):
                return self.resolve(path) if self._is_guarded(real) else real
            if real.exists():
                break
        return self.resolve(path)

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def read(self, file: Path) -> bytes:
        name, limit = self.name(file), self._host.config.limits.file_bytes
        if file.is_dir():
            raise ToolError(f"{name} is a folder; use list_files.")
        if not file.is_file():
            raise ToolError(f"There is no file {name}.")
        if file.stat().st_size > limit:
            raise ToolError(f"{name} is over the limit of {limit:,} bytes (limits.fileBytes).")
        return file.read_bytes()

    def redacted_text(self, file: Path) -> str:
        """Redacted as a whole, before any lines are picked out of a key that has several."""
        if (text := decode_text(self.read(file))) is None:
            raise ToolError(f"{self.name(file)} is binary.")
        return self._caller.vault.text(text, self._caller.source)

    def files(self, path: str, glob: str | None) -> Iterator[Path]:
        start = self.resolve(path)
        if not start.exists():
            raise ToolError(f"There is no file or folder {path}.")
        found = Walk(start, [glob] if glob else []) if start.is_dir() else [start]
        return (file for file in found if not self._is_private(file.resolve()))

    def _is_private(self, real: Path) -> bool:
        for part in map(str.lower, real.relative_to(self.root).parts):
            is_env = (part == ".env" or part.startswith(".env.")) and not part.endswith(_TEMPLATES)
            if is_env or part in _PRIVATE_NAMES or part.endswith(KEY_SUFFIX):
                return True
        return self._is_guarded(real)

    def _is_guarded(self, real: Path) -> bool:
        host, database = self._host, self._database.resolve()
        if real.parent == database.parent and f"{real.name}-".startswith(f"{database.name}-"):
            return True
        # By identity, since a hard link or another spelling names the same file.
        guarded = (database, host.config_path, host.key_file.path, self.root / ".env")
        return real.exists() and any(p and p.exists() and real.samefile(p) for p in guarded)
