"""An open file and its parts. `AgentDB` is its public face; code inside the package uses this."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from apsw import Connection

from agentdb.base.compat import lazy
from agentdb.errors import ModelUnavailableError, NotFoundError, UsageError
from agentdb.host import ConfigSource, Host
from agentdb.host.key import KeyFile
from agentdb.host.listener import Listener
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import RunEntry
from agentdb.journal.marks import own_keys
from agentdb.journal.users import acting_on
from agentdb.store import Store
from agentdb.store.connection import Parameters
from agentdb.store.query import RowChoice, Table, read_query

if TYPE_CHECKING:
    from agentdb.memory.knowledge import Knowledge
    from agentdb.providers.transport import Transport
    from agentdb.tools.mcp_servers import McpServers


def key_file_of(store: Store) -> KeyFile:
    return KeyFile(
        None if store.in_memory else store.path,
        may_create=not store.readonly,
        is_of_an_older_format=store.was_of_an_older_format,
        has_had_a_key=lambda: bool(own_keys(store)),
    )


class Core:
    """A part is built on first use, so that a command loads only what it needs."""

    def __init__(self, host: Host, store: Store) -> None:
        self._shared: Core | None = None
        self.host = host
        self.store = store
        self.journal = Journal(store, lambda: host.redactor)
        self.face: Callable[[], Any] = lambda: None  # the `AgentDB` over it, for users' tools

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        config: ConfigSource = None,
        readonly: bool = False,
        listener: Listener | None = None,
        root: str | os.PathLike[str] | None = None,
    ) -> Self:
        host = Host(config, listener, root)
        if not readonly:
            _ = host.redactor  # a bad config must fail before the file is created
        file = host.default_db if path is None else Path(path)
        store = Store(file, readonly=readonly, notice=host.listener.notice)
        host.key_file = key_file_of(store)
        if not readonly and host.key_file.read():
            host.key()  # so that it is redacted from the start
        return cls(host, store)

    @property
    def shared(self) -> "Core":
        """The file's own, which has no user."""
        return self._shared or self

    def for_user(self, name: str) -> "Core":
        shared, core = self.shared, Core(self.host, self.store)
        core._shared, core.journal = shared, self.journal.for_user(name)
        core.face = lambda: shared.face().for_user(name)
        return core

    def as_acting(self) -> "Core":
        """As a caller's handle acts here and now: inside a user's run, as that user."""
        if (acting := acting_on(self.store)).user is None:
            return self
        if self.journal.user is not None:
            if not acting.has_ended:
                self.require_user(acting.user)
            return self
        if acting.has_ended:  # it may be finishing that user's work, or serving somebody else
            raise UsageError(
                "This task was started inside a user's run, which has ended, so it is not known "
                "whose work this is. Use `db.for_user`, or start it in a `contextvars.Context()`."
            )
        return self.for_user(acting.user)

    def require_user(self, name: str) -> None:
        """Unless this is the file's own. A name that was read from the file may be redacted."""
        own, redact = self.journal.user, self.host.redactor.text
        if own not in (None, name) and redact(str(own)) != redact(name):
            raise NotFoundError("A user's handle, or any inside a user's run, knows no other user.")

    def for_owner(self, entry: Entry) -> "Core":
        """To act on an entry as its user would. A user can do that only for their own."""
        self.journal.require_own(entry)
        if self._shared or not entry.user or (name := self.journal.user_name(entry.user)) is None:
            return self
        return self.for_user(name)

    def for_run(self, run: str) -> tuple["Core", RunEntry]:
        """`for_owner`, of the run with this id or prefix. Also returns its opening."""
        run_id = self.journal.resolve_run(run)
        opening = cast(RunEntry, self.journal.with_id(run_id, RunEntry))
        return self.for_owner(opening), opening

    @lazy
    def knowledge(self) -> "Knowledge":
        from agentdb.memory.knowledge import Knowledge

        return Knowledge(self.host, self.journal, self._shared.knowledge if self._shared else None)

    @lazy
    def mcp(self) -> "McpServers":
        from agentdb.tools.mcp_servers import McpServers

        return self._shared.mcp if self._shared else McpServers(self.host)

    @lazy
    def transport(self) -> "Transport":
        from agentdb.providers.transport import Transport

        return (
            self._shared.transport
            if self._shared
            else Transport(self.host.config.limits.reply_bytes)
        )

    def close(self) -> None:
        if self._shared:
            return
        for name in ("mcp", "transport", "knowledge"):
            if part := vars(self).get(name):
                part.close()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def writing(self, *, embed: bool = False, embed_later: bool = False) -> Iterator[None]:
        """One call that writes. However it ends, all that it has committed is then on the disk.

        embed: give the memories and messages that the block has added their vectors.
        embed_later: the same, but the caller does not wait for it.
        """
        self.store.require_writable()
        with self.store.call():
            yield
            if embed:
                self.knowledge.versions.index.queue.embed_pending()
            elif embed_later:
                self.shared.knowledge.embed_later()

    def query(
        self,
        sql: str,
        parameters: Parameters = (),
        *,
        keep: RowChoice = iter,
        seconds: float = math.inf,
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> Table:
        """Run a user's read-only statement."""
        if self._shared:
            raise UsageError(
                "SQL sees every user's rows, so it cannot be run for one user. Inside their run, "
                "call the file's own handle through `contextvars.Context().run`."
            )
        if re.search(r"\bembed\s*\(", sql, re.IGNORECASE):
            self._add_embed()
        return read_query(
            self.store, sql, parameters, keep=keep, seconds=seconds, is_abandoned=is_abandoned
        )

    def _add_embed(self) -> None:
        from agentdb.search.pin import check_pin

        embedder = self.knowledge.models.embedder

        def embed(*values: Any) -> bytes | None:
            if embedder is None:
                raise ModelUnavailableError("embed() needs an embedder. See `agentdb check`.")
            if values[0] is None:
                return None
            return embedder.embed_query(self.host.redactor.text(str(values[0]))).tobytes()

        if embedder:
            check_pin(self.store, embedder)
        add = partial(Connection.create_scalar_function, name="embed", callable=embed, numargs=1)
        self.store.add_functions("embed", partial(add, deterministic=True))
