"""Tell a project's file that was deleted from one that is only not in this working folder.

Documents and project memories are named by paths relative to the project, so that a project can
move. The same database can also be opened from another folder, where those paths mean nothing.
"""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path

from agentdb.store import Store


class Folders:
    """Remembers, in a cache, the project folder from which each name was last read."""

    def __init__(self, store: Store, root: Path, user: str = "") -> None:
        self._user = user
        self._store = store
        self._here = _digest(str(root))
        self._holds_database = store.path.parent == root / ".agentdb"

    def note(self, names: Iterable[str]) -> None:
        """These were read from this folder."""
        if new := [name for name in names if self._folder_of(name) != self._here]:
            with self._store.transaction():
                for name in new:
                    self._store.cache(self._key(name), self._here)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._store.cache(self._key(name), None)

    def of_other_projects(self, names: Iterable[str], found: Collection[str]) -> set[str]:
        """`found` are those of `names` that are here too. With most of its files, a project is."""
        by_folder: dict[str | None, set[str]] = {}
        for name in names:
            folder = self._here if name.startswith("/") else self._folder_of(name)
            by_folder.setdefault(folder, set()).add(name)
        by_folder.pop(self._here, None)
        if self._holds_database:
            by_folder.pop(None, None)  # from before folders were noted
        return {
            name
            for group in by_folder.values()
            if 2 * len(group.intersection(found)) + self._holds_database <= len(group)
            for name in group
        }

    def _folder_of(self, name: str) -> str | None:
        return self._store.cached(self._key(name))

    def _key(self, name: str) -> str:
        return f"folder {_digest(self._user + name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
