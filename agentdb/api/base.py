"""An open file and its parts. A part is built on first use, so a command loads only its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from agentdb.base.files import write_atomically
from agentdb.errors import UsageError
from agentdb.host import ConfigSource, Host
from agentdb.host.listener import Listener
from agentdb.journal import Journal
from agentdb.removal.copies import note_copies
from agentdb.store import Store

if TYPE_CHECKING:
    from agentdb.engine.parts import Parts

PathLike = str | os.PathLike[str]


class OpenFile:
    def __init__(
        self,
        path: PathLike | None = None,
        *,
        config: ConfigSource = None,
        readonly: bool = False,
        listener: Listener | None = None,
    ) -> None:
        host = self._host = Host(config, listener)
        if not readonly:
            _ = host.redactor  # a bad config must fail before the file is created
        file = host.default_db if path is None else Path(path)
        self._store = Store(file, readonly=readonly, notice=host.listener.notice)
        self._journal = Journal(self._store, lambda: host.redactor)

    @property
    def path(self) -> Path:
        return self._store.path

    def close(self) -> None:
        if parts := self.__dict__.get("_parts"):
            parts.close()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _parts(self) -> "Parts":
        from agentdb.api.wiring import wire

        return wire(self._host, self._journal)

    def _write_copy(self, path: Path, content: object) -> None:
        """Write text, or data as JSON, and note the path so that `forget` can list it."""
        if not isinstance(content, str):
            data = self._host.redactor.value(msgspec.to_builtins(content))
            content = msgspec.json.format(msgspec.json.encode(data)).decode() + "\n"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and path.samefile(self.path):
                raise UsageError(f"{path} is the database itself. Choose another name.")
            write_atomically(path, content.encode())
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
        note_copies(self._journal, [path])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """However the block ends, a plain copy of the file is whole afterwards."""
        self._store.require_writable()
        try:
            yield
        finally:
            self._store.checkpoint()
