"""Put the files that a run changes into its record, as they were before and after."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agentdb.base.files import encoding_of
from agentdb.errors import AgentDBError
from agentdb.host import Host
from agentdb.journal import Journal
from agentdb.journal.kinds.files import BINARY, Change, ChangeEntry, FileVersion
from agentdb.redact import TextSource, Vault
from agentdb.workspace.listing import (
    Content,
    Difference,
    Snapshot,
    Snapshots,
    TooLargeError,
    content_in,
    content_of,
    status_of,
)

_SAMPLE_BYTES = 65_536
_SECONDS_BETWEEN_LOOKS = 2
_SHARE_SPENT_LOOKING = 0.05  # at most, in a large project
_MOST_KEPT_EARLY = 16  # changes of one file. A log would else be stored again and again
_by_host: weakref.WeakKeyDictionary[Host, Snapshots] = weakref.WeakKeyDictionary()


class Keeper:
    """For one run."""

    def __init__(self, host: Host, journal: Journal, run_id: str, vault: Vault) -> None:
        self._host, self._journal, self._run_id, self._vault = host, journal, run_id, vault

    @contextmanager
    def watching_file(self, file: Path) -> Iterator[None]:
        most = self._host.config.limits.changed_file_bytes
        before, made = content_of(file, most), sum(not folder.exists() for folder in file.parents)
        yield
        if (after := content_of(file, most)) != before or (after and after.data is None):
            path = file.relative_to(self._host.root.resolve()).as_posix()
            self._keep([Difference(path, before, after, made)], written=True)

    @contextmanager
    def watching_project(self) -> Iterator[None]:
        """For a block that ends soon. Files are read again only if they have changed."""
        if self._host not in _by_host:
            _by_host[self._host] = self._snapshots_of(self._host.root.resolve())
        snapshots = _by_host[self._host]
        before = self._snapshot(snapshots)
        try:
            yield
        finally:
            if before and (after := self._snapshot(snapshots, before)):
                self._keep(snapshots.differences(before, after))

    @contextmanager
    def watching_all_along(self, root: Path) -> Iterator[None]:
        """A change is kept soon after it is made, so that a kill does not lose it."""
        snapshots, is_over = self._snapshots_of(root), threading.Event()
        if (first := self._snapshot(snapshots)) is None:
            yield
            return
        kept: dict[str, Content | None] = {}
        times = Counter[str]()

        def look(*, is_last: bool) -> None:
            now, most = (
                self._snapshot(snapshots, first),
                self._host.config.limits.changed_file_bytes,
            )
            since_first = snapshots.differences(first, now) if now else ()
            due = [path for path in kept if is_last or times[path] < _MOST_KEPT_EARLY]
            again = (Difference(path, kept[path], content_in(root, path, most)) for path in due)
            new = [found for found in since_first if found.path not in kept]
            self._keep(new := new + [found for found in again if found.before != found.after])
            kept.update((found.path, found.after) for found in new)
            times.update(found.path for found in new)

        def look_now_and_then() -> None:
            took = 0.0
            while not is_over.wait(max(_SECONDS_BETWEEN_LOOKS, took / _SHARE_SPENT_LOOKING)):
                began = time.thread_time()
                with suppress(AgentDBError):  # the last look tries again
                    look(is_last=False)
                took = time.thread_time() - began

        (looker := threading.Thread(target=look_now_and_then, daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            looker.join()
            look(is_last=True)

    def _snapshots_of(self, root: Path) -> Snapshots:
        return Snapshots(root, self._journal.store.path, self._host.config.limits)

    def _snapshot(self, snapshots: Snapshots, since: Snapshot | None = None) -> Snapshot | None:
        try:
            return snapshots.take(since)
        except (TooLargeError, OSError) as error:
            self._host.notice_once(f"Changes to files are not recorded: {error}")
            return None

    def _keep(self, differences: Iterable[Difference], *, written: bool = False) -> None:
        # The values that only these entries seal must not reach the run's model or its tools.
        vault, entries = self._vault.copy(), []
        for path, before, after, new_folders in differences:
            change = Change(path, _version_of(before), _version_of(after), new_folders, written)
            status = status_of(before, after)
            body = vault.record(change, TextSource.DOCUMENT)
            entries.append(ChangeEntry(run_id=self._run_id, status=status, body=body))
        if entries:
            with self._journal.store.transaction():
                for entry in entries:
                    self._journal.append(entry, vault)


def _version_of(content: Content | None) -> FileVersion | None:
    """As text that gives the same bytes again, so that it can be redacted and searched."""
    if content is None or (data := content.data) is None:
        return content and FileVersion(content.mode)
    if b"\0" not in data:
        with suppress(UnicodeError):
            return FileVersion(content.mode, data.decode())
    with suppress(UnicodeError):
        encoding = encoding_of(data[:_SAMPLE_BYTES])
        if encoding and (text := data.decode(encoding)).encode(encoding) == data:
            return FileVersion(content.mode, text, encoding)
    return FileVersion(content.mode, data.decode("latin-1"), BINARY)
